import os

import numpy as np
import pytest
from scipy.stats import binom

from predictor import Verdict, Verifier
from predictor.cli.main import main
from predictor.evaluation import sequence_check, verifier_check
from predictor.evaluation.verifier_check import chance_of_straying
from predictor.ops.native import NativeOps
from predictor.runtime.runner import ModelRunner
from predictor.state.kv_cache import KVCache
from predictor.verifiers.exact import Exact
from predictor.verifiers.rejection import Rejection
from predictor.verifiers.top1 import Top1
from tests.cli.conftest import Outcome
from tests.scripted import Once, write_markov_model
from tests.verifiers.block_verification import BlockVerification, MeetsItsNoiseAgain


class LeansToTheTop(Top1):
    lossy = False


class ForgetsTheRemainder(Rejection):
    def verify(self, draft, rows, request):
        path, _ = super().verify(draft, rows, request)
        return Verdict(path, rows[len(path)].drawn)


class TrustsAfterOneHit(Verifier):
    """Right on its first token, so only a partly right draft shows the fault."""

    def verify(self, draft, rows, request):
        count = min(2, len(draft)) * (draft.tokens[0] == rows[0].drawn)
        return Verdict(range(count), rows[count].drawn)

    def matches_plain(self, settings):
        return True


class AcceptsAll(Verifier):
    lossy = False

    def verify(self, draft, rows, request):
        return Verdict(range(len(draft)), rows[len(draft)].drawn)


class OtherNoise(Exact):
    """Has the right distribution, but not the text that it claims."""

    def verify(self, draft, rows, request):
        weights = rows[0].probabilities()
        return Verdict([], rows[0].draw(np.arange(len(weights)), weights, stream=7))


class Meddler(Once):
    def propose(self, request, limit):
        request.tokens[-1] ^= 1
        return []


class Broken(Exact):
    def verify(self, draft, rows, request):
        return None


class LossyAndRaises(Verifier):
    def verify(self, draft, rows, request):
        raise KeyError("oops")


class LossyAndLeavesATree(Verifier):
    takes_trees = True

    def verify(self, draft, rows, request):
        return Verdict(range(len(draft)), rows[-1].drawn)


class FailsWhenIsolated(Once):
    def start(self, request, is_isolated):
        assert not is_isolated


@pytest.fixture(scope="module")
def dice(tmp_path_factory):
    row = {"a": 0.5, "b": 0.3, "c": 0.2}
    return write_markov_model(tmp_path_factory.mktemp("dice"), dict.fromkeys("abc", row))


@pytest.fixture
def check(tiny_model, folder, capfd, monkeypatch):
    monkeypatch.setattr(verifier_check, "SEEDS_FOR_EQUALITY", 12)
    monkeypatch.setattr(verifier_check, "SEEDS_FOR_COUNTS", 300)
    monkeypatch.setattr(sequence_check, "SEQUENCES", 100)

    def run(*flags, model=tiny_model, verifier=None):
        shared = ["--model_name_or_path", model, "--chat_template", "none", "--prompt", "abcabca"]
        shared += ["--speculate_verify_strategy", f"{__name__}:{verifier.__name__}"] if verifier else []
        words = map(str, [*shared, "--num_threads", 1, "--speculate_draft_policy", "fixed", *flags])
        return Outcome(main(["check", *words]), *capfd.readouterr())

    return run


def marked(outcome, status):
    return [line[6:].partition(":")[0] for line in outcome.out.splitlines() if line.startswith(status)]


def test_a_sound_installation_passes_and_no_file_is_touched(check, tiny_model):
    outcome = check("--draft_model_name_or_path", tiny_model, "--trace", "t", "--draft_memory", "m")
    assert (outcome.code, len(marked(outcome, "ok"))) == (0, 10)
    assert "custom ops, instruction set" in outcome.out
    assert "leaves out trace, draft_memory" in outcome.err
    assert os.listdir() == ["in.jsonl"]


@pytest.mark.parametrize("method", ["none", f"{Once.__module__}:Once"])
def test_a_check_that_had_nothing_to_test_says_so(check, method):
    outcome = check("--speculate_method", method, verifier=Top1)
    assert outcome.code == 0
    assert marked(outcome, "skip") == [
        *(f"{mode} text, the drafter's drafts" for mode in ("greedy", "seeded")),
        *(f"verifier Top1, {mode}" for mode in ("sampling", "unfiltered")),
    ]


def test_ops_that_are_not_exact_fail(check, monkeypatch):
    monkeypatch.setattr(NativeOps, "is_batch_invariant", False)
    outcome = check()
    assert (outcome.code, marked(outcome, "FAIL")) == (1, ["ops"])


