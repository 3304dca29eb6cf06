"""Digests that tell models apart by content, wherever they lie.

Users' resume records hold them, so what is hashed, and in which order, must never change.
"""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path

from predictor.checkpoints import files
from predictor.checkpoints.stored_array import StoredArray

_WHOLE_BELOW = 8 * 2**20
_SAMPLE_BYTES = 4096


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
