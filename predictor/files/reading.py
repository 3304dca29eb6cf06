"""Reads a text file the way editors and shells really save one."""

from __future__ import annotations

import json

from predictor.errors import PredictorError

_CHUNK_BYTES = 1 << 20


def read_text(path: str, noun: str, most_mib: int) -> str:
    """`noun` says what the file is, in errors. See `decode_text`."""
    content = bytearray()
    try:
        with open(path, "rb") as file:  # in pieces, since a pipe has no size to ask for
            while chunk := file.read(_CHUNK_BYTES):
                content += chunk
                if len(content) > most_mib << 20:
                    raise PredictorError(f"{noun} {path} is over the limit of {most_mib} MiB; split it")
    except OSError as error:
        raise PredictorError(f"cannot read {noun} {path}: {error.strerror}; check the path") from None
    return decode_text(content, path)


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
