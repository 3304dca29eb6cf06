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
    return decode_text(read_bytes(path, noun, most_mib), path)


def read_bytes(path: str, noun: str, most_mib: int) -> bytearray:
    try:
        with open(path, "rb") as file:
            return _read(file, f"{noun} {path}", most_mib)
    except OSError as error:
        raise PredictorError(f"cannot read {noun} {path}: {error.strerror}; check the path") from None


def read_standard_input(most_mib: int) -> str:
    return decode_text(read_standard_bytes(most_mib), STANDARD_INPUT)


def read_standard_bytes(most_mib: int) -> bytearray:
    if sys.stdin is None:
        raise PredictorError(f"{STANDARD_INPUT} is closed; pipe the text in, or name a file")
    try:
        return _read(sys.stdin.buffer, STANDARD_INPUT, most_mib)
    except OSError as error:
        raise PredictorError(f"cannot read {STANDARD_INPUT}: {error.strerror}; name a file") from None


def _read(file: BinaryIO, what: str, most_mib: int) -> bytearray:
    content = bytearray()
    while chunk := file.read(_CHUNK_BYTES):  # in pieces, since a pipe has no size to ask for
        content += chunk
        if len(content) > most_mib << 20:
            raise PredictorError(f"{what} is over the limit of {most_mib} MiB; split it")
    return content


def decode_text(content: bytes | bytearray, path: str, encoding: str | None = None) -> str:
    """The text, without its byte order mark and with "\\n" line ends. Unless given, it is in a UTF."""
    # Goes by the byte order mark, or else by where the zero bytes fall among the first characters.
    used = encoding or json.detect_encoding(bytes(content[:4]))
    try:
        text = content.decode(used).removeprefix("\ufeff")
    except UnicodeError as error:
        line = (
            content[: getattr(error, "start", 0)]
            .decode("latin-1" if encoding else used, "replace")
            .count("\n")
            + 1
        )
        name = used.removesuffix("-sig").upper()
        mend = "give its real --encoding" if encoding else "save the file as UTF-8"
        raise PredictorError(f"{path}, line {line}: not valid {name}; {mend}") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")
