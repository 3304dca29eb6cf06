"""Published heads as drafters. tests/published_heads holds their logits against outside code."""

from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.stats import chi2_contingency

from predictor import Verdict, Verifier
from predictor.drafters.head.guesses import Chooser
from predictor.evaluation.internals import engine_of
from tests.drafters.published import KINDS, few_tokens
from tests.heads import confidences_along, head_of, logits_along, steps_of
from tests.internals import is_idle, poison_cache, simulate_time
from tests.published_heads.folders import stored_files
from tests.scripted import POLICIES, PROMPTS, answers, total

BUSY = {"batch_size": 3, "prefill_chunk_size": 16, "cache_prompt": True}


@pytest.mark.no_cover
@pytest.mark.parametrize("method", ["draft_head", "auto"])
@pytest.mark.parametrize(("case", "policy"), [*zip(KINDS, POLICIES * 2, strict=True)])
def test_the_answers_are_plain_decodings_to_the_bit(heads, case, policy, method):
    predictor = heads.load(case, method, speculate_draft_policy=policy, **BUSY)
    plain, steps = heads.plain(case), steps_of(predictor)
    poison_cache(predictor)
    for settings in (few_tokens(predictor), {"temperature": 0, "repetition_penalty": 1.2}):
        assert answers(predictor.generate(PROMPTS, **settings)) == answers(
            plain.generate(PROMPTS, **settings)
        )
    assert "draft_head" in {step.draft.sources[node] for _, step in steps for node in step.path}
    assert is_idle(predictor)


@pytest.mark.parametrize("case", ["eagle3", "dspark", "mtp_qwen3_5"])
def test_draws_share_the_targets_noise_and_grow_trees(heads, case):
    predictor = heads.load(case, speculate_max_draft_token_num=12, batch_size=5)
    steps, settings = steps_of(predictor), few_tokens(predictor, 8) | {"temperature": 30.0}
    predictor.generate(PROMPTS, **settings)
    drafted = [step for _, step in steps if step.draft]
    # Without that noise a first choice would hit one time in eight.
    assert np.mean([step.draft.tokens[0] == step.tokens[0] for step in drafted]) > 0.6
    assert any(not step.draft.is_chain for step in drafted)
    for step in drafted:
        assert (chances := step.draft.chances(0)) == sorted(chances, reverse=True)


def test_auto_merges_a_head_with_its_copies_in_one_tree(heads):
    predictor = heads.load("dspark", "auto", speculate_max_draft_token_num=16)
    steps = steps_of(predictor)
    predictor.generate(PROMPTS, **few_tokens(predictor, 4))
    assert any({"draft_head", "output"} <= set(step.draft.sources or ()) for _, step in steps)


@pytest.mark.parametrize("case", ["eagle3", "dspark"])
def test_margins_and_confidences_are_the_heads_own(heads, case):
    predictor = heads.load(case, speculate_draft_policy="margin", speculate_margin=0, temperature=0)
    head, checked = head_of(predictor), []

    def propose(orders, propose=head.propose_batch):
        (draft,), request = propose(orders), orders[0].request
        logits = np.sort(logits_along(head, request, draft.tokens[:-1]))
        np.testing.assert_allclose(draft.margins, logits[:, -1] - logits[:, -2], atol=1e-4)
        if request.output_length == 1:  # before its record scales them
            chances = 1 / np.exp(logits - logits[:, -1:]).sum(1)
            own = confidences_along(head, request, draft.tokens[:-1]) if case == "dspark" else chances
            np.testing.assert_allclose(draft.confidences, np.minimum(own, 0.98), atol=1e-4)
        checked.append(len(draft))
        return [draft]

    head.propose_batch = propose
    predictor.predict(PROMPTS[0], max_length=8)
    assert max(checked) >= 4


@pytest.mark.parametrize("case", ["eagle3", "z_lab"])
def test_the_length_limit_is_exact(heads, case):
    predictor, plain = heads.load(case), heads.plain(case)
    settings = few_tokens(predictor)
    whole = plain.generate(["ab"], **settings)[0].token_ids
    for limit in range(1, 13):
        assert predictor.generate(["ab"], **settings, max_length=limit)[0].token_ids == whole[:limit]


@pytest.mark.parametrize("strategy", [None, "rejection"])
@pytest.mark.parametrize("case", ["eagle3", "z_lab_sliding"])
def test_an_answer_may_end_on_the_last_slot_of_a_cache_full_of_nan(heads, case, strategy):
    predictor = heads.load(case, strategy=strategy, total_max_length=32, batch_size=1)
    assert engine_of(predictor).runner.cache.total_blocks == 2
    poison_cache(predictor)
    settings, steps = few_tokens(predictor) | {"max_length": 21}, steps_of(predictor)
    results = predictor.generate(PROMPTS[:1], **settings)
    assert len(answers(results)[0][0]) == 21
    assert all(step.draft for _, step in steps[1:-1])
    assert strategy or answers(results) == answers(heads.plain(case).generate(PROMPTS[:1], **settings))


