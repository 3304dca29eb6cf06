"""A GGUF file that stays on the hub: its header, and the few rows that get checked, come by ranges."""

import io
import re
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
import numpy as np
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]
from numpy.typing import NDArray

from predictor.checkpoints.gguf.file import GgufFile
from predictor.checkpoints.gguf.header import Header, StoredTensor, parse_header
from predictor.checkpoints.snapshot import TIMEOUT_S, Snapshot, retrying
from predictor.checkpoints.stored_array import StoredArray

_HEADER_STEP = 2**22  # bytes in a request. A header's size is known only once it has been walked.


class NoRanges(Exception):
    """A part of the file could not be had, though the whole may be."""


def open_remote(snapshot: Snapshot, file: str) -> GgufFile:
    """This and the result's reads may raise NoRanges. Its path, for messages, is OWNER/REPOSITORY/FILE."""

    def read_header(path: Path) -> Header:
        part = path.relative_to(snapshot.name).as_posix()
        url = huggingface_hub.hf_hub_url(snapshot.name, part, revision=snapshot.revision)
        _, size = _get(url, range(1))
        header = parse_header(path, io.BufferedReader(_Stream(url, size), _HEADER_STEP).read, size)

        class Tensor(StoredTensor):
            @property
            def data(self) -> StoredArray:
                span = range(self.offset, self.offset + self.size)
                return _Bytes(path, (self.size,), np.dtype(np.uint8), (), url=url, span=span)

        return header._replace(tensors={name: Tensor(*own) for name, own in header.tensors.items()})

    return GgufFile(Path(snapshot.name, file), read_header)


class _Stream(io.RawIOBase):
    def __init__(self, url: str, size: int) -> None:
        self._url, self._rest = url, range(size)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        span, self._rest = self._rest[: len(buffer)], self._rest[len(buffer) :]
        if span:
            buffer[: len(span)] = _get(self._url, span)[0]
        return len(span)


@dataclass(frozen=True, kw_only=True)
class _Bytes(StoredArray):
    url: str
    span: range

    def read(self, start: int = 0, stop: int | None = None) -> NDArray[Any]:
        span = self.span[start:stop]
        return np.frombuffer(bytearray(_get(self.url, span)[0] if span else b""), np.uint8)


def _get(url: str, span: range) -> tuple[bytes, int]:
    """Those bytes, and the size of the file."""
    try:
        return retrying(lambda: _request(url, span))
    except Exception as error:  # the HTTP client, and so its errors, differ between hub versions
        raise NoRanges from error


def _request(url: str, span: range) -> tuple[bytes, int]:
    """Streamed, since a server that ignores the range sends the whole model."""
    wanted = f"{span[0]}-{span[-1]}"
    headers = build_hf_headers() | {"Range": f"bytes={wanted}", "Accept-Encoding": "identity"}
    client: Any = huggingface_hub.get_session()
    is_httpx = hasattr(client, "build_request")  # or else it is of requests
    if is_httpx:
        reply = client.send(client.build_request("GET", url, headers=headers, timeout=TIMEOUT_S), stream=True)
    else:
        reply = client.get(url, headers=headers, timeout=TIMEOUT_S, stream=True)
    with closing(reply):
        reply.raise_for_status()
        given = re.fullmatch(rf"bytes {wanted}/(\d+)", reply.headers.get("Content-Range", ""))
        if given is None or len(data := reply.read() if is_httpx else reply.content) != len(span):
            raise NoRanges
        return data, int(given[1])
