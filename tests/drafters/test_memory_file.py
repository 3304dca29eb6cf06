import os
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save

from predictor import PredictorError
from predictor.evaluation.internals import tokenizer_of
from tests.scripted import answers, load
from tests.tiny_model import write_tiny_model

OPTIONS = {"speculate_draft_policy": "fixed", "temperature": 0, "ignore_eos": True, "max_length": 40}


def answer(model, path, prompt="abc"):
    return load(model, "auto", draft_memory=str(path), **OPTIONS).generate([prompt])[0]


@pytest.fixture
def path(tiny_model, tmp_path):
    answer(tiny_model, tmp_path / "memory")
    return tmp_path / "memory"


def test_a_saved_memory_helps_the_next_run_and_keeps_growing(tiny_model, path):
    answer(tiny_model, path, "another prompt")
    for prompt in ("abc", "another prompt"):
        fresh, helped = answer(tiny_model, "none", prompt), answer(tiny_model, path, prompt)
        assert answers([helped]) == answers([fresh])
        assert helped.stats.steps < fresh.stats.steps / 2
    assert list(path.parent.iterdir()) == [path]


def test_a_memory_still_opens_when_the_tokenizer_has_gained_tokens(path, tmp_path):
    model = write_tiny_model(tmp_path / "model")
    (model / "added_tokens.json").write_text('{"<|tool|>": 260}')
    assert tokenizer_of(load(model)).vocabulary()[-1] == "<|tool|>"
    assert answer(model, path).stats.steps < answer(model, "none").stats.steps / 2


def test_a_failed_save_keeps_the_old_file_and_the_answer(tiny_model, path, monkeypatch, caplog):
    def full_disk(_):
        raise OSError("No space left on device")

    before = path.read_bytes()
    monkeypatch.setattr(os, "fsync", full_disk)
    assert len(answer(tiny_model, path, "other").token_ids) == 40
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]
    assert caplog.messages == ["draft_memory was not saved: No space left on device"]


def test_a_memory_from_a_longer_vocabulary_is_usable(tiny_model, tmp_path):
    padded = write_tiny_model(tmp_path / "padded", vocab_size=512)
    assert max(answer(padded, tmp_path / "memory").token_ids) >= 260
    assert answers([answer(tiny_model, tmp_path / "memory")]) == answers([answer(tiny_model, "none")])


def rewritten(path, tensors=None, **changes):
    with safe_open(path, "np") as file:
        return save(tensors or load_file(path), file.metadata() | changes)


FAULTS = {
    "empty": (lambda _: b"", "damaged"),
    "text": (lambda _: b"my notes\n" * 9, "not a draft memory"),
    "cut in the header": (lambda path: path.read_bytes()[:40], "damaged"),
    "cut at the end": (lambda path: path.read_bytes()[:-1], "damaged"),
    "a changed byte": (lambda path: path.read_bytes()[:-1] + b"\x55", "damaged"),
    "weights": (lambda _: save({"weight": np.ones(3)}), "not a draft memory"),
    "a missing part": (lambda path: rewritten(path, {"answers": np.ones(3, np.int32)}), "damaged"),
    "a later version": (lambda path: rewritten(path, version="99"), "version '99'"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_file_is_refused_and_left_alone(tiny_model, path, fault):
    spoil, message = FAULTS[fault]
    path.write_bytes(content := spoil(path))
    with pytest.raises(PredictorError, match=f"draft_memory .*{message}") as caught:
        answer(tiny_model, path)
    assert "\n" not in str(caught.value)
    assert path.read_bytes() == content


def test_a_file_from_another_tokenizer_is_refused_and_left_alone(path):
    tokenizer = write_tiny_model(path.parent / "other") / "tokenizer.json"
    tokenizer.write_bytes(tokenizer.read_bytes().replace(b"<|endoftext|>", b"<|over|>"))
    before = path.read_bytes()
    with pytest.raises(PredictorError, match="another tokenizer"):
        answer(tokenizer.parent, path)
    assert path.read_bytes() == before


@pytest.mark.parametrize(
    ("name", "message"), [(".", "not a draft memory"), ("absent/memory", "folder is missing")]
)
def test_a_path_that_cannot_hold_a_memory_is_refused(tiny_model, tmp_path, name, message):
    with pytest.raises(PredictorError, match=message):
        answer(tiny_model, Path(tmp_path, name))
