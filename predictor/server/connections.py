"""Bounds how many connections are open, and how long a client may leave one stalled."""

import asyncio
import resource
import time
from contextlib import suppress
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol

from predictor.server.encoding import to_json
from predictor.server.errors import ApiError

SPARE_CONNECTIONS = 512  # beyond one for each slot and each place in the queue
_OTHER_FILES = 4096  # our own, and connections that are accepted only to be refused
_BUSY = to_json(ApiError(503, "too many connections are open; try again shortly").body)
_REFUSAL = (
    b"HTTP/1.1 503 Service Unavailable\r\ncontent-type: application/json\r\nretry-after: 1\r\n"
    b"connection: close\r\ncontent-length: %d\r\n\r\n%b" % (len(_BUSY), _BUSY)
)


def allow_files_for(connections: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = connections + _OTHER_FILES
    if 0 <= soft < wanted:
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(wanted, hard) if hard >= 0 else wanted, hard))


class Connection(H11Protocol):
    """On h11, because uvicorn's other parsers take headers of any size."""

    def __init__(self, most: int, patience: float, **uvicorns: Any) -> None:
        super().__init__(**uvicorns)
        self._most = most
        self._patience = patience
        self._idle_since = time.monotonic()
        self._is_between_requests = False
        self._timers: dict[str, asyncio.TimerHandle] = {}

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._drop_after("request", self._patience)
        if len(self.connections) > self._most:
            others = (one for one in self.connections if isinstance(one, Connection) and one is not self)
            idle = (one for one in others if not one._is_answering)
            oldest = min(idle, key=lambda one: one._idle_since, default=self)
            self.connections.discard(oldest)
            if oldest is self:
                transport.write(_REFUSAL)
                transport.close()
            else:
                oldest.transport.abort()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self._is_answering:  # the route times the body
            self._spare("request")
        elif self._is_between_requests:
            self._drop_after("request", self._patience)
        self._is_between_requests = False

    def on_response_complete(self) -> None:
        super().on_response_complete()
        if not self._is_answering:
            self._idle_since, self._is_between_requests = time.monotonic(), True
            # uvicorn closes an idle connection sooner, but that waits for the reply's end to be read.
            self._drop_after("request", self.timeout_keep_alive + self._patience)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._drop_after("reply", self._patience)

    def resume_writing(self) -> None:
        super().resume_writing()
        self._spare("reply")

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        for awaited in list(self._timers):
            self._spare(awaited)

    @property
    def _is_answering(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def _drop_after(self, awaited: str, seconds: float) -> None:
        self._spare(awaited)
        if self in self.connections:
            self._timers[awaited] = self.loop.call_later(seconds, self.transport.abort)

    def _spare(self, awaited: str) -> None:
        if timer := self._timers.pop(awaited, None):
            timer.cancel()
