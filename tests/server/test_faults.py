"""Load, bad clients, failing plug-ins, and the ways that a server ends."""

import json
import os
import signal
import socket
import sys
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import openai
import psutil
import pytest

from benchmarks.server.leaks import WatchedServer, stays_level
from benchmarks.server.process import ServerProcess, events_of, wait_until
from predictor.cli.main import main
from predictor.cli.serve import REFUSED, parse_arguments
from predictor.installation import extra_command
from tests.scripted import load
from tests.server.conftest import SMALL
from tests.server.test_openapi import Document

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of /v1/completions

KEY = "open-sesame"
CONTEXT = 2048
PUPPET = ("--speculate_method", f"{Path(__file__).with_name('puppet.py')}:Puppet")
SLOW = {"prompt": "slow secret", "ignore_eos": True, "stop": ["secret stop"]}  # would take 40 s


def puppet_server(model, folder, *flags, **options):
    env = os.environ | {"PUPPET_FOLDER": str(folder)} | options.pop("env", {})
    return WatchedServer(model, *SMALL, *PUPPET, *flags, env=env, **options)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("puppet")
    (folder / "load").touch()
    return folder


@pytest.fixture(scope="module")
def guarded(model, folder):
    """Two slots, two places in the queue, and a cache that holds one context."""
    limits = ("--batch_size", 2, "--max_queue_length", 2, "--max_body_size", "64KiB")
    cache = ("--total_max_length", CONTEXT, "--kv_cache_memory", CONTEXT * 512)
    defaults = ("--top_k", 3, "--decode_strategy", "greedy_search", "--mask_token_id", 255)
    env = {"PREDICTOR_API_KEY": KEY}
    with puppet_server(model, folder, *limits, *cache, *defaults, key=KEY, env=env) as process:
        yield process.ready()


def busy_slots(server, count):
    def busy():
        slots = [slot for slot in server.json("/slots") if slot["is_processing"]]
        return len(slots) == count and slots

    return wait_until(busy)


def test_the_key_guards_all_but_health(guarded):
    assert guarded.fetch("/health", headers={}).status == 200
    for path in ("/v1/models", "/props", "/slots", "/metrics", "/completion", "/tokenize", "/health/x"):
        for headers in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": "Bearer é"}):
            assert guarded.fetch(path, headers=headers).status == 401
    assert guarded.fetch("/props", headers={"X-Api-Key": KEY}).status == 200
    assert guarded.client.models.list().data
    with pytest.raises(openai.AuthenticationError):
        guarded.client.with_options(api_key=KEY[:-1]).models.list()


def test_given_flags_are_the_defaults(guarded, solo):
    def text(**fields):
        return (
            guarded.client.completions.create(model="any", prompt="ab", max_tokens=24, **fields)
            .choices[0]
            .text
        )

    assert text() == solo("ab", temperature=0).text
    assert text(temperature=2, seed=1) == solo("ab", temperature=2, seed=1, top_k=3).text != text()
    params = guarded.json("/props")["default_generation_settings"]["params"]
    assert (params["top_k"], params["min_p"]) == (3, 0.05)


def test_a_request_may_ask_for_blocks(guarded, solo, model):
    settings = {"decode_strategy": "block_confidence", "confidence_measure": "entropy_conf"}
    settings |= {"n_future_tokens": 3, "confidence_threshold": 0, "temperature": 0, "max_length": 12}
    reply = guarded.json("/completion", {"prompt": "ab", "return_tokens": True} | settings)
    (blocks,) = load(model, mask_token_id=255).generate(["ab"], **settings)
    assert reply["tokens"] == blocks.token_ids != solo("ab", temperature=0, max_length=12).token_ids


def test_an_oversized_body(guarded):
    body = b'{"content": "a"}'.ljust(64 << 10)
    assert guarded.fetch("/tokenize", body).status == 200
    assert guarded.fetch("/tokenize", body + b" ").status == 413
    assert guarded.fetch("/completion", iter([body, b" "])).status == 413  # chunked, so of unknown size


def test_a_full_queue_slots_and_disconnects(guarded):
    with ExitStack() as clients:
        for extra in ({"stream": True}, {"speculative.n_max": 0, "top_k": 9}):
            clients.enter_context(closing(guarded.send("/completion", SLOW | extra)))
            slots = busy_slots(guarded, 2 if "top_k" in extra else 1)
        assert [(slot["speculative"], slot["params"]["top_k"]) for slot in slots] == [(True, 3), (False, 9)]
        assert "secret" not in json.dumps(slots)
        clients.enter_context(closing(guarded.send("/completion", SLOW | {"n": 2})))
        wait_until(lambda: guarded.metrics()["requests_waiting"] == 2)
        assert guarded.metrics()["kv_cache_used_blocks"] >= 2
        with pytest.raises(openai.RateLimitError) as refusal:
            guarded.client.completions.create(model="any", prompt="a")
        assert int(refusal.value.response.headers["Retry-After"]) >= 1
        generated = guarded.metrics()["generated_tokens_total"]
    metrics = guarded.settled()
    assert metrics["kv_cache_used_blocks"] == 0
    assert metrics["generated_tokens_total"] - generated < CONTEXT / 2  # they were not run to their ends
    assert guarded.fetch("/completion", {"prompt": "a", "n": 5}).status == 400  # it could never fit


