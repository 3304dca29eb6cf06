"""Recurrent layers keep every bit through drafts, batches, chunks, preemption and prefix hits."""

import random

import pytest

from predictor import Draft, PredictorError
from predictor.evaluation.internals import engine_of
from predictor.evaluation.passes import measure_passes
from predictor.evaluation.row_check import TREE, check_rows
from predictor.ops.operands import NOWHERE, level
from predictor.state.state_group import _walk
from tests.engine.test_interruptions import interrupted_at
from tests.engine.test_windows import (
    LETTERS,
    add,
    assert_plain_under_a_random_schedule,
    cache_of,
    finish,
    reused,
    text_of,
)
from tests.internals import (
    block_bytes,
    loses_no_state,
    poison_states,
    record_passes,
    reserved_bytes,
    state_bytes,
)
from tests.scripted import PROMPTS, VOCABULARY, Oracle, TreeOracle, answers, load, load_drafting, total
from tests.tiny_model import RECURRENT, write_recurrent_model


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {name: write_recurrent_model(tmp_path_factory.mktemp(name), name) for name in RECURRENT}


@pytest.fixture(params=RECURRENT)
def model(models, request):
    return models[request.param]


def poisoned(predictor):
    poison_states(predictor)
    return predictor


def memory_for(model, frames, blocks, block_size=16):
    probe = load(model, block_size=block_size)
    return frames * state_bytes(probe)[0] + state_bytes(probe)[1] + blocks * block_bytes(probe)


class RandomTrees(Oracle):
    """Hides a right path of random length in a tree of random shape."""

    def propose(self, request, limit):
        rng, answer = random.Random(len(request.tokens)), super().propose(request, limit)
        tokens, parents, path = [], [], [-1]
        for node in range(rng.randint(0, 30)):
            if len(path) <= len(answer) and rng.random() < 0.3:
                tokens.append(answer[len(path) - 1])
                parents.append(path[-1])
                path.append(node)
            else:
                tokens.append(rng.randrange(200, VOCABULARY))
                parents.append(rng.randint(-1, node - 1))
        return Draft(tokens, parents)