@pytest.mark.parametrize("shapes", [["chain", "tree"], ["tree"]])
def test_logits_that_are_one_bit_off_fail(check, monkeypatch, shapes):
    logits = ModelRunner.logits

    def nudged(self, feeds):
        result, draft = logits(self, feeds), feeds[0].draft
        if len(draft) == 17 and ("chain" in shapes or not draft.is_chain):
            return self.ops.tensor(np.nextafter(result.numpy(), np.float32(np.inf)))
        return result

    monkeypatch.setattr(ModelRunner, "logits", nudged)
    outcome = check()
    assert (outcome.code, marked(outcome, "FAIL")) == (1, [f"rows of a {shape}" for shape in shapes])


def test_a_cache_that_keeps_rejected_tokens_fails(check, monkeypatch):
    monkeypatch.setattr(KVCache, "keep_path", lambda _, blocks, start, path: len(path))
    outcome = check()
    assert outcome.code == 1
    assert {"greedy text, scripted drafts", "seeded text, scripted drafts"} <= set(marked(outcome, "FAIL"))


def test_a_drafter_that_disturbs_the_target_fails(check):
    outcome = check("--speculate_method", f"{__name__}:Meddler")
    failed = [f"{mode} text, the drafter's drafts" for mode in ("greedy", "seeded")]
    assert (outcome.code, marked(outcome, "FAIL")) == (1, failed)


def test_rejection_keeps_its_claim(check, dice):
    outcome = check(model=dice, verifier=Rejection)
    assert (outcome.code, outcome.out.count("lossy = False holds")) == (0, 2)
    assert "verifier Rejection, whole sequences" in marked(outcome, "ok")


@pytest.mark.parametrize(
    ("verifier", "complaint"),
    [
        (LeansToTheTop, "of the time"),
        (ForgetsTheRemainder, "of the time"),
        (AcceptsAll, "on a wrong draft it emits token"),
        (TrustsAfterOneHit, "greedy: it claims matches_plain, but on a partly right draft"),
        (OtherNoise, "sampling: it claims matches_plain"),
    ],
)
def test_a_false_claim_fails(check, dice, verifier, complaint):
    outcome = check(model=dice, verifier=verifier)
    assert outcome.code == 1
    assert complaint in outcome.out
    assert f"verifier {verifier.__name__}, unfiltered" in marked(outcome, "FAIL")


@pytest.mark.parametrize(("verifier", "status"), [(BlockVerification, "ok"), (MeetsItsNoiseAgain, "FAIL")])
def test_a_bias_that_no_single_step_shows_fails(check, dice, monkeypatch, verifier, status):
    monkeypatch.setattr(sequence_check, "SEQUENCES", 1200)
    monkeypatch.setattr(verifier_check, "SEEDS_FOR_COUNTS", 30)
    outcome = check("--repetition_penalty", 1.5, model=dice, verifier=verifier)
    assert marked(outcome, status)[-1] == f"verifier {verifier.__name__}, whole sequences"
    assert outcome.code == len(marked(outcome, "FAIL")) == (status == "FAIL")


@pytest.mark.parametrize(
    ("method", "verifier", "culprit"),
    [
        ("auto", LossyAndRaises, "verifier LossyAndRaises failed: KeyError"),
        ("none", LossyAndRaises, "verifier LossyAndRaises failed: KeyError"),
        ("none", LossyAndLeavesATree, "not a path of the draft"),
        (f"{__name__}:FailsWhenIsolated", Top1, "drafter FailsWhenIsolated failed"),
    ],
)
def test_a_lossy_strategy_must_at_least_run(check, method, verifier, culprit):
    outcome = check("--speculate_method", method, verifier=verifier)
    assert outcome.code == 1
    assert culprit in outcome.err


def test_what_stops_a_check_is_named(check):
    assert "raise total_max_length" in check("--total_max_length", 16).err
    outcome = check(verifier=Broken)
    assert outcome.code == 1
    assert "verifier Broken failed" in outcome.err


@pytest.mark.parametrize("probability", [0, 1e-4, 0.03, 0.5, 0.999, 1])
@pytest.mark.parametrize("trials", [1, 30, 1000])
def test_false_alarms_are_as_rare_as_stated(probability, trials):
    limit = verifier_check.FALSE_ALARM
    alarms = [k for k in range(trials + 1) if chance_of_straying(k / trials, probability, trials) < limit]
    assert binom.pmf(alarms, trials, probability).sum() <= limit
    assert alarms or trials < 1000