def test_a_disconnect_frees_the_slot_within_a_step(guarded, folder):
    before = guarded.settled()
    with closing(guarded.send("/completion", {"prompt": "hold", "ignore_eos": True})):
        wait_until((folder / "holding").exists)
    left = "responses_total:499"
    wait_until(lambda: guarded.metrics().get(left, 0) > before.get(left, 0))
    (folder / "go").touch()
    after = guarded.settled()
    assert after["generated_tokens_total"] - before["generated_tokens_total"] == 4
    assert after["kv_cache_used_blocks"] == 0


def stalled_stream(server):
    """A stream of more bytes than the sockets hold, of which nothing has been read."""
    connection = server.connect()
    connection.connect()
    connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
    before = server.settled()["generated_tokens_total"]
    body = {"prompt": "a", "n_predict": 1000, "ignore_eos": True, "n_probs": 100, "stream": True}
    server.send("/completion", body, connection=connection)
    wait_until(lambda: server.metrics()["generated_tokens_total"] == before + 1000)
    return closing(connection)


def test_a_slow_reader_stalls_nobody(guarded):
    with stalled_stream(guarded) as connection:
        assert len(guarded.json("/completion", {"prompt": "a", "n": 4, "n_predict": 2})) == 4
        assert sum(len(event["tokens"]) for event in events_of(connection.getresponse().read())) == 1000


def test_a_plugins_failure_leaves_the_others_running(guarded):
    with closing(guarded.send("/completion", SLOW)):
        (slot,) = busy_slots(guarded, 1)
        boom = {"model": "any", "prompt": "boom secret", "extra_body": {"ignore_eos": True}}
        with pytest.raises(openai.InternalServerError, match="the puppet broke"):
            guarded.client.completions.create(**boom, n=2)
        with pytest.raises(openai.APIError, match="the puppet broke"):
            list(guarded.client.completions.create(**boom, stream=True))
        assert busy_slots(guarded, 1)[0]["id_task"] == slot["id_task"]
    assert guarded.settled()["kv_cache_used_blocks"] == 0
    assert "the puppet broke" in guarded.log
    assert "secret" not in guarded.log


@pytest.mark.parametrize("path", ["/completion", "/v1/completions"])
def test_a_failure_fits_the_openapi_schema(guarded, path):
    document, boom = Document(guarded.json("/openapi.json")), {"prompt": "boom", "ignore_eos": True}
    document.fetch(guarded, path, boom, 500)
    assert document.fetch(guarded, path, boom | {"stream": True})[-1]["error"]["code"] == 500


def test_a_preempted_request_resumes_unchanged(guarded, solo):
    assert guarded.settled()["kv_cache_blocks"] * 16 == CONTEXT
    prompts, settings = ["a" * 950, "b" * 950], {"temperature": 1, "top_k": 0, "seed": 1, "ignore_eos": True}
    body = {"prompt": prompts, "n_predict": 200, "top_p": 1, "min_p": 0, "stream": True}
    events = [event for event in guarded.json("/completion", body | settings) if not event["stop"]]
    order = "".join(str(event["index"]) for event in events)
    assert "0101" + "0" * 50 in order  # both ran, and then the second had to wait
    for index, prompt in enumerate(prompts):
        tokens = [token for event in events if event["index"] == index for token in event["tokens"]]
        assert tokens == solo(prompt, max_length=200, **settings).token_ids


def test_the_soaks_check_finds_a_small_leak(guarded):
    def is_level(prompt):
        sizes = []
        for _ in range(4):
            for _ in range(15):
                guarded.json("/completion", {"prompt": prompt, "n_predict": 1, "n": 4, "cache_prompt": False})
            guarded.settled()
            sizes.append(guarded.sizes()["engine"])
        return stays_level(sizes, 60)[0]

    assert is_level("tidy")
    assert not is_level("drip")


