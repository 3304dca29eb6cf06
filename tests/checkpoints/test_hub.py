"""The real huggingface_hub client, against a stand-in for the hub on loopback."""

import errno
import hashlib
import json
import logging
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import unquote

import huggingface_hub
import pytest
from huggingface_hub import constants, errors

from predictor.arguments import PredictorArgument
from predictor.checkpoints import files, paddlenlp_zoo
from predictor.model_loader.families import record
from predictor.model_loader.loading import open_checkpoint
from predictor.model_loader.opening import open_model
from tests.checkpoints.faults import refused
from tests.checkpoints.paddlenlp_files import write_paddlenlp_model
from tests.tiny_model import write_tiny_model

NAME = "someone/tiny"
COMMIT = "c0" * 20


class HubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        revision, name = "main", "listing"
        if asked := re.search("/(?:resolve|revision)/([^/]+)/?([^?]+)?", self.path):
            revision, name = unquote(asked[1]), unquote(asked[2] or name)
        span = hub.takes_ranges and re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        hub.requests.append(("RANGE" if span else self.command, name))
        self.commit = hub.branches.get(revision, revision)
        folder = hub.folder if self.commit == COMMIT else hub.other_commits.get(self.commit)
        if hub.faults.get(name):
            self.reply(hub.faults[name].pop(0), {"Retry-After": 3})
        elif hub.refusal:
            self.reply(401, {"X-Error-Code": hub.refusal})
        elif folder is None:
            self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        elif self.path.startswith("/api/"):
            paths = filter(Path.is_file, folder.rglob("*"))
            listing = [{"rfilename": path.relative_to(folder).as_posix()} for path in paths]
            self.reply(200, {}, json.dumps({"id": NAME, "sha": self.commit, "siblings": listing}).encode())
        elif span and "?" not in self.path:  # as the hub sends a large file's reader to its store
            self.reply(302, {"Location": f"{self.path}?store"})
        elif (folder / name).is_file():
            body = (folder / name).read_bytes()
            if span:
                part = body[int(span[1]) : int(span[2]) + 1]
                hub.bytes_in_ranges += len(part)
                self.reply(206, {"Content-Range": f"bytes {span[1]}-{span[2]}/{len(body)}"}, part)
            else:
                self.reply(200, {"ETag": hashlib.sha256(body).hexdigest()}, body)
        else:
            self.reply(*hub.absent)

    do_HEAD = do_GET

    def reply(self, status, headers, body=b""):
        self.send_response(status)
        common = {"X-Repo-Commit": self.commit, "Content-Length": len(body), "X-HF-Warning": "some advice"}
        for key, value in (common | headers).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            with suppress(ConnectionError):  # a client that wanted only a range hangs up
                self.wfile.write(body)

    def log_message(self, *args):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), HubHandler)
    server.folder = write_tiny_model(tmp_path / "remote", shards=2)
    server.requests, server.refusal, server.faults, server.pauses = [], None, {}, []
    server.branches, server.other_commits = {"main": COMMIT}, {}
    server.takes_ranges, server.bytes_in_ranges = True, 0
    server.absent = (404, {"X-Error-Code": "EntryNotFound"})
    endpoint = f"http://127.0.0.1:{server.server_port}"
    download = partial(huggingface_hub.hf_hub_download, endpoint=endpoint, token=False)
    api = huggingface_hub.HfApi(endpoint=endpoint, token=False)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "model_info", api.model_info)
    monkeypatch.setattr(huggingface_hub, "hf_hub_url", partial(huggingface_hub.hf_hub_url, endpoint=endpoint))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    clock = SimpleNamespace(monotonic=time.monotonic, sleep=server.pauses.append)
    for module in ("predictor.checkpoints.snapshot", "huggingface_hub.utils._http"):
        monkeypatch.setattr(f"{module}.time", clock)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(paddlenlp_zoo, "is_installed", lambda: False)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def downloaded(hub):
    return {name for method, name in hub.requests if method == "GET"} - {"listing"}


def fail_downloads(monkeypatch, error):
    def download(*args, **kwargs):
        raise error

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)


def caused_by(cause):
    error = errors.LocalEntryNotFoundError("not in the cache")
    error.__cause__ = cause
    return error


@pytest.mark.parametrize("is_mirror", [False, True])
def test_only_the_needed_files_are_downloaded_and_quietly(hub, caplog, recwarn, is_mirror):
    if is_mirror:
        hub.absent = (403, {})
    (hub.folder / files.JINJA_TEMPLATE).write_text("{{ messages }}")
    needed = {path.name for path in hub.folder.iterdir()}
    for name in ("pytorch_model.bin", "model.onnx", "consolidated.safetensors"):
        (hub.folder / name).write_text("large")
    level = huggingface_hub.logging.get_verbosity()
    checkpoint = open_checkpoint(NAME)
    assert downloaded(hub) == needed
    assert checkpoint.name == NAME
    assert checkpoint.fingerprint() == open_checkpoint(str(hub.folder)).fingerprint()
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]
    assert not recwarn.list
    assert huggingface_hub.logging.get_verbosity() == level


