"""Runs the app in this process with uvicorn, from binding the port to the last request."""

import asyncio
import contextlib
import os
import socket
import time
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any

import uvicorn

from predictor.arguments import PredictorArgument
from predictor.errors import PredictorError
from predictor.server.address import BACKLOG, listen, url_of
from predictor.server.app import create_app
from predictor.server.arguments import ServerArgument
from predictor.server.connections import SPARE_CONNECTIONS, Connection, allow_files_for
from predictor.server.service import Service

NICENESS = 5  # where they compete for a core, the engine gets three quarters of it
LINGER_SECONDS = 5.0  # for clients to read the last answers, once the engine has written them


def serve(arguments: PredictorArgument, options: ServerArgument, say: Callable[[str], None]) -> None:
    """Returns after SIGTERM or Ctrl-C. Raises PredictorError if the engine can't load, or dies."""
    with listen(options.host, options.port) as listener:
        server = _Server(arguments, options, url_of(*listener.getsockname()[:2]), say)
        server.run([listener])
    if server.service.failure:
        raise PredictorError(server.service.failure)


class _Server(uvicorn.Server):
    def __init__(
        self, arguments: PredictorArgument, options: ServerArgument, url: str, say: Callable[[str], None]
    ) -> None:
        app = create_app(arguments, options, self._wind_down, waits_for_model=False)
        self.service: Service = app.state.service
        most_connections = self.service.places + SPARE_CONNECTIONS
        allow_files_for(most_connections)
        connection: Any = partial(Connection, most_connections, options.client_timeout)
        super().__init__(
            uvicorn.Config(
                app,
                lifespan="on",
                http=connection,
                ws="none",
                log_level="error",
                access_log=False,
                proxy_headers=False,
                server_header=False,
                backlog=BACKLOG,
                timeout_keep_alive=75,  # longer than clients', or one that they reuse may just have closed
            )
        )
        self._url: str | None = url  # until it is announced
        self._say = say
        self._is_hurried = False

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Unlike uvicorn's, this does not raise the signal again: a server that was told to stop exits 0."""
        self._is_hurried = self.should_exit
        self._wind_down()

    def _wind_down(self) -> None:
        self.should_exit = True

    async def on_tick(self, counter: int) -> bool:
        if self._url and self.service.is_loaded:
            with contextlib.suppress(OSError):
                os.nice(NICENESS)  # only now, or the engine's process would inherit it
            self._say(self.service.model.description)
            self._say(f"Listening on {self._url}")
            self._url = None
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if self.service.is_busy and not self.service.failure:
            self._say("Finishing the open requests; a second signal drops them")
        dropping = asyncio.create_task(self._drop_lingering())
        await super().shutdown(sockets)
        dropping.cancel()

    async def _drop_lingering(self) -> None:
        """uvicorn would wait for ever on a client that neither reads nor leaves."""
        last_busy = time.monotonic()
        while not self._is_hurried and time.monotonic() - last_busy < LINGER_SECONDS:
            await asyncio.sleep(0.1)
            if self.service.is_busy and not self.service.failure:
                last_busy = time.monotonic()
        for connection in list(self.server_state.connections):
            connection.transport.abort()
