"""Constrained decoding, on random models, which have no idea of JSON."""

import json
import re
from collections import Counter
from itertools import product

import jsonschema
import pytest
from scipy import stats

from predictor import PredictorError, Verdict, Verifier
from predictor.options.built_in import built_in_names
from tests.scripted import DRAFTERS, PROMPTS, answers, load, load_drafting, total, write_markov_model
from tests.text.conftest import PIECE_DECODERS, write_piece_tokenizer
from tests.tiny_model import write_tiny_model

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 4},
        "größe": {"type": "integer", "minimum": 0, "maximum": 300},
        "tags": {"type": "array", "items": {"enum": ["red", "green"]}, "maxItems": 2},
        "ok": {"type": "boolean"},
    },
    "required": ["name", "größe", "tags", "ok"],
}
PATTERN = r"(abc|ab)+[0-9]{2}é"
EACH = [
    {"json_schema": SCHEMA, "seed": 1},
    {"regex": PATTERN, "temperature": 0},
    {"seed": 3, "max_length": 12},
    {"grammar": 'root ::= "(" [a-c]{1,5} ")" tail\ntail ::= "!" | "?!"', "seed": 4, "top_p": 1},
    {"choices": ["yes", "yes, sir", "没有"], "seed": 5, "repetition_penalty": 1.3},
]


@pytest.fixture(scope="module")
def plain(tiny_model):
    return load(tiny_model, max_length=120)


@pytest.fixture(scope="module")
def draft_model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("drafter"), seed=1)


def check(results):
    assert [result.finish_reason for result in results] == ["stop", "stop", "length", "stop", "stop"]
    jsonschema.validate(json.loads(results[0].text), SCHEMA)
    assert re.fullmatch(PATTERN, results[1].text)
    assert re.fullmatch(r"\([a-c]{1,5}\)\??!", results[3].text)
    assert results[4].text in EACH[4]["choices"]


def test_each_kind_of_constraint_holds(plain):
    results = plain.generate(PROMPTS, EACH)
    check(results)
    assert (
        results[0].text == json.dumps(json.loads(results[0].text), ensure_ascii=False)
        or "\\" in results[0].text
    )


@pytest.mark.parametrize("drafter", [*DRAFTERS, "draft_head"])
def test_exact_gives_the_plain_text_in_a_mixed_batch(drafter, tiny_model, draft_model, request):
    options = {"max_length": 120}
    model = request.getfixturevalue("head_target") if drafter == "draft_head" else tiny_model
    expected = load(model, **options).generate(PROMPTS, EACH)
    if drafter == "draft_head":
        options["draft_model_name_or_path"] = str(request.getfixturevalue("trained_head"))
    options |= {"batch_size": 3, "speculate_draft_policy": "fixed", "kv_cache_memory": "150KB"}
    results = load_drafting(model, drafter, draft_model, **options).generate(PROMPTS, EACH)
    assert answers(results) == answers(expected)
    assert results[0].stats.steps < len(results[0].token_ids) / 2  # as forced text is drafted


@pytest.mark.parametrize("verifier", built_in_names("verifiers"))
@pytest.mark.parametrize("drafter", ["auto", "draft_model"])
def test_no_verifier_breaks_the_grammar(verifier, drafter, tiny_model, draft_model, tmp_path):
    options = {"max_length": 400, "batch_size": 5, "trace": tmp_path / "trace.jsonl"}
    results = load_drafting(tiny_model, drafter, draft_model, verifier, **options).generate(PROMPTS, EACH)
    check(results)
    assert total(results, "accepted")
    assert '"grammar"' in options["trace"].read_text()


class Vandal(Verifier):
    sees_empty_drafts = True

    def verify(self, draft, rows, request):
        return Verdict(range(len(draft)), [256, ord("}"), ord("\n")][len(request.tokens) % 3])


def test_nor_does_a_plug_in_that_returns_anything(tiny_model):
    result = load(tiny_model, "auto", Vandal(), max_length=200).generate(["a"], json_schema=SCHEMA)[0]
    jsonschema.validate(json.loads(result.text), SCHEMA)


@pytest.mark.parametrize("verifier", [None, "exact"])
def test_nor_do_blocks_of_masks(tiny_model, verifier):
    options = {"decode_strategy": "block_confidence", "mask_token_id": 259, "confidence_threshold": 0}
    result = load(tiny_model, strategy=verifier, max_length=200, **options).generate(
        ["a"], json_schema=SCHEMA
    )[0]
    jsonschema.validate(json.loads(result.text), SCHEMA)


def test_a_draft_model_may_lack_the_only_token_allowed(tmp_path):
    target, small = write_tiny_model(tmp_path / "a", vocab_size=330), write_tiny_model(tmp_path / "b", seed=1)
    predictor = load_drafting(target, "draft_model", small, "rejection", speculate_draft_policy="fixed")
    result = predictor.generate(["a"], grammar='start: /[ab]{3}/ <[300-301]> "z"', seed=1)[0]
    assert result.token_ids[3] in (300, 301)
    assert re.fullmatch("[ab]{3}z", result.text)