def test_a_head_drafts_beyond_the_context_that_it_was_made_for(heads, tmp_path):
    files = stored_files("eagle3")
    files.config["transformer_layer_config"]["max_position_embeddings"] = 16
    predictor = heads.load("eagle3", draft_model_name_or_path=str(files.write(tmp_path)))
    settings = few_tokens(predictor)
    results = predictor.generate(PROMPTS[2:3], **settings)
    assert answers(results) == answers(heads.plain("eagle3").generate(PROMPTS[2:3], **settings))
    assert total(results, "accepted")


@pytest.mark.parametrize("method", ["draft_head", "auto"])
def test_a_head_whose_logits_are_not_numbers_changes_nothing(heads, tmp_path, method):
    files = stored_files("eagle3")
    files.tensors["fc.weight"][0] = np.nan
    predictor = heads.load("eagle3", method, draft_model_name_or_path=str(files.write(tmp_path)), seed=0)
    for temperature in (0, 1):
        expected = heads.plain("eagle3", seed=0).generate(PROMPTS[:1], temperature=temperature)
        assert answers(predictor.generate(PROMPTS[:1], temperature=temperature)) == answers(expected)


@pytest.mark.parametrize("strategy", [None, "rejection"])
def test_a_grammar_holds_even_where_the_head_lacks_its_tokens(heads, strategy):
    predictor, settings = heads.load("dspark", strategy=strategy), {"temperature": 1, "seed": 0}
    lacked = [chr(token) for token in range(97, 123) if token not in head_of(predictor).network.tokens]
    for letters in ("a-z", "".join(lacked[:2])):
        results = predictor.generate(PROMPTS[:2], regex=f"[{letters}]{{30}}", **settings)
        plain = heads.plain("dspark").generate(PROMPTS[:2], regex=f"[{letters}]{{30}}", **settings)
        assert total(results, "drafted")
        assert all(result.text.isalpha() for result in results)
        assert strategy or answers(results) == answers(plain)


class Credulous(Verifier):
    takes_random_drafts = True

    def verify(self, draft, rows, request):
        return Verdict(range(len(draft)), rows[-1].drawn)


@pytest.mark.slow
@pytest.mark.slow
@pytest.mark.no_cover
@pytest.mark.parametrize(
    ("case", "strategy", "is_lossless"),
    [("eagle3", "rejection", True), ("dspark", "block", True), ("eagle3", Credulous(), False)],
)
def test_sampled_drafts_keep_the_targets_distribution(heads, case, strategy, is_lossless):
    """One of the three tokens is not in the head's vocabulary."""
    predictor = heads.load(case, strategy=strategy, batch_size=50)
    lacked = next(token for token in range(256) if token not in head_of(predictor).network.tokens)
    settings = few_tokens(predictor) | {"temperature": 2.0, "max_length": 4}
    settings["logit_bias"][lacked] = 100

    def counts(one, seed):
        results = one.generate(["ab"] * 600, [{"seed": seed + n} for n in range(600)], **settings)
        return Counter(tuple(result.token_ids[1:3]) for result in results), total(results, "accepted")

    (ours, accepted), (theirs, _) = counts(predictor, 0), counts(heads.plain(case, batch_size=50), 5000)
    assert accepted > 50
    assert len(theirs) > 4
    table = [(ours[pair], theirs[pair]) for pair in ours | theirs]
    assert (chi2_contingency(table).pvalue > 0.001) == is_lossless


@pytest.mark.parametrize("case", ["eagle3", "z_lab", "dspark"])
def test_a_sampled_draft_says_what_it_was_drawn_from(heads, case):
    predictor = heads.load(
        case, strategy="rejection", temperature=0.7, top_p=1, top_k=0, seed=0, ignore_eos=False
    )
    head, checked = head_of(predictor), []

    def propose(orders, propose=head.propose_batch):
        (draft,) = propose(orders)
        weights = np.exp(logits_along(head, orders[0].request, draft.tokens[:-1]) / 0.7)
        expected = np.zeros((len(draft), 260))
        expected[:, slice(None) if head.network.tokens is None else head.network.tokens] = weights
        found = [own.probabilities() for own in draft.distributions]
        np.testing.assert_allclose(found, expected / expected.sum(1, keepdims=True), atol=1e-4)
        checked.append(len(draft))
        return [draft]

    head.propose_batch = propose
    predictor.predict(PROMPTS[0], max_length=8)
    assert max(checked) >= 4


@pytest.mark.parametrize("method", ["draft_head", "auto"])
@pytest.mark.parametrize("case", ["eagle3", "z_lab", "dspark", "mtp_qwen3_5"])
def test_as_on_a_gpu_a_whole_draft_is_queued_before_one_wait(heads, case, method, monkeypatch):
    def chains(waits_once, nodes):
        predictor = heads.load(case, method, temperature=0, speculate_max_draft_token_num=nodes, batch_size=5)
        head_of(predictor).waits_once, steps = waits_once, steps_of(predictor)
        events.clear()
        return answers(predictor.generate(PROMPTS, max_length=6)), steps

    def noting(name, method):
        return lambda *arguments: events.append(name) or method(*arguments)

    events = []
    monkeypatch.setattr(Chooser, "top", noting("q", Chooser.top))
    monkeypatch.setattr(Chooser, "best", noting("w", Chooser.best))
    expected, _ = chains(False, 4)
    assert "qq" not in "".join(events)
    found, steps = chains(True, 4)
    assert found == expected
    assert "qqq" in "".join(events)
    assert "".join(events).count("qw") <= 4  # the steps that draft
    assert any("draft_head" in (step.draft.sources or ()) for _, step in steps)


