import json
from collections import Counter

import numpy as np
import pytest
from scipy import stats

from predictor import Draft, GenerationSettings, Request
from predictor.ops.loading import load_ops
from predictor.options.built_in import built_in_names
from predictor.runtime.host_rows import advance_mirostat
from predictor.runtime.sampler import Sampler
from tests.samplers.record import BASE, CASES, RECORDED, VOCABULARY, inputs
from tests.scripted import PROMPTS, TreeOracle, answers, load, load_drafting, total, write_markov_model

LLAMA_CPPS = json.loads(RECORDED.read_text())


def rows_of(logits, request, draft):
    ops = load_ops(1)
    sampler = Sampler(ops, VOCABULARY, (), spell=lambda token: bytes([token] * (token < 256)))
    return sampler.rows(ops.tensor(logits), [(request, draft)], [3])[0]


@pytest.mark.parametrize("case", range(len(CASES)), ids=lambda case: " ".join(CASES[case]))
def test_rows_are_llama_cpps_one_by_one_and_as_a_draft(case):
    (prompt, logits), expected = inputs(case), LLAMA_CPPS[case]
    request = Request(prompt, len(prompt), GenerationSettings(**BASE | CASES[case]), seed=0)
    drafted = list(rows_of(logits, request, Draft(one["drawn"] for one in expected[:-1])))
    for index, theirs in enumerate(expected):
        (row,) = rows_of(logits[index : index + 1], request, Draft())
        tokens, chances = row.support()
        assert (len(tokens), tokens.sum()) == (theirs["count"], theirs["sum of ids"])
        assert {token: row.probability(int(token)) for token in theirs["top"]} == pytest.approx(
            theirs["top"], rel=2e-4
        )
        assert row.top_tokens[0] == int(next(iter(theirs["top"])))
        assert row.entropy == pytest.approx(stats.entropy(chances), abs=1e-5)
        assert row.raw_logprob(row.drawn) == pytest.approx(
            logits[index, row.drawn] - np.logaddexp.reduce(logits[index]), abs=1e-4
        )
        assert (row.drawn, row.probabilities().tolist()) == (
            drafted[index].drawn,
            drafted[index].probabilities().tolist(),
        )
        advance_mirostat(request, row.probability(theirs["drawn"]))
        request.tokens.append(theirs["drawn"])


def test_xtc_fires_by_its_chance_and_draws_follow_what_is_left():
    logits = np.full((1, VOCABULARY), -99, np.float32)
    logits[0, :3] = np.log([0.6, 0.3, 0.1])
    settings = GenerationSettings(**BASE | {"temperature": 1, "xtc_probability": 0.25, "xtc_threshold": 0.2})
    counts = Counter(
        rows_of(logits, Request([1], 1, settings, seed), Draft())[0].drawn for seed in range(1500)
    )
    expected = 0.75 * np.array([0.6, 0.3, 0.1]) + 0.25 * np.array([0, 0.75, 0.25])
    assert stats.chisquare([counts[token] for token in range(3)], 1500 * expected).pvalue > 1e-3


EACH = [
    {"dry_multiplier": 2, "dry_allowed_length": 1, "dry_penalty_last_n": -1, "temperature": 0},
    {"mirostat": 1, "mirostat_eta": 1},
    {"mirostat": 2, "mirostat_eta": 1, "regex": "[a-m ]+"},
    {"xtc_probability": 0.5, "xtc_threshold": 0.05, "dynatemp_range": 0.5},
    {"typical_p": 0.5, "top_n_sigma": 2, "min_keep": 3},
]


def test_exact_gives_plain_decodings_text_with_trees_batches_and_preemption(tiny_model):
    plain = load(tiny_model, seed=1, max_length=40).generate(PROMPTS, EACH)
    usual = load(tiny_model, seed=1, max_length=40).generate(PROMPTS, [{"temperature": 0}, {}, {}, {}, {}])
    assert all(one.token_ids != other.token_ids for one, other in zip(plain, usual, strict=True))
    options = {"seed": 1, "max_length": 40, "batch_size": 3, "kv_cache_memory": "200KB"}
    for predictor in (
        load(tiny_model, TreeOracle(PROMPTS, plain, right=3), **options),
        load_drafting(tiny_model, "auto+model", tiny_model, speculate_draft_policy="fixed", **options),
    ):
        results = predictor.generate(PROMPTS, EACH)
        assert answers(results) == answers(plain)
        assert total(results, "accepted") > 20


@pytest.mark.parametrize("verifier", built_in_names("verifiers"))
def test_every_verifier_works_on_their_rows(tiny_model, verifier, tmp_path):
    predictor = load_drafting(
        tiny_model, "draft_model", tiny_model, verifier, seed=1, trace=tmp_path / "trace"
    )
    results = predictor.generate(PROMPTS, EACH)
    assert [result.error for result in results] == [None] * 5
    assert total(results, "accepted")


def test_dry_breaks_a_loop_however_long_the_history(tmp_path):
    model = write_markov_model(tmp_path, {"a": {"a": 0.9, "b": 0.1}, "b": {"a": 1}})
    predictor = load(model, "auto", temperature=0, max_length=6)
    assert predictor.predict(["b"], dry_multiplier=1) == ["aaaaab"]
    assert predictor.predict(["a" * 400], dry_multiplier=1, dry_penalty_last_n=-1)[0].startswith("b")
    assert predictor.predict(["b"], dry_multiplier=1, dry_sequence_breakers="a") == ["aaaaaa"]


@pytest.mark.parametrize("spread", [0.5, 4, 12])
@pytest.mark.parametrize(
    "own",
    [
        {"top_n_sigma": 2},
        {"typical_p": 0.99},
        {"dynatemp_range": 0.7},
        {"xtc_probability": 1, "xtc_threshold": 0.01},
        {"mirostat": 1, "mirostat_tau": 8},
        {"mirostat": 2, "mirostat_tau": 8},
    ],
    ids=" ".join,
)
def test_a_wide_row_is_the_same_from_its_logits_as_from_the_op_and_its_draw_wins_the_race(own, spread):
    ops, size = load_ops(1), 3000
    logits = np.random.default_rng(0).normal(0, spread, (4, size)).astype(np.float32)
    sampler = Sampler(ops, size, (), spell=lambda _: b"")

    def rows(**more):
        request = Request([1], 1, GenerationSettings(**BASE | own | more), seed=7)
        return sampler.rows(ops.tensor(logits), [(request, Draft([1, 2, 3]))], [2])[0]

    for row, biased in zip(rows(), rows(logit_bias={0: 0}), strict=True):  # only the op knows of a bias
        assert row.probabilities() == pytest.approx(biased.probabilities(), rel=1e-4, abs=1e-25)
        assert (row.drawn, row.top_tokens) == (biased.drawn, biased.top_tokens)
        assert row.raw_logprob(row.drawn) == pytest.approx(biased.raw_logprob(row.drawn), abs=1e-12)
        assert row.drawn == row.draw(np.arange(size), row.probabilities())
