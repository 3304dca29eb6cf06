"""A tiny model generates with device gpu, through the emulated kernels."""

from functools import partial

import numpy as np
import pytest

from predictor.arguments import PredictorArgument
from predictor.drafters.base import Drafter
from predictor.engine.loop import Engine
from predictor.engine.pipeline import Pipeline
from predictor.errors import PredictorError
from predictor.evaluation.internals import engine_of
from predictor.ops.operands import MatrixShape
from predictor.predictor import predictor_on
from predictor.runtime.runner import ModelRunner
from predictor.state.draft import Draft
from tests.tiny_model import RECURRENT, write_recurrent_model, write_tiny_model

pytestmark = pytest.mark.cuda
PROMPTS = ["abab", "x"]
LENGTH = {"max_length": 7, "min_length": 7}
GREEDY = {"decode_strategy": "greedy_search", **LENGTH}
SAMPLED = {"decode_strategy": "sampling", "top_p": 0.9, "seed": 3, "repetition_penalty": 1.2, **LENGTH}


@pytest.fixture
def load(ops, tiny_model):
    def load(device="gpu", **options):
        defaults = {"model_name_or_path": str(tiny_model), "batch_size": 2, "speculate_method": "none"}
        arguments = PredictorArgument(**defaults | options, device=device)
        return predictor_on(Pipeline(arguments, ops=ops if device == "gpu" else None))

    return load


def tokens(predictor, settings):
    return [result.token_ids for result in predictor.generate(PROMPTS, **settings)]


def knowing(results):
    """A drafter whose second branch is the right one, so that an accepted path has to be moved."""
    answers = {result.stats.prompt_tokens: result.token_ids for result in results}

    class Knowing(Drafter):
        def propose(self, request, limit):
            first, second, *_ = [*answers[request.prompt_length][request.output_length :], 0]
            return Draft([first ^ 1, first, second], [-1, -1, 1])

    return Knowing()


def test_float32_gives_the_tokens_of_the_cpu(load):
    on_gpu, on_cpu = load(), load(device="cpu")
    assert "gpu (emulated)" in on_gpu.describe()
    assert "cpu (" in on_cpu.describe()
    for settings in (GREEDY, SAMPLED):
        assert tokens(on_gpu, settings) == tokens(on_cpu, settings)


def test_blocks_give_the_tokens_of_the_cpu(load):
    blocks = SAMPLED | {"decode_strategy": "block_confidence", "confidence_threshold": 0.1}
    on_gpu, on_cpu = (load(device=device, mask_token_id=259) for device in ("gpu", "cpu"))
    assert tokens(on_gpu, blocks) == tokens(on_cpu, blocks) != tokens(on_cpu, SAMPLED)


@pytest.mark.parametrize(
    ("storage", "verifier", "settings"),
    [
        ({"dtype": "bfloat16"}, "exact", SAMPLED),
        ({"dtype": "float32"}, "exact", GREEDY),
        ({"dtype": "float16"}, "top1", GREEDY),
        ({"quant_type": "weight_only_int8"}, "top1", GREEDY),
        ({"quant_type": "weight_only_int4"}, "exact", SAMPLED),
    ],
)
def test_speculation_gives_the_plain_tokens(load, storage, verifier, settings):
    plain = load(**storage).generate(PROMPTS, **settings)
    predictor = load(**storage, speculate_method=knowing(plain), speculate_verify_strategy=verifier)
    results = predictor.generate(PROMPTS, **settings)
    assert [result.token_ids for result in results] == [result.token_ids for result in plain]
    assert all(result.stats.accepted >= 2 for result in results)


@pytest.mark.parametrize("family", RECURRENT)
def test_recurrent_layers_keep_every_bit_through_trees_and_chunks(load, controls, tmp_path, family):
    model = {"model_name_or_path": str(write_recurrent_model(tmp_path, family))}
    plain = load(**model).generate(PROMPTS, **SAMPLED)
    assert [result.token_ids for result in plain] == tokens(load(**model, device="cpu"), SAMPLED)
    controls.is_reversed = True
    drafting = {"speculate_method": knowing(plain), "speculate_verify_strategy": "exact"}
    results = load(**model, **drafting, prefill_chunk_size=7).generate(PROMPTS, **SAMPLED)
    assert [(own.token_ids, own.logprobs) for own in results] == [
        (own.token_ids, own.logprobs) for own in plain
    ]
    assert all(result.stats.accepted >= 2 for result in results)


def test_the_default_drafter_verifies_trees_and_gives_the_plain_tokens(load, monkeypatch):
    plain = tokens(load(), SAMPLED)
    has_branched, logits = [], ModelRunner.logits

    def watched(runner, feeds):
        has_branched.extend(len(set(feed.draft.parents)) < len(feed.draft) for feed in feeds)
        return logits(runner, feeds)

    monkeypatch.setattr(ModelRunner, "logits", watched)
    # The default policy sizes drafts by the clock, and so might verify none.
    predictor = load(speculate_method=None, speculate_draft_policy="fixed", speculate_max_draft_token_num=4)
    assert tokens(predictor, SAMPLED) == plain
    again = predictor.generate(PROMPTS, **SAMPLED)
    assert [result.token_ids for result in again] == plain
    assert any(has_branched)
    assert all(result.stats.accepted for result in again)