@pytest.mark.parametrize("case", ["eagle3", "z_lab", "dspark", "mtp_qwen3_5"])
def test_as_on_a_gpu_every_node_is_a_guess_of_the_head_after_its_own_path(heads, case):
    predictor = heads.load(case, temperature=0, speculate_max_draft_token_num=60, batch_size=2)
    head, branches = head_of(predictor), set()
    head.waits_once = True

    def propose(orders, propose=head.propose_batch):
        drafts = propose(orders)
        for order, draft in zip(orders, drafts, strict=True):
            for parent in set(draft.parents):
                path = [draft.tokens[node] for node in draft.paths[parent]] if parent >= 0 else []
                best = np.argsort(-logits_along(head, order.request, path)[-1], kind="stable")
                best = best if head.network.tokens is None else head.network.tokens[best]
                assert [*draft.children(parent)] == best[: len(draft.children(parent))].tolist()
                branches.add((len(path), bool(path) and path[0] != draft.tokens[0]))
        return drafts

    head.propose_batch = propose
    answers(predictor.generate(PROMPTS[:2], max_length=28))
    assert {(1, False), (1, True), (2, False)} <= branches


def timed(predictor, monkeypatch):
    """A pass of the target takes a second, and a tenth of that for each further row. The head's weights take
    0.3 seconds to read, and it stores a row for a tenth of what the target takes.
    """
    clock, ops = (
        simulate_time(predictor, monkeypatch, lambda rows: 0.9 + rows / 10),
        engine_of(predictor).runner.ops,
    )
    programs, spent = [*head_of(predictor).network.head.programs.values()], SimpleNamespace(seconds=0.0)

    def run(program, call, run=ops.run):
        if call.plan and any(program is own for own in programs):
            seconds = 0.3 + call.plan.rows.shape[0] / 100
            clock.now, spent.seconds = clock.now + seconds, spent.seconds + seconds
        return run(program, call)

    monkeypatch.setattr(ops, "run", run)
    for module in ("cached", "drafting"):
        monkeypatch.setattr(f"predictor.drafters.head.{module}.time", clock)
    return clock, spent


@pytest.mark.parametrize("method", ["draft_head", "auto"])
@pytest.mark.parametrize("case", ["eagle3", "z_lab"])
def test_a_head_that_never_helps_rests_in_prefill_too(heads, case, method, monkeypatch):
    predictor = heads.load(case, method, speculate_draft_policy="cost", temperature=0, draft_memory="none")
    clock, spent = timed(predictor, monkeypatch)
    settings = {"repetition_penalty": 2.0, "max_length": 100}
    predictor.generate(PROMPTS[:1], **settings)
    assert spent.seconds < 0.03 * clock.now  # in its very first answer too
    predictor.generate(PROMPTS[2:3], **settings)
    before = spent.seconds
    predictor.generate([PROMPTS[3] * 10], max_length=1)
    assert spent.seconds == before
    predictor.generate(PROMPTS[3:4], **settings)
    assert 0 < spent.seconds < 0.03 * clock.now


@pytest.mark.parametrize("case", ["eagle3", "z_lab"])
def test_under_cost_a_new_head_earns_its_nodes(heads, case, monkeypatch):
    predictor = heads.load(case, speculate_draft_policy="cost")
    timed(predictor, monkeypatch)
    steps = steps_of(predictor)
    predictor.generate(PROMPTS[:1], **few_tokens(predictor, 1) | {"max_length": 20})
    first, *later = [len(step.draft) for _, step in steps if step.draft]
    assert first == 1 < max(later)


@pytest.mark.parametrize("case", ["eagle3", "z_lab"])
def test_a_resting_head_wakes_once_it_would_help(heads, case, monkeypatch):
    predictor = heads.load(case, speculate_draft_policy="cost", cache_prompt=True)
    timed(predictor, monkeypatch)
    poison_cache(predictor)
    monkeypatch.setattr("predictor.drafters._payoff.PROBE_SHARE", 0.05)
    steps = steps_of(predictor)
    predictor.generate(PROMPTS[2:3], temperature=0.01, repetition_penalty=2.0, max_length=40, seed=0)
    assert sum(bool(step.draft) for _, step in steps[-20:]) < 4
    settings = few_tokens(predictor, 1) | {"max_length": 250}
    results = predictor.generate(PROMPTS[2:3], **settings)
    assert answers(results) == answers(heads.plain(case).generate(PROMPTS[2:3], **settings))
    assert np.mean([len(step.tokens) for _, step in steps[-10:]]) > 2
