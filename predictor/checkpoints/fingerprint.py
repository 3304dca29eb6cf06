"""Digests that tell models apart by content, wherever they lie.

Users' resume records hold them, so what is hashed, and in which order, must never change.
"""

import hashlib
import json
import os
import zlib
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from predictor.checkpoints import files
from predictor.checkpoints.stored_array import StoredArray
from predictor.errors import PredictorError

_WHOLE_BELOW = 8 * 2**20
_SAMPLE_BYTES = 4096
_SPAN_BYTES, _READ_BYTES = 16 * 2**20, 2**18  # a thread's share, and what stays in its core's cache
_MOST_THREADS = 8


def content_fingerprint(paths: Iterable[Path]) -> str:
    """Covers every byte, at about the speed of reading: a CRC for each span, on several threads.

    That finds any accident, such as further training, and is no defence against a forger.
    """
    try:
        spans = [(path, start) for path in paths for start in range(0, path.stat().st_size, _SPAN_BYTES)]
        pool = ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS))
        try:
            checksums = list(pool.map(_checksum, spans))
        finally:
            pool.shutdown(cancel_futures=True)  # or Ctrl-C would wait for them all
    except OSError as error:
        raise PredictorError(f"cannot read {error.filename}: {error.strerror}; check its disk") from None
    return hashlib.sha256(json.dumps(checksums).encode()).hexdigest()


def _checksum(span: tuple[Path, int]) -> int:
    path, start = span
    checksum = 0
    with path.open("rb") as file:
        file.seek(start)
        for _ in range(_SPAN_BYTES // _READ_BYTES):
            checksum = zlib.crc32(file.read(_READ_BYTES), checksum)
    return checksum


def weights_fingerprint(arrays: Mapping[str, StoredArray]) -> str:
    """Covers a small file whole; of a large one, each array's name, shape, type, start, middle and end."""
    by_file: dict[Path, list[str]] = {}
    for name in sorted(arrays):
        by_file.setdefault(arrays[name].file, []).append(name)
    digest = hashlib.sha256()
    for path, names in sorted(by_file.items(), key=lambda item: item[0].name):
        if path.stat().st_size < _WHOLE_BELOW:
            digest.update(path.read_bytes())
            continue
        for name in names:
            array = arrays[name]
            digest.update(json.dumps([name, array.shape, array.dtype.name]).encode())
            data, size = array.as_bytes(), min(_SAMPLE_BYTES, array.nbytes)
            for start in sorted({0, (array.nbytes - size) // 2, array.nbytes - size}):
                digest.update(data.read(start, start + size).tobytes())
    return digest.hexdigest()


def folder_fingerprint(folder: Path, of_weights: str) -> str:
    """Adds the small files that we read. Another program may download further ones into the hub's cache."""
    names = [files.CONFIG, files.GENERATION_CONFIG]
    if tokenizer := files.first_present(folder, files.TOKENIZER_FILES):
        names += [tokenizer.name]
        names += [files.MERGES] if tokenizer.name == files.VOCABULARY else []
        names += [files.ADDED_TOKENS] if tokenizer.name != files.TOKENIZER else []
    names += [files.TOKENIZER_CONFIG, files.SPECIAL_TOKENS, files.JINJA_TEMPLATE, files.JSON_TEMPLATE]
    digest = hashlib.sha256(of_weights.encode())
    for name in names:
        if (folder / name).is_file():
            digest.update(name.encode() + hashlib.sha256(files.read_bytes(folder / name)).digest())
    return digest.hexdigest()