@pytest.mark.parametrize(
    ("method", "verifier"),
    [
        ("auto", "exact"),
        ("draft_model", "exact"),
        ("draft_model", "rejection"),
        ("draft_model", "topp_window"),
    ],
)
def test_a_draft_model_gives_the_tokens_of_the_cpu(load, tiny_model, method, verifier):
    options = {
        "speculate_method": method,
        "draft_model_name_or_path": str(tiny_model),
        "speculate_verify_strategy": verifier,
        "speculate_draft_policy": "fixed",
        "speculate_max_draft_token_num": 3,
    }
    results = load(**options).generate(PROMPTS, **SAMPLED)
    expected = load(device="cpu") if verifier == "exact" else load(device="cpu", **options)
    assert [result.token_ids for result in results] == tokens(expected, SAMPLED)
    assert any(result.stats.accepted for result in results)


def test_a_gpu_takes_longer_chunks_unless_told(load, monkeypatch):
    sizes, logits = [], ModelRunner.logits
    monkeypatch.setattr(
        ModelRunner,
        "logits",
        lambda runner, feeds: sizes.append(len(feeds[0].tokens)) or logits(runner, feeds),
    )
    for options in ({}, {"device": "cpu"}, {"prefill_chunk_size": 200}):
        load(chat_template="none", **options).generate(["a" * 300], max_length=1)
    assert sizes == [300, 256, 44, 200, 100]


@pytest.mark.parametrize(
    ("device", "settings", "longest"),
    [
        ("gpu", GREEDY, 15),
        ("cpu", GREEDY, 1),
        ("gpu", SAMPLED, 15),
        ("gpu", SAMPLED | {"speculate_verify_strategy": "top1"}, 1),
        ("gpu", GREEDY | {"speculate_max_draft_token_num": 2}, 2),
    ],
)
def test_n_gram_drafts_fill_the_free_rows_where_that_keeps_the_text(load, device, settings, longest):
    predictor, lengths = load(device, speculate_method="inference_with_reference", ignore_eos=True), []
    engine_of(predictor).listeners.append(lambda job, step, timing: lengths.append(len(step.draft)))
    letters = {"logit_bias": dict.fromkeys(b"ab", 100), "max_length": 18}
    predictor.generate(["x"], **settings | letters, reference="aaababbb" * 4)
    assert max(lengths) == longest


class Repeating(Drafter):
    def propose(self, request, limit):
        return request.tokens[-3:]


@pytest.mark.parametrize(
    ("verifier", "top_count", "family"),
    [("exact", 1, None), ("top1", 1, None), ("topp_window", 5, None), ("exact", 1, "qwen3_5")],
)
def test_a_step_waits_once_allocates_nothing_and_fetches_little(
    load, controls, monkeypatch, tmp_path, verifier, top_count, family
):
    if family:
        load = partial(load, model_name_or_path=str(write_recurrent_model(tmp_path, family)))
    plain = tokens(load(), GREEDY)
    predictor = load(
        speculate_method=Repeating(), speculate_verify_strategy=verifier, speculate_verify_window=9
    )
    costs, step = [], Engine.step

    def counted(engine):
        controls.allocations = controls.synchronisations = controls.fetched_bytes = 0
        step(engine)
        costs.append((controls.allocations, controls.synchronisations, controls.fetched_bytes))

    monkeypatch.setattr(Engine, "step", counted)
    assert tokens(predictor, GREEDY) == plain
    assert {cost[:2] for cost in costs} == {(0, 1)}
    rows, entries = 2 * 4, 2 + 2 * top_count
    assert 0 < max(cost[2] for cost in costs) <= rows * entries * 24


def test_the_cache_and_the_weights_are_held_to_free_gpu_memory(load, controls, tmp_path):
    load()  # scratch memory is allocated once
    controls.free_bytes = 2_000_000
    longer = write_tiny_model(tmp_path, max_position_embeddings=4096)
    assert "context 1920 (limited" in load(model_name_or_path=str(longer), block_size=64).describe()
    controls.free_bytes = 1000
    with pytest.raises(PredictorError, match="for its weights"):
        load()


def test_running_out_of_memory_is_one_line_and_loses_nothing(ops, controls):
    (matrix,) = ops.new_matrices([MatrixShape("float32", 32, 32)])
    ops.pack(matrix, np.eye(32, dtype=np.float32))
    controls.free_bytes, free_bytes = 1000, controls.free_bytes
    with pytest.raises(PredictorError, match=r"^the GPU is out of memory; lower [^\n]*$"):
        ops.linear(ops.tensor(np.ones((200_000, 32), np.float32)), matrix)
    controls.free_bytes = free_bytes
    assert ops.linear(ops.tensor(np.ones((1, 32), np.float32)), matrix).numpy().tolist() == [[1] * 32]


def test_a_failed_launch_is_one_line(ops):
    (matrix,) = ops.new_matrices([MatrixShape("int1", 32 * 65536, 128)])  # more panels than a grid can have
    with pytest.raises(PredictorError, match=r"^CUDA failed in pack: invalid configuration[^\n]*$"):
        ops.pack_blocks(matrix, np.zeros((matrix.outputs, 18), np.uint8))