@pytest.mark.parametrize("kind", [Oracle, TreeOracle])
def test_a_drafter_that_is_right_for_j_tokens_gives_the_plain_answer(model, kind):
    options = {"batch_size": 3, "ignore_eos": True, "max_length": 19, "seed": 0}
    plain = load(model, **options).generate(PROMPTS)
    predictor = poisoned(load(model, drafter := kind(PROMPTS, plain), "exact", **options))
    for drafter.right in range(6):
        results = predictor.generate(PROMPTS)
        assert answers(results) == answers(plain)
        left, steps = 18, 1
        while left:  # a draft has fewer nodes than the answer has room for, and the tree has three a token
            left, steps = left - 1 - min(drafter.right, (left - 1) // (1 if kind is Oracle else 3)), steps + 1
        assert total(results, "steps") == len(PROMPTS) * steps
    assert loses_no_state(predictor)


@pytest.mark.parametrize("seed", range(16))
def test_any_schedule_of_any_trees_equals_plain_decoding(models, seed):
    rng, model = random.Random(seed), list(models.values())[seed % 2]
    shared = LETTERS | {"block_size": rng.choice([16, 64]), "max_length": rng.choice([2, 20, 40])}
    stems = [text_of(stem, rng.choice([20, 70])) for stem in range(2)]
    talks = [(rng.choice(stems), text_of(rng.randrange(2), rng.randint(1, 60)), ">") for _ in range(5)]
    prompts, baseline = ["".join(talk) for talk in talks], load(model, **shared)
    plain = [finish(baseline, add(baseline, prompt, seed=0))[0].result for prompt in prompts]
    blocks = rng.choice([320, 600, 3000]) // shared["block_size"]
    memory = memory_for(model, rng.choice([1, 3, 12]), blocks, shared["block_size"])
    own = {"batch_size": rng.randint(1, 6), "prefill_chunk_size": rng.choice([7, 37, 300])}
    if seed % 4 < 3:
        drafter = RandomTrees(prompts, plain, 12)
        predictor = load(model, drafter, "exact", kv_cache_memory=memory, **own, **shared)
    else:
        drafter, own["kv_cache_memory"] = rng.choice(["draft_model", "auto+model"]), 2 * memory
        predictor = load_drafting(model, drafter, model, speculate_draft_policy="fixed", **own, **shared)
    assert_plain_under_a_random_schedule(poisoned(predictor), rng, talks, plain)
    assert loses_no_state(predictor)


@pytest.mark.parametrize("cache_prompt", [False, True])
def test_preempted_requests_go_on_with_the_same_bits(models, cache_prompt):
    model, prompts = models["lfm2"], [text_of(seed, 20 + seed) for seed in range(4)]
    shared = LETTERS | {"max_length": 70}
    plain = load(model, **shared).generate(prompts)
    options = {"batch_size": 4, "kv_cache_memory": memory_for(model, 8, 18), "cache_prompt": cache_prompt}
    predictor = poisoned(load(model, TreeOracle(prompts, plain, 6, 3), "exact", **options, **shared))
    passes = record_passes(predictor)
    assert answers(predictor.generate(prompts)) == answers(plain)
    assert (
        max(feed.start + len(feed.tokens) for feeds in passes for feed in feeds if len(feed.tokens) > 8) > 30
    )


def test_accepted_tokens_that_the_log_has_no_room_for_are_fed_again(model):
    options = LETTERS | {"total_max_length": 64}
    plain = load(model, **options).generate(PROMPTS[:1])
    memory = memory_for(model, 1, 6)
    predictor = load(model, Oracle(PROMPTS[:1], plain, 9), "exact", kv_cache_memory=memory, **options)
    passes = record_passes(poisoned(predictor))
    assert answers(predictor.generate(PROMPTS[:1])) == answers(plain)
    assert len(passes) == 4
    assert len(passes[2][0].tokens) > 1


@pytest.mark.no_cover
@pytest.mark.parametrize("drafter", ["draft_model", "auto+model"])
@pytest.mark.parametrize("is_target_recurrent", [False, True])
def test_it_drafts_for_any_target(model, tiny_model, drafter, is_target_recurrent):
    target, options = model if is_target_recurrent else tiny_model, LETTERS | {"batch_size": 2}
    plain = load(target, **options).generate(PROMPTS)
    options |= {"speculate_draft_policy": "fixed", "prefill_chunk_size": 16, "cache_prompt": True}
    predictor = poisoned(load_drafting(target, drafter, model, **options))
    passes = record_passes(predictor, of_draft_model=True)
    for _ in range(2):
        passes.clear()
        assert answers(results := predictor.generate(PROMPTS)) == answers(plain)
        if is_target_recurrent and drafter == "draft_model":  # its own draft is never wrong
            assert total(results, "accepted") == total(results, "drafted") > 0
    assert sum(len(feed.tokens) for feeds in passes for feed in feeds) < 5 * 24 + 80  # the prompts have 175
    assert loses_no_state(predictor)


@pytest.mark.parametrize("scope", ["", None])
def test_a_next_turn_reads_only_what_is_new(model, scope):
    predictor, own = poisoned(load(model, cache_prompt=True, **LETTERS)), {"scope": scope}
    system, question, opening = text_of(0, 100), text_of(1, 90), "<bot><think>"
    (first,) = finish(predictor, add(predictor, system, question, opening, **own))
    turns = {
        "as it was": ((system, question, opening + first.result.text, "more", opening), 190 + 12 + 23),
        "without its thoughts": ((system, question, "<bot>fine", "more", opening), 190),
        "another conversation": ((system, "hello there", opening), 100),
    }
    for name, (messages, least) in turns.items():
        (job,) = finish(predictor, add(predictor, *messages, **own))
        assert job.reused >= least, name
        assert answers([job.result]) == answers(load(model, **LETTERS).generate(["".join(messages)])), name


def test_a_plain_text_whose_end_is_rewritten_is_reused_and_so_is_a_start_that_was_shared_before(model):
    predictor, text = load(model, cache_prompt=True, **LETTERS), text_of(0, 200)
    assert reused(predictor, text + "<think>") == 0
    assert reused(predictor, text + "fine. And then?") == 199
    assert reused(predictor, text[:120] + "X" * 30) == 0
    assert reused(predictor, text[:120] + "Y" * 30) == 120
    assert reused(predictor, text[:120] + "Y" * 30, scope="another") == 0


def test_without_a_scope_a_nearly_right_guess_looks_like_a_wrong_one(model):
    secret = text_of(0, 60)

    def seen(guess):
        predictor = load(model, cache_prompt=True, **LETTERS)
        reused(predictor, secret, scope=None)
        return [reused(predictor, guess, scope=None) for _ in range(2)]

    assert seen(secret[:56]) == seen(text_of(1, 56)) == [0, 48]


@pytest.mark.parametrize("batch_size", [1, 3])
def test_answers_to_one_prompt_read_it_once(model, batch_size):
    predictor = load(model, batch_size=batch_size, **LETTERS)
    jobs = finish(predictor, add(predictor, text_of(0, 100), count=3))
    assert [job.reused for job in jobs] == [0, 99, 99]
    assert answers([job.result for job in jobs]) == answers([jobs[0].result] * 3)
    assert not cache_of(predictor).states[0].frames._snapshots


@pytest.mark.no_cover
@pytest.mark.parametrize("frames", [1, 2, 9, 400])
def test_states_and_snapshots_count_against_the_memory(model, frames):
    memory = memory_for(model, frames, 8)
    predictor = load(model, "auto", kv_cache_memory=memory, batch_size=8, cache_prompt=True, **LETTERS)
    prompts = [text_of(seed, 30) for seed in range(12)]
    assert answers(predictor.generate(prompts)) == answers(load(model, **LETTERS).generate(prompts))
    assert cache_of(predictor).touched_bytes <= reserved_bytes(predictor) <= memory


def test_too_little_memory_for_one_state_is_refused(model):
    with pytest.raises(PredictorError, match=r"recurrent state .* raise kv_cache_memory"):
        load(model, kv_cache_memory=memory_for(model, 1, 1) - 1)


def test_a_tree_takes_few_levels_of_scratch_memory_and_no_frame():
    rng = random.Random(0)
    trees = [
        [rng.randint(max(-1, node - reach), node - 1) for node in range(255)] for reach in (1, 2, 9, 255)
    ]
    for parents in [*trees, [(node - 1) // 2 for node in range(255)]]:
        held, steps = {0: -1}, list(_walk(parents, 0, committed=0))
        for node, before, after in steps:
            assert held[before] == parents[node]
            assert level(7) <= after <= NOWHERE
            held[after] = node
        assert sorted(node for node, _, _ in steps) == list(range(255))


def test_a_pass_that_fails_leaves_no_snapshot(model, monkeypatch):
    predictor, prompts = load(model, cache_prompt=True, prefill_chunk_size=40, **LETTERS), [text_of(0, 70)]
    inner = engine_of(predictor).runner.model
    forward = inner.forward
    with monkeypatch.context() as patch:
        patch.setattr(
            inner, "forward", lambda batch, *rest: 1 / 0 if batch.scored_rows else forward(batch, *rest)
        )
        assert predictor.generate(prompts)[0].error
    assert loses_no_state(predictor)
    assert answers(predictor.generate(prompts)) == answers(load(model, **LETTERS).generate(prompts))


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_leaves_no_wrong_state(models):
    options = {"cache_prompt": True, "batch_size": 2, "max_length": 3, "speculate_draft_policy": "fixed"}
    predictor = load(models["qwen3_5"], "auto", **options, **LETTERS)
    prompts = [text_of(0, 30) + ending for ending in "xy"]
    expected = answers(predictor.generate(prompts))

    def work():
        predictor.predict(prompts, cache_prompt=False)
        predictor.predict(prompts)

    for line in random.Random(0).sample(range(1, interrupted_at(0, work)), 40):
        interrupted_at(line, work)
        assert answers(predictor.generate(prompts)) == expected, line
        assert loses_no_state(predictor), line


def test_passes_outside_the_loop_go_back_to_their_snapshot(models, monkeypatch):
    model = models["qwen3_5"]
    monkeypatch.setattr("predictor.evaluation.passes.BANDWIDTH_BYTES", 4096)
    predictor = load(model)
    assert check_rows(engine_of(predictor).runner, list(b"some text"), TREE).detail.endswith("to the bit")
    assert len(measure_passes(engine_of(predictor).runner, repeats=1).seconds) == 5
    assert loses_no_state(predictor)
    small = engine_of(load(model, kv_cache_memory=memory_for(model, 1, 4))).runner
    with pytest.raises(PredictorError, match="second recurrent state; raise kv_cache_memory"):
        check_rows(small, list(b"some text"), TREE)


def test_blocks_of_masks_are_refused(model):
    with pytest.raises(PredictorError, match="recurrent layers see only the past"):
        load(model, decode_strategy="block_confidence", mask_token_id=259)
