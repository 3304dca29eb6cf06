"""Clients that stall, and the memory that they can hold."""

import asyncio
import json
import select
import socket
import threading
from contextlib import ExitStack, closing, suppress

import psutil
import pytest

from benchmarks.server.process import PATIENCE, wait_until
from predictor.arguments import GenerationSettings
from predictor.server import link
from predictor.server.bodies import FULL_BODIES
from predictor.server.channel import framed
from predictor.server.connections import SPARE_CONNECTIONS, allow_files_for
from predictor.server.errors import ApiError
from predictor.server.messages import Report, Status, Submit, Update, packed_top
from predictor.server.service import Lane
from predictor.text.prompt import EncodedPrompt
from tests.server.conftest import KEYS

LARGEST = 8 << 20


def opened(server, data=b""):
    connection = socket.create_connection(("127.0.0.1", server.port), PATIENCE)
    connection.sendall(data)
    return connection


def head(length):
    lines = [
        "POST /completion HTTP/1.1",
        "Host: localhost",
        f"X-Api-Key: {KEYS[0]}",
        f"Content-Length: {length}",
    ]
    return "\r\n".join([*lines, "", ""]).encode()


def rest_of(connection):
    data = b""
    with suppress(ConnectionError):
        while part := connection.recv(1 << 16):
            data += part
    return data


def test_stalled_clients_are_dropped(tenants):
    body = json.dumps({"prompt": "a", "n_predict": 1000, "ignore_eos": True, "n_probs": 100, "stream": True})
    with ExitStack() as stack:
        silent, in_headers, in_body, not_reading = (
            stack.enter_context(opened(tenants, data))
            for data in (b"", head(9)[:30], head(9) + b"{", head(len(body)) + body.encode())
        )
        not_reading.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
        assert rest_of(silent) == rest_of(in_headers) == b""
        assert rest_of(in_body).startswith(b"HTTP/1.1 408")
        process, port = psutil.Process(tenants.process.pid), not_reading.getsockname()[1]
        wait_until(lambda: all(port not in one.raddr for one in process.net_connections("tcp")))
    assert tenants.settled()["kv_cache_used_blocks"] == 0
    assert "Traceback" not in tenants.log


def test_endless_headers_are_refused(server):
    with opened(server, b"GET /health HTTP/1.1\r\nHost: localhost\r\nA: " + b"a" * (32 << 10)) as connection:
        assert rest_of(connection).startswith(b"HTTP/1.1 400")


def test_stalled_uploads_hold_bounded_memory_and_shut_out_no_small_request(server):
    most, over = b" " * (LARGEST - 1), 4
    with ExitStack() as stack:
        uploads = [
            stack.enter_context(opened(server, head(LARGEST) + most)) for _ in range(FULL_BODIES + over)
        ]
        wait_until(lambda: len(select.select(uploads, [], [], 0)[0]) >= over)
        assert all(one.recv(12) == b"HTTP/1.1 429" for one in select.select(uploads, [], [], 0)[0])
        assert server.fetch("/completion", {"prompt": "a", "n_predict": 1}).status == 200
    wait_until(lambda: server.fetch("/tokenize", b"{}".ljust(LARGEST)).status == 200)


def test_connections_are_bounded_and_idle_ones_give_way(server):
    most = 4 + 256 + SPARE_CONNECTIONS
    allow_files_for(most)
    with ExitStack() as stack:
        idle = stack.enter_context(opened(server))
        for _ in range(most - 1):  # the server is known to be answering each, as it asks for the body
            asking = head(9).replace(b"Host", b"Expect: 100-continue\r\nHost")
            assert stack.enter_context(opened(server, asking)).recv(99).startswith(b"HTTP/1.1 100")
        assert stack.enter_context(opened(server, asking)).recv(99).startswith(b"HTTP/1.1 100")
        assert rest_of(idle) == b""
        with opened(server) as refused:
            assert rest_of(refused).startswith(b"HTTP/1.1 503")

    def is_served():
        with suppress(ConnectionError), closing(server.send("/health")) as connection:
            return connection.getresponse().status == 200

    wait_until(is_served)


def test_a_slow_template_does_not_hold_the_event_loop():
    lane, has_run = Lane(1), threading.Event()

    async def render():
        asyncio.get_running_loop().call_soon(has_run.set)
        return await lane.run(b'{"messages": []}', lambda _: has_run.wait(10))

    with closing(lane):
        assert asyncio.run(render())


def hold(engine, stack, is_streamed, steps):
    """A ticket that nobody reads, for which this many steps with 1,000 tokens' logprobs have come."""
    request = Submit(0, [EncodedPrompt([1], False)], 1, GenerationSettings(), 100, [], False)
    ticket = stack.enter_context(engine.submitted(request, is_streamed))
    top = packed_top([(1, -1.0)] * 100)
    update = Update(ticket.keys[0], 0, "a", [1] * 1000, [0.0] * 1000, [top] * 1000, None, None)
    for _ in range(steps):
        engine.data_received(framed(Report([update], Status())))
    return ticket


def test_unread_answers_are_bounded_each_and_together():
    engine = link.EngineLink(print, lambda _: None)
    with ExitStack() as stack:
        behind, far_behind = (hold(engine, stack, True, steps) for steps in (12, 13))
        assert not behind.error
        assert (far_behind.size, engine.open_choices) == (0, 1)
        with pytest.raises(ApiError, match="16 MiB of the stream is unread"):
            asyncio.run(far_behind.wait())
        largest, other = (hold(engine, stack, False, steps) for steps in (100, 95))
        assert [bool(ticket.error) for ticket in (behind, largest, other)] == [False, True, False]
        assert len(list(behind.news())) == 12
        assert behind.size == 0