@pytest.mark.parametrize("bare", [False, True])
def test_a_cached_model_opens_without_a_request(hub, bare):
    if bare:
        (hub.folder / files.GENERATION_CONFIG).unlink()
        (hub.folder / files.TOKENIZER_CONFIG).unlink()
    folder = open_checkpoint(NAME).folder
    hub.requests.clear()
    assert open_checkpoint(NAME).folder == folder
    assert hub.requests == []


def test_a_model_cached_by_another_program_opens_without_a_request(hub, tmp_path):
    hub.folder = write_tiny_model(tmp_path / "unsharded")
    for path in hub.folder.iterdir():
        huggingface_hub.hf_hub_download(NAME, path.name)
    hub.requests.clear()
    assert open_checkpoint(NAME).end_token_ids == {256, 258}
    assert hub.requests == []


@pytest.mark.parametrize(
    "name", ["model-00002-of-00002.safetensors", files.TOKENIZER, files.GENERATION_CONFIG]
)
def test_a_partly_cached_model_is_completed(hub, name):
    path = open_checkpoint(NAME).folder / name
    path.resolve().unlink()
    path.unlink()
    hub.requests.clear()
    open_checkpoint(NAME)
    assert downloaded(hub) == {name}


@pytest.mark.parametrize(
    ("shards", "tokenizer"),
    [(1, ["sentencepiece.bpe.model"]), (2, ["tokenizer.model"]), (1, ["vocab.json", "merges.txt"])],
)
def test_paddlenlp_files_are_fetched_once(hub, tmp_path, shards, tokenizer):
    hub.folder = tmp_path / "paddle"
    write_paddlenlp_model(hub.folder, shards=shards)
    (hub.folder / files.TOKENIZER).unlink()
    for name in [*tokenizer, files.ADDED_TOKENS, files.JSON_TEMPLATE]:
        (hub.folder / name).write_text(json.dumps({name: 0}))
    needed = {path.name for path in hub.folder.iterdir()}
    (hub.folder / "optimizer.pdopt").write_text("large")
    assert "model.norm.weight" in open_checkpoint(NAME, record).weights
    assert downloaded(hub) == needed
    hub.requests.clear()
    open_checkpoint(NAME)
    assert hub.requests == []


FAILING = ["listing", files.TOKENIZER_CONFIG, files.GENERATION_CONFIG, files.JINJA_TEMPLATE]


@pytest.mark.parametrize("name", [*FAILING, files.CONFIG, "model-00002-of-00002.safetensors"])
def test_a_busy_hub_is_asked_again(hub, name):
    (hub.folder / files.JINJA_TEMPLATE).write_text("{{ messages }}")
    hub.faults[name] = [503, 429, 520]
    assert open_checkpoint(NAME).fingerprint() == open_checkpoint(str(hub.folder)).fingerprint()
    assert max(hub.pauses) >= 3


@pytest.mark.parametrize("name", FAILING)
def test_a_file_that_keeps_failing_is_an_error_and_the_next_run_gets_it(hub, monkeypatch, name):
    (hub.folder / files.JINJA_TEMPLATE).write_text("{{ messages }}")
    hub.faults[name] = [503] * 100
    with refused("could not be downloaded"):
        open_checkpoint(NAME)
    hub.faults.clear()
    with monkeypatch.context() as patch, refused("HF_HUB_OFFLINE is set"), ThreadPoolExecutor(1) as pool:
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        pool.submit(open_checkpoint, NAME).result()  # clients before 1.0 read it once in each thread
    assert open_checkpoint(NAME).fingerprint() == open_checkpoint(str(hub.folder)).fingerprint()


def test_only_offline_is_a_cache_that_may_lack_a_file_taken_as_it_is(hub, monkeypatch):
    (open_checkpoint(NAME).folder / files.GENERATION_CONFIG).unlink()
    fail_downloads(monkeypatch, caused_by(ConnectionError()))
    with refused("generation_config.json could not be downloaded.*HF_HUB_OFFLINE=1"):
        open_checkpoint(NAME)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    open_checkpoint(NAME)


@pytest.mark.parametrize("fault", ["RepoNotFound", "GatedRepo", "listing", files.CONFIG, "unsupported"])
def test_only_a_name_that_the_hub_lacks_goes_to_the_zoo(hub, monkeypatch, fault):
    monkeypatch.setattr(paddlenlp_zoo, "is_installed", lambda: True)
    monkeypatch.setattr(paddlenlp_zoo, "download", lambda *_: hub.folder)
    hub.refusal, hub.faults[fault] = fault if "Repo" in fault else None, [503] * 100
    if fault == "RepoNotFound":
        assert open_checkpoint(NAME).folder == hub.folder
    else:
        (hub.folder / files.CONFIG).write_text('{"model_type": "mamba"}')
        with refused("gated|could not be downloaded|mamba"):
            open_checkpoint(NAME, record)


