"""The HTTP process's side of the engine: starts its process, sends it requests, and sorts what comes back."""

import asyncio
import json
import logging
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from predictor.arguments import PredictorArgument
from predictor.errors import PredictorError
from predictor.server.channel import Unframer, Unreadable, framed
from predictor.server.errors import ApiError
from predictor.server.messages import Cancel, LoadFailed, Ready, Status, Submit, Update
from predictor.server.ticket import Ticket

MOST_UNREAD = 16 << 20  # bytes that one stream may fall behind by
MOST_HELD = 256 << 20  # bytes of all the answers that are not yet written
SECONDS_TO_EXIT = 30  # for the last step, and for saving the drafter's memory
# The child must find the same package and plug-ins as this process, whatever its working folder holds.
_BOOT = (
    "import sys; sys.path[:] = {path}; from predictor.server.engine_process import main; main({descriptor})"
)

logger = logging.getLogger("predictor")


class EngineLink(asyncio.Protocol):
    """It reads whatever the engine sends at once, so a client that reads slowly holds up only itself."""

    def __init__(self, on_death: Callable[[str], None], on_first_token: Callable[[float], None]) -> None:
        self.status = Status()
        self.next_key = 0
        self._on_death = on_death
        self._on_first_token = on_first_token
        self._tickets: dict[int, Ticket] = {}  # by the key of each unfinished choice
        self._open: set[Ticket] = set()  # also those that are still being written
        self._unframer = Unframer()
        self._process: subprocess.Popen[bytes] | None = None
        self._transport: asyncio.Transport | None = None
        self._death: str | None = None
        self._is_stopping = False

    async def start(self, arguments: PredictorArgument) -> Ready:
        loop = asyncio.get_running_loop()
        self._ready: asyncio.Future[Ready] = loop.create_future()
        ours, theirs = socket.socketpair()
        with theirs:
            path = json.dumps(list(map(str, sys.path)), ensure_ascii=False)
            self._process = subprocess.Popen(
                [sys.executable, "-c", _BOOT.format(path=path, descriptor=theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the HTTP process, which then winds down
            )
        self._transport, _ = await loop.create_connection(lambda: self, sock=ours)
        self._send(arguments)
        return await self._ready

    async def stop(self) -> None:
        self._is_stopping = True
        if self._transport:
            self._transport.abort()
        if self._process:
            if self._ready.done() and not self._ready.cancelled():
                with suppress(subprocess.TimeoutExpired):
                    await asyncio.to_thread(self._process.wait, SECONDS_TO_EXIT)
            self._process.kill()
            self._process.wait()

    @property
    def open_choices(self) -> int:
        return len(self._tickets)

    def ticket_of(self, key: int) -> Ticket | None:
        return self._tickets.get(key)

    @contextmanager
    def submitted(self, request: Submit, is_streamed: bool) -> Iterator[Ticket]:
        """Numbers the request's choices. Leaving cancels those that have not ended."""
        if self._death:
            raise ApiError(503, self._death)
        request = request._replace(first_key=self.next_key)
        ticket = Ticket(request, is_streamed)
        self.next_key = ticket.keys.stop
        self._send(request, ticket.keys)
        self._tickets.update(dict.fromkeys(ticket.keys, ticket))
        self._open.add(ticket)
        try:
            yield ticket
        finally:
            self._open.remove(ticket)
            self._cancel(ticket)

    def data_received(self, data: bytes) -> None:
        for message in self._unframer.feed(data):
            if isinstance(message, LoadFailed):
                self._death = message.reason
            elif isinstance(message, Ready):
                if not self._ready.done():
                    self._ready.set_result(message)
            elif isinstance(message, Unreadable):  # any running request may have had tokens in it
                for ticket in set(self._tickets.values()):
                    self._fail(ticket, ApiError(500, f"the engine's report was lost: {message.error!r:.200}"))
            else:
                self.status = message.status
                for update in message.updates:
                    self._deliver(update)
                self._shed()

    def connection_lost(self, _: Exception | None) -> None:
        self._transport = None
        is_expected = self._is_stopping
        self._death = self._death or ("the server is stopping" if is_expected else self._cause_of_death())
        for ticket in self._tickets.values():
            ticket.fail(ApiError(503, self._death))
        if not self._ready.done():
            self._ready.set_exception(PredictorError(self._death))
        elif not is_expected:
            self._on_death(self._death)

    def _cause_of_death(self) -> str:
        assert self._process
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(1)
        if self._process.returncode == -9:
            return "the engine's process was killed; if memory ran out, lower kv_cache_memory or batch_size"
        return f"the engine's process died with status {self._process.returncode}; start the server again"

    def _deliver(self, update: Update) -> None:
        ticket = self._tickets.get(update.key)
        if ticket is None:  # cancelled while the step ran
            return
        if update.fault:
            logger.warning("request %d failed: %s", update.key, update.fault)
            return self._fail(ticket, ApiError(500, update.fault))
        if update.key in ticket.without_token:
            ticket.without_token.remove(update.key)
            self._on_first_token(time.monotonic() - ticket.submitted)
        if update.ending:
            del self._tickets[update.key]
        ticket.put(update)
        if ticket.is_streamed and ticket.size > MOST_UNREAD:
            behind = f"over {MOST_UNREAD >> 20} MiB of the stream is unread; read it as it comes"
            self._fail(ticket, ApiError(408, behind))

    def _shed(self) -> None:
        while sum(ticket.size for ticket in self._open) > MOST_HELD:
            full = f"over {MOST_HELD >> 20} MiB of answers wait, this the largest; stream it, or ask for less"
            self._fail(max(self._open, key=lambda ticket: ticket.size), ApiError(503, full))

    def _fail(self, ticket: Ticket, error: ApiError) -> None:
        ticket.fail(error)
        self._cancel(ticket)

    def _cancel(self, ticket: Ticket) -> None:
        if keys := [key for key in ticket.keys if self._tickets.pop(key, None)]:
            self._send(Cancel(keys))

    def _send(self, message: object, keys: range = range(0)) -> None:
        if self._transport:
            self._transport.write(framed(message, keys))
