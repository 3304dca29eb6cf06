"""A reference that requests share is tokenized and indexed once, and what is kept of it is bounded."""

import weakref
from collections import Counter
from random import Random
from types import SimpleNamespace

import pytest

from predictor import GenerationSettings, Request
from predictor.drafters import inference_with_reference
from predictor.drafters.guessing import guesser
from predictor.drafters.guessing.guesser import Guesser, Memory, ReferenceIndex, new_calibration
from predictor.text import references
from predictor.text.references import Reference, ReferenceEncoder, reference_texts, shared_index
from tests.scripted import load, write_reciter

TEXT = "abcdef\nghijklmnopqrstuvw"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_reciter(tmp_path_factory.mktemp("reciter"), ">" + TEXT)


@pytest.fixture
def work(monkeypatch):
    """How often each text has been tokenized, and indexed."""
    counts = SimpleNamespace(tokenized=Counter(), indexed=Counter())
    tokenize = ReferenceEncoder._tokenize

    def counting_tokenize(self, text, has_crlf):
        counts.tokenized[text] += 1
        return tokenize(self, text, has_crlf)

    def counting_index(texts, kind, build):
        return shared_index(texts, kind, lambda: counts.indexed.update(map(bytes, texts)) or build())

    monkeypatch.setattr(ReferenceEncoder, "_tokenize", counting_tokenize)
    for module in (guesser, inference_with_reference):
        monkeypatch.setattr(module, "shared_index", counting_index)
    return counts


@pytest.mark.parametrize("drafter", ["auto", "inference_with_reference"])
@pytest.mark.parametrize("batch_size", [1, 4])
@pytest.mark.parametrize("shared", [[TEXT], [TEXT, *(f"{n:03}" for n in range(40))]], ids=["one", "many"])
def test_it_is_read_once_with_other_requests_between(model, work, drafter, batch_size, shared):
    options = {"speculate_draft_policy": "fixed", "batch_size": batch_size, "max_length": 6}
    each = [{"reference": own} for n in range(4) for own in (shared, f"{n}!", None, [f"{n}?", *shared])]
    results = load(model, drafter, temperature=0, **options).generate([">"] * len(each), each)
    assert results[0].stats.accepted > 0
    assert set(work.tokenized.values()) == set(work.indexed.values()) == {1}


def test_equal_texts_that_are_not_one_object_share_no_index():
    first, second = Reference([1, 2]), Reference([1, 2])
    indexes = [shared_index([text], "kind", object) for text in (first, second, first)]
    assert indexes[0] is indexes[2] is not indexes[1]


def test_a_text_keeps_one_index_of_a_kind_alive():
    texts = [Reference([n]) for n in range(3)]
    old = weakref.ref(shared_index(texts[:2], "kind", set))
    assert old() is shared_index(texts[:2], "kind", set)
    new = weakref.ref(shared_index(texts[1:], "kind", set))
    assert (old(), new()) == (None, set())
    texts.clear()
    assert new() is None


@pytest.mark.parametrize(("tokens", "count"), [(30, 99), (999, 4)])
def test_only_recent_references_and_those_in_use_are_kept(monkeypatch, tokens, count):
    monkeypatch.setattr(references, "KEPT_TOKENS", tokens)
    monkeypatch.setattr(references, "KEPT_REFERENCES", count)
    encoder = ReferenceEncoder(SimpleNamespace(encode=str.encode), 256)
    (in_use,) = encoder.encode(["in use"], "")
    long = weakref.ref(encoder.encode(["x" * 5000], "")[0])
    made = []
    for n in range(20):
        made.append(weakref.ref(encoder.encode([f"{n:010}"], "")[0]))
        assert n > 2 or long() is not None, "a reference over the bound can't be shared"
    assert [each() is not None for each in made] == [False] * 15 + [True] * 5
    assert long() is None
    assert encoder.encode(["in use"], "")[0] is in_use


def test_a_text_is_not_copied_for_each_request():
    text = "\ufeffone\r\ntwo"
    assert reference_texts(text)[0] is text


@pytest.mark.parametrize("count", [2, 40])
def test_auto_copies_from_separate_indexes_as_from_one(monkeypatch, count):
    random = Random(0)
    texts = [[1000 * n + i for i in range(random.randint(3, 30))] for n in range(count)]

    def drafts():
        requests = (Request(text[:2], 2, GenerationSettings(), 0, texts) for text in texts)
        return [Guesser(r, Memory(64, 8), new_calibration()).grow(40, 0, 0.2, True).draft for r in requests]

    separate = drafts()
    monkeypatch.setattr(guesser, "_reference_indexes", lambda texts: [ReferenceIndex(texts)])
    for text, ours, joined in zip(texts, separate, drafts(), strict=True):
        assert ours.tokens == joined.tokens == tuple(text[2:])
        assert ours.confidences == joined.confidences
        assert set(ours.sources) == {"reference"}