def test_an_adapter_in_a_model_s_repository_comes_with_it(hub):
    for name in (files.PEFT_CONFIG, files.PEFT_WEIGHTS):
        (hub.folder / name).write_text("{}")
    model = open_model(PredictorArgument(model_name_or_path=NAME))
    assert model.adapter.path == str(model.checkpoint.folder)
    assert (model.checkpoint.folder / files.PEFT_WEIGHTS).is_file()


def test_an_adapter_s_template_comes_from_the_hub_once(hub, tmp_path):
    arguments = PredictorArgument(model_name_or_path=str(hub.folder), lora_path=NAME)
    hub.folder = tmp_path / "adapter"
    hub.folder.mkdir()
    for name in (files.PEFT_CONFIG, files.PEFT_WEIGHTS):
        (hub.folder / name).write_text("{}")
    (hub.folder / files.JINJA_TEMPLATE).write_text("[{{ messages[0].content }}]")
    hub.faults[files.JINJA_TEMPLATE] = [503] * 100
    with refused("chat_template.jinja could not be downloaded"):
        open_model(arguments)
    hub.faults.clear()
    for _ in range(2):
        hub.requests.clear()
        assert open_model(arguments).tokenizer.encode_prompt("a").token_ids == [*b"[a]"]
    assert hub.requests == []


def test_an_unsupported_architecture_is_refused_before_the_weights_come(hub):
    (hub.folder / files.CONFIG).write_text('{"model_type": "mamba"}')
    with refused("mamba"):
        open_checkpoint(NAME, record)
    assert downloaded(hub) == {files.CONFIG}


def test_a_tensor_that_has_no_place_is_refused_before_the_shards_come(hub):
    index = files.read_json(hub.folder / files.WEIGHTS_INDEX)
    shard = index["weight_map"]["model.norm.weight"]
    index["weight_map"] |= {"model.visual.proj.weight": shard, "model.layers.0.mlp.gate.weight": shard}
    (hub.folder / files.WEIGHTS_INDEX).write_text(json.dumps(index))
    for _ in range(2):
        with refused("'model.layers.0.mlp.gate.weight', which config.json has no place for in a Llama"):
            open_checkpoint(NAME)
    assert not files.has_folder_weights(downloaded(hub))


def test_shards_in_paddlenlp_s_layout_are_not_held_against_transformers_names(hub):
    index = files.read_json(hub.folder / files.WEIGHTS_INDEX)
    renamed = {re.sub("^model", "llama", name): shard for name, shard in index["weight_map"].items()}
    (hub.folder / files.WEIGHTS_INDEX).write_text(json.dumps({"weight_map": renamed}))
    open_checkpoint(NAME)
    assert downloaded(hub) >= set(renamed.values())


@pytest.mark.parametrize(
    ("remove", "add", "pattern"),
    [
        ("model*", "pytorch_model.bin", "only .bin weights"),
        ("config.json", "README.md", "has no config.json"),
        ("tokenizer.json", "qwen.tiktoken", "has no tokenizer.json"),
        ("model-00002*", "README.md", "has no model-00002-of-00002.safetensors"),
    ],
)
def test_what_a_repository_lacks_is_named(hub, remove, add, pattern):
    for path in list(hub.folder.glob(remove)):
        path.unlink()
    (hub.folder / add).touch()
    with refused(pattern):
        open_checkpoint(NAME)


@pytest.mark.parametrize(
    ("refusal", "pattern"),
    [("GatedRepo", "is gated; accept its terms"), ("RepoNotFound", "check the spelling")],
)
def test_a_gated_or_misspelt_name_is_explained(hub, refusal, pattern):
    hub.refusal = refusal
    with refused(pattern):
        open_checkpoint(NAME)


def test_a_name_that_the_hub_cannot_have_is_refused_without_a_request(hub):
    with refused("neither a folder nor a valid hub name"):
        open_checkpoint("my model")
    assert hub.requests == []


@pytest.mark.parametrize(
    ("error", "pattern"),
    [
        (caused_by(ConnectionError("no route\nto host")), "no route to host.*check the network"),
        (caused_by(errors.OfflineModeIsEnabled()), "HF_HUB_OFFLINE is set"),
        (OSError(errno.ENOSPC, "No space left on device"), "No space left.*HF_HOME"),
        (TimeoutError(), "could not be downloaded .TimeoutError"),
    ],
)
def test_a_failed_download_is_explained(hub, monkeypatch, error, pattern):
    fail_downloads(monkeypatch, error)
    with refused(pattern):
        open_checkpoint(NAME)
