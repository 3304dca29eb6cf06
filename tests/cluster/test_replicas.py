"""Real Ray Serve replicas, driven by the official client."""

import contextlib
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest

from predictor import PredictorArgument, PredictorError, create_predictor
from predictor.cluster.arguments import RayServeArgument
from predictor.server.arguments import ServerArgument
from predictor.server.ray_replicas import serve_replicas
from tests.cluster.conftest import needs_ray, wait_for
from tests.cluster.gate import HELD

pytestmark = [needs_ray, pytest.mark.slow]

SAMPLING = {"temperature": 1.0, "top_p": 1.0}
SLOTS, QUEUE = 1, 7  # together more than Serve lets through to a replica by default


@pytest.fixture
def start(runs, tiny_model):
    def start(*flags, **environment):
        model = ["--model_name_or_path", tiny_model, "--num_threads", 1]
        return runs.start("-m", "predictor", "serve", *model, *flags, **environment)

    return start


def take_held_engine(process):
    (mark,) = wait_for(lambda: list(Path().glob("held-*")), process)
    mark.unlink()
    return int(mark.name.removeprefix("held-"))


def test_replicas_serve_refuse_recover_and_finish(start, runs, tiny_model):
    limits = ["--batch_size", SLOTS, "--max_queue_length", QUEUE, "--max_body_size", 4096]
    process = start(
        "--ray_replicas",
        2,
        "--port",
        0,
        "--speculate_method",
        "gate.py:Gate",
        *limits,
        PREDICTOR_API_KEY="secret",
    )
    alone = create_predictor(PredictorArgument(model_name_or_path=tiny_model, num_threads=1))
    expected = {seed: alone.predict("hi", seed=seed, max_length=12, **SAMPLING)[0] for seed in (1, HELD)}
    assert "gate.py:Gate verified by exact" in process.stderr.readline()
    url = process.stderr.readline().removeprefix("Listening on ").strip()
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="secret", max_retries=0, timeout=300)

    def create(seed, **more):
        messages = [{"role": "user", "content": "hi"}]
        return client.chat.completions.create(
            model="any", messages=messages, seed=seed, max_tokens=12, **SAMPLING, **more
        )

    def ask(seed):
        try:
            return create(seed).choices[0].message.content
        except openai.APIStatusError as error:
            return error.status_code

    assert ask(1) == expected[1]
    pieces = [chunk.choices[0].delta.content or "" for chunk in create(1, stream=True)]
    assert "".join(pieces) == expected[1]
    assert len(pieces) > 3
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").models.list()
    with pytest.raises(openai.APIStatusError, match="413"):
        create(1, user="x" * 5000)
    page = {"Origin": "http://localhost:3000"}
    assert client.models.with_raw_response.list(extra_headers=page).headers["Access-Control-Allow-Origin"]
    assert client.models.retrieve(str(tiny_model)).id == str(tiny_model)
    runs.assert_loopback_only()

    with ThreadPoolExecutor(20) as threads, contextlib.ExitStack() as stack:
        stack.callback(Path("open").touch)
        # An engine dies: its request gets an error, and the replica is replaced.
        lost = threads.submit(ask, HELD)
        os.kill(take_held_engine(process), signal.SIGKILL)
        assert lost.result() == 503
        assert process.stderr.readline() == "predictor: warning: 1 of 2 replicas are running\n"
        assert process.stderr.readline() == "predictor: warning: 2 of 2 replicas are running\n"

        # Both queues fill, and clients that leave make room again.
        streams = []

        def join_queue():
            with contextlib.suppress(openai.RateLimitError):
                streams.append(create(HELD, stream=True))
            return len(streams) == 2 * (SLOTS + QUEUE)

        wait_for(join_queue, process)
        with pytest.raises(openai.RateLimitError) as refusal:
            create(1)
        assert "retry-after" in refusal.value.response.headers
        streams.pop().close()
        wait_for(join_queue, process)

        # SIGTERM lets them all finish.
        process.terminate()
        assert process.stderr.readline().startswith("Finishing the open requests")
    for stream in streams:
        assert "".join(chunk.choices[0].delta.content or "" for chunk in stream) == expected[HELD]
    assert process.communicate() == ("", "")
    assert process.returncode == 0
    runs.assert_nothing_is_left()


def test_a_replicas_load_error_is_one_line(start, cluster, answer_file):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    address, access = cluster
    flags = ["--ray_replicas", 1, "--ray_address", address, "--port", port, "--reference", "lost.txt"]
    process = start(*flags, **access)
    assert process.communicate() == ("", answer_file("--reference", "lost.txt").err)
    assert process.returncode == 1


LATE_CALL = """
import sys
from predictor.cluster.connection import connected
with connected(sys.argv[1], 1, "ray"):
    pass
import ray
ray.init = lambda: print("a new cluster")
try:
    ray.put(1)
except ray.exceptions.RaySystemError:
    print("refused")
"""


def test_a_call_after_the_shutdown_starts_no_cluster(runs, cluster):
    address, access = cluster
    assert runs.start("-c", LATE_CALL, address, **access).communicate() == ("refused\n", "")


def test_what_cannot_work_is_refused_before_ray_starts():
    two = RayServeArgument(ray_replicas=2)
    with pytest.raises(PredictorError, match="ray_address needs ray_replicas"):
        RayServeArgument(ray_address="127.0.0.1:1")
    with pytest.raises(PredictorError, match="draft_memory is written by one process"):
        serve_replicas(PredictorArgument(draft_memory="memory"), ServerArgument(), two)
    with (
        socket.create_server(("127.0.0.1", 0)) as taken,
        pytest.raises(PredictorError, match="cannot listen"),
    ):
        serve_replicas(PredictorArgument(), ServerArgument(port=taken.getsockname()[1]), two)
