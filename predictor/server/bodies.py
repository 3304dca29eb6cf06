"""Reads requests' bodies, within limits on each one's size and time, and on the memory of all."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from starlette.requests import ClientDisconnect, Request

from predictor.server.arguments import ServerArgument
from predictor.server.errors import ApiError, client_left

FULL_BODIES = 8  # the open requests' bodies may together be as large as this many of the largest
FREE_BYTES = 64 << 10  # of each body, so that large ones never shut out an ordinary one


class Bodies:
    def __init__(self, server: ServerArgument) -> None:
        self._largest = server.max_body_size
        self._seconds = server.client_timeout
        self._room = FULL_BODIES * server.max_body_size

    @contextmanager
    def share(self) -> Iterator[Callable[[int], None]]:
        """Room for one body, by a function that is told its size as it grows.

        A request keeps it until it ends, since its prompts and its prediction take memory in proportion.
        """
        taken = 0

        def grow(size: int) -> None:
            nonlocal taken
            more = max(size - FREE_BYTES, 0) - taken
            if more > self._room:
                raise ApiError(429, "too many large bodies are open; try again shortly")
            self._room -= more
            taken += more

        try:
            yield grow
        finally:
            self._room += taken

    async def read(self, request: Request, grow: Callable[[int], None]) -> bytes:
        declared = request.headers.get("content-length", "")
        self._refuse_large(int(declared) if declared.isdecimal() else 0)
        body = bytearray()

        async def receive() -> None:
            async for chunk in request.stream():
                body.extend(chunk)
                self._refuse_large(len(body))
                grow(len(body))

        try:
            await asyncio.wait_for(receive(), self._seconds)
            return bytes(body)
        except ClientDisconnect:
            raise client_left() from None
        except asyncio.TimeoutError:
            late = (
                f"the body did not arrive within {self._seconds:g} s; send it faster, or raise client_timeout"
            )
            raise ApiError(408, late) from None
        finally:
            body.clear()  # an error's traceback would keep it until the next collection

    def _refuse_large(self, size: int) -> None:
        if size > self._largest:
            raise ApiError(
                413, f"the body is over the limit of {self._largest} bytes; send less, or raise max_body_size"
            )