def test_a_second_signal_drops_open_requests(guarded):
    """This ends the shared server, so it is the last test to use it."""
    with closing(guarded.send("/completion", SLOW)) as connection:
        busy_slots(guarded, 1)
        guarded.process.send_signal(signal.SIGINT)
        wait_until(lambda: "Finishing" in guarded.log)
        guarded.process.send_signal(signal.SIGINT)
        with pytest.raises(ConnectionError):
            connection.getresponse()
    assert guarded.process.wait(60) == 0
    assert "Traceback" not in guarded.log


def test_sigterm_finishes_open_requests(model, tmp_path):
    (tmp_path / "load").touch()
    with puppet_server(model, tmp_path, "--batch_size", 1) as server, stalled_stream(server.ready()):
        body, engine = {"prompt": "hold", "n_predict": 9, "n": 2, "ignore_eos": True}, server.engine
        (tmp_path / "saved").unlink(missing_ok=True)
        with closing(server.send("/completion", body)) as connection:
            wait_until((tmp_path / "holding").exists)
            for process in (engine, server.process):  # as a service manager does
                process.send_signal(signal.SIGTERM)
            wait_until(lambda: "Finishing" in server.log)
            (tmp_path / "go").touch()
            assert [reply["tokens_predicted"] for reply in json.load(connection.getresponse())] == [9, 9]
        assert server.process.wait(60) == 0  # though the stalled client is still there
        assert (tmp_path / "saved").exists()
        assert not engine.is_running()
        assert "Traceback" not in server.log


def test_loading_and_the_engines_death(model, tmp_path):
    with puppet_server(model, tmp_path) as server:
        wait_until(psutil.Process(server.process.pid).children)
        (listener,) = psutil.Process(server.process.pid).net_connections("tcp")
        assert listener.laddr.ip == "127.0.0.1"
        server.port = listener.laddr.port
        assert server.fetch("/health").status == server.fetch("/completion", SLOW).status == 503
        (tmp_path / "load").touch()
        server.ready()
        assert "paddle" not in "".join(m.path for m in psutil.Process(server.process.pid).memory_maps())
        stream = server.client.completions.create(model="any", prompt="slow", stream=True, extra_body=SLOW)
        with closing(server.send("/completion", SLOW)) as connection:
            busy_slots(server, 2)
            server.engine.kill()
            assert connection.getresponse().status == 503
        with pytest.raises(openai.APIError, match="engine's process was killed"):
            list(stream)
        assert server.process.wait(60) == 1
        assert server.log.splitlines()[-1].startswith("predictor: error: the engine's process was killed")
        assert "Traceback" not in server.log


def test_the_engine_dies_with_its_parent(model, tmp_path):
    """Even while it is loading, when it does not look at its socket."""
    with puppet_server(model, tmp_path) as server:
        (engine,) = wait_until(psutil.Process(server.process.pid).children)
        wait_until(lambda: any("paddle" in region.path for region in engine.memory_maps()))

    def has_died():
        with suppress(psutil.NoSuchProcess):
            return engine.status() == psutil.STATUS_ZOMBIE
        return True

    wait_until(has_died)


def test_a_model_that_cannot_load(tmp_path):
    with ServerProcess(tmp_path) as server:
        assert server.process.wait(120) == 1
        (line,) = server.log.splitlines()
        assert line.startswith("predictor: error: ")
        assert str(tmp_path) in line


def test_a_port_in_use(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", "--port", str(taken.getsockname()[1])]) == 1
    assert "give another --host or --port" in capsys.readouterr().err


def test_a_missing_package(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert main(["serve"]) == 1
    assert extra_command("server") in capsys.readouterr().err


@pytest.mark.parametrize(
    "words",
    [*([f"--{name}", "utf-8" if name == "encoding" else "true"] for name in REFUSED), ["--api_key", ""]],
    ids=str,
)
def test_flags_are_refused_by_name(words, capsys):
    assert main(["serve", *words]) == 1
    assert capsys.readouterr().err.startswith(f"predictor: error: {words[0][2:]} ")


def test_replicas_are_asked_for_by_flag(capsys):
    assert main(["serve", "--ray_replicas", "2", "--draft_memory", "memory"]) == 1
    assert "leave out ray_replicas" in capsys.readouterr().err


def test_a_config_may_hold_the_servers_flags(tmp_path, monkeypatch):
    monkeypatch.setenv("PREDICTOR_API_KEY", "overridden")
    (tmp_path / "serve.yaml").write_text("port: 9000\napi_key: k\ntop_k: 5\n")
    arguments, options = parse_arguments(["--config", str(tmp_path / "serve.yaml")])
    assert (arguments.top_k, arguments.batch_size) == (5, 4)
    assert (options.host, options.port, options.api_key, options.max_queue_length) == (
        "127.0.0.1",
        9000,
        "k",
        256,
    )