TARGET = {
    "s": {"a": 0.5, "b": 0.3, "c": 0.2},
    "a": {"a": 0.2, "b": 0.2, "c": 0.6},
    "b": {"a": 0.5, "b": 0.1, "c": 0.4},
}
TARGET |= {"c": {"a": 0.3, "b": 0.6, "c": 0.1}}
DRAFTED = {last: {"a": 0.1, "b": 0.25, "c": 0.65} for last in "sabc"}
LANGUAGE = "[abc](ac[ab]|b[ab][bc]|cba)"


@pytest.mark.slow
@pytest.mark.no_cover
@pytest.mark.parametrize(
    ("verifier", "drafter", "is_lossless"),
    [
        ("rejection", "draft_model", True),
        ("block", "draft_model", True),
        ("block", "auto", True),
        ("top1", "draft_model", False),
    ],
)
def test_sampling_keeps_its_distribution_under_a_grammar(verifier, drafter, is_lossless, tmp_path):
    texts = [text for text in map("".join, product("abc", repeat=4)) if re.fullmatch(LANGUAGE, text)]
    chances = dict.fromkeys(texts, 1.0)
    for text, length in product(texts, range(4)):
        row, allowed = TARGET[f"s{text}"[length]], {t[length] for t in texts if t[:length] == text[:length]}
        chances[text] *= row[text[length]] / sum(row[token] for token in allowed)
    target, small = write_markov_model(tmp_path / "t", TARGET), write_markov_model(tmp_path / "d", DRAFTED)
    options = {"temperature": 1, "top_p": 1, "batch_size": 32, "seed": 0, "speculate_draft_policy": "fixed"}
    results = load_drafting(target, drafter, small, verifier, **options).generate(
        ["s"] * 2000, regex=LANGUAGE
    )
    counts = Counter(result.text for result in results)
    assert total(results, "accepted") > 500
    test = stats.chisquare([counts[text] for text in texts], [2000 * chances[text] for text in texts])
    assert (test.pvalue > 1e-3) == is_lossless


@pytest.mark.parametrize("settings", [{"ignore_eos": True}, {"min_length": 20}, {"max_length": 3}])
def test_a_complete_text_ends_the_answer(plain, settings):
    result = plain.generate(["a"], regex="x[yz]!", **settings)[0]
    assert (result.finish_reason, len(result.token_ids)) == ("stop", 3)


@pytest.mark.parametrize("decoder", ["llama2", "metaspace"])
def test_sentencepiece_neither_adds_nor_drops_a_space(tmp_path, decoder):
    write_piece_tokenizer(write_tiny_model(tmp_path, vocab_size=272), PIECE_DECODERS[decoder])
    (tmp_path / "tokenizer_config.json").write_text("{}")
    for text in ("ab a好", " ab", "a<s>  é"):
        assert load(tmp_path, "auto").predict(["a"], choices=[text]) == [text]


def test_an_end_token_comes_only_where_the_text_may_end(plain):
    result = plain.generate(["a"], regex="[ab]{5,}", logit_bias={256: 100})[0]
    assert (len(result.text), result.token_ids[-1], result.finish_reason) == (5, 256, "stop")
    assert plain.generate(["a"], regex="[ab]{5,}", max_length=3)[0].finish_reason == "length"


# It compiles, and passes llguidance's limit on a row's items only after a few tokens.
TOO_WIDE = "start: /[xw]{6}/ wide\nwide: " + " | ".join(f'"y" wide "{n}"' for n in range(2100)) + ' | "z"'


def test_an_ambiguous_grammar_is_stopped_before_it_stalls_the_engine(plain, monkeypatch):
    monkeypatch.setattr("predictor.grammar.constraint.LONGEST_SECONDS", 0.003)
    (result,) = plain.generate(
        ["a"], grammar='start: s\ns: s s s | s s | "y"', ignore_eos=True, max_length=400
    )
    assert "too ambiguous" in result.error


def test_a_matcher_that_fails_is_an_error_and_harms_no_other(tiny_model):
    each = [{"grammar": TOO_WIDE}, {"regex": "ok"}]
    failed, fine = load(tiny_model, "auto", batch_size=2, max_length=500).generate(["a", "b"], each)
    assert (failed.finish_reason, fine.text) == ("error", "ok")
    assert re.search(r"grammar failed after \d+ tokens", failed.error)


def test_a_request_replaces_the_predictors_constraint(tiny_model):
    predictor = load(tiny_model, choices=["left"])
    assert predictor.predict(["a"]) + predictor.predict(["a"], regex="right") == ["left", "right"]
    with pytest.raises(PredictorError, match="regex and choices each constrain"):
        predictor.predict(["a"], regex="a", choices=["b"])
