"""Reads a text file the way editors and shells really save one."""

from __future__ import annotations

import json
import sys
from typing import BinaryIO

from predictor.errors import PredictorError

STANDARD_INPUT = "standard input"
_CHUNK_BYTES = 1 << 20


def read_text(path: str, noun: str, most_mib: int) -> str:
    """`noun` says what the file is, in errors. See `decode_text`."""
    try:
        with open(path, "rb") as file:
            return _read(file, f"{noun} {path}", path, most_mib)
    except OSError as error:
        raise PredictorError(f"cannot read {noun} {path}: {error.strerror}; check the path") from None


def read_standard_input(most_mib: int) -> str:
    if sys.stdin is None:
        raise PredictorError(f"{STANDARD_INPUT} is closed; pipe the text in, or name a file")
    try:
        return _read(sys.stdin.buffer, STANDARD_INPUT, STANDARD_INPUT, most_mib)
    except OSError as error:
        raise PredictorError(f"cannot read {STANDARD_INPUT}: {error.strerror}; name a file") from None


def _read(file: BinaryIO, what: str, place: str, most_mib: int) -> str:
    content = bytearray()
    while chunk := file.read(_CHUNK_BYTES):  # in pieces, since a pipe has no size to ask for
        content += chunk
        if len(content) > most_mib << 20:
            raise PredictorError(f"{what} is over the limit of {most_mib} MiB; split it")
    return decode_text(content, place)


def decode_text(content: bytes | bytearray, path: str) -> str:
    """The text of a UTF-8, UTF-16 or UTF-32 file, without its byte order mark and with "\\n" line ends."""
    # Goes by the byte order mark, or else by where the zero bytes fall among the first characters.
    encoding = json.detect_encoding(bytes(content[:4]))
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        line = content[: error.start].decode(encoding, errors="replace").count("\n") + 1
        name = encoding.removesuffix("-sig").upper()
        raise PredictorError(f"{path}, line {line}: not valid {name}; save the file as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")
