"""Carries messages between the two processes. One that can't be read costs only its own requests."""

import pickle
import select
import socket
import struct
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

_HEADER = struct.Struct("<QQQ")  # the message's length, and the range of keys that it submits


class Unreadable(NamedTuple):
    """Stands in for a message that was lost, as when memory ran out."""

    keys: range
    error: Exception


def framed(message: object, keys: range = range(0)) -> bytes:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return _HEADER.pack(len(data), keys.start, keys.stop) + data


class Unframer:
    """Turns the bytes of a stream back into messages."""

    def __init__(self) -> None:
        self._buffer = bytearray()
        self._keys = range(0)
        self._is_header = True
        self._missing = _HEADER.size
        self._error: Exception | None = None

    def feed(self, data: bytes) -> Iterator[Any]:
        rest = memoryview(data)
        while rest:
            part, rest = rest[: self._missing], rest[self._missing :]
            self._missing -= len(part)
            if self._is_header:
                self._read_header(part)
                continue
            message = self._read_message(part)
            if not self._missing:
                self._buffer.clear()
                self._is_header, self._missing, self._error = True, _HEADER.size, None
                yield message

    def _read_header(self, part: memoryview) -> None:
        self._buffer += part
        if not self._missing:
            self._missing, first, stop = _HEADER.unpack(self._buffer)
            self._is_header, self._keys = False, range(first, stop)
            self._buffer.clear()

    def _read_message(self, part: memoryview) -> Any:
        if self._error is None:
            try:
                self._buffer += part
                return None if self._missing else pickle.loads(self._buffer)
            except Exception as error:
                self._error = error.with_traceback(None)
                self._buffer.clear()
        return Unreadable(self._keys, self._error)


class Channel:
    """The engine's end. Sending never waits: what the socket won't take yet goes out with a later call."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self._socket = connection
        self._unframer = Unframer()
        self._unsent = bytearray()

    def send(self, message: object) -> None:
        self._unsent += framed(message)
        self._flush()

    def receive(self, seconds: float | None) -> list[Any]:
        """The messages that have come, or else the first within this time. Raises EOFError at the end."""
        received: list[Any] = []
        while True:
            self._flush()
            try:
                if not (data := self._socket.recv(1 << 16)):
                    raise EOFError
                received += self._unframer.feed(data)
            except BlockingIOError:
                if received or seconds == 0:
                    return received
                poll = select.poll()
                poll.register(self._socket, select.POLLIN | (select.POLLOUT if self._unsent else 0))
                if not poll.poll(seconds and seconds * 1000):
                    return received

    def _flush(self) -> None:
        if self._unsent:
            with suppress(BlockingIOError):
                del self._unsent[: self._socket.send(self._unsent)]
