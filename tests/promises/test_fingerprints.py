"""Users' resume records, draft memories and heads hold these digests, so none may ever change.

Each is worked out here from the bytes that it covers.
"""

import hashlib
import json
import pickle
import zlib

import numpy as np
import pytest
from safetensors.numpy import save_file

from predictor.checkpoints.fingerprint import content_fingerprint
from predictor.checkpoints.gguf.file import GgufFile
from predictor.checkpoints.paddlenlp import PaddleNLPWeights
from predictor.checkpoints.safetensors import SafetensorsWeights
from predictor.model_loader.loading import open_checkpoint
from tests.gguf_model import write_file
from tests.text.folders import tokenizer_in
from tests.tiny_model import write_tiny_model

# Too large to be hashed whole.
TENSORS = {"b": np.arange(2**21, dtype=np.float32).reshape(2, -1), "a": np.ones(3, np.float16)}


def sha256(*parts):
    return hashlib.sha256(b"".join(p if isinstance(p, bytes) else p.encode() for p in parts)).hexdigest()


def sampled(a_description, b_description):
    b = TENSORS["b"].tobytes()
    middle = len(b) // 2 - 2048
    samples = b[:4096], b[middle : middle + 4096], b[-4096:]
    return sha256(a_description, TENSORS["a"].tobytes(), b_description, *samples)


def test_large_weights_in_safetensors_and_pdparams(tmp_path):
    expected = sampled('["a", [3], "float16"]', '["b", [2, 1048576], "float32"]')
    save_file(TENSORS, tmp_path / "a.safetensors")
    (tmp_path / "a.pdparams").write_bytes(pickle.dumps(TENSORS, 4))
    assert SafetensorsWeights([tmp_path / "a.safetensors"]).fingerprint() == expected
    assert PaddleNLPWeights([tmp_path / "a.pdparams"], {}).fingerprint() == expected


def test_large_weights_in_gguf(tmp_path):
    path = write_file(tmp_path / "a.gguf", {}, TENSORS)
    content = path.read_bytes()
    header = content[: content.index(b"\1" + bytes(7) + b"a") + 33]  # through the last tensor's entry
    expected = sha256(sampled('["a", [6], "uint8"]', '["b", [8388608], "uint8"]'), header)
    assert GgufFile(path).fingerprint() == expected


def test_whole_files(tmp_path):
    content = bytes(range(251)) * 70_000
    (tmp_path / "a").write_bytes(content)
    (tmp_path / "b").write_bytes(b"b")
    checksums = [zlib.crc32(part) for part in (content[: 2**24], content[2**24 :], b"b")]
    assert content_fingerprint([tmp_path / "a", tmp_path / "b"]) == sha256(str(checksums))


def test_a_folder_counts_by_the_files_that_are_read(tmp_path):
    write_tiny_model(tmp_path)
    parts = [sha256((tmp_path / "model.safetensors").read_bytes())]
    for name in ("config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"):
        parts += [name, hashlib.sha256((tmp_path / name).read_bytes()).digest()]
    for name in ("vocab.json", "merges.txt", "tokenizer.model", "added_tokens.json"):
        (tmp_path / name).write_text("fetched later by another program")
    assert open_checkpoint(str(tmp_path)).fingerprint() == sha256(*parts)


@pytest.mark.parametrize("attempt", range(6))  # the library orders a vocabulary anew each time
def test_a_vocabulary_and_a_template(tmp_path, attempt):
    model = {"type": "BPE", "vocab": {"é": 0, "b": 2, "c": 2, "a": 2}, "merges": []}
    (tmp_path / "tokenizer.json").write_text(json.dumps({"model": model}))
    settings = {"eos_token": "é", "bos_token": "c", "chat_template": "a\r\nb"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    tokenizer = tokenizer_in(tmp_path)
    assert tokenizer.fingerprint() == sha256(r'["\u00e9", "", "c"]')
    assert tokenizer.template_fingerprint() == sha256(r'["a\nb", {"bos_token": "c", "eos_token": "\u00e9"}]')
