"""A whole model on each instruction set that this CPU has."""

import pytest

from predictor import PredictorArgument, PredictorError, create_predictor
from predictor.ops.plain import PlainOps
from tests.internals import block_bytes
from tests.scripted import PROMPTS, load


@pytest.mark.parametrize(
    "storage",
    [{"dtype": "bfloat16"}, {"quant_type": "weight_only_int8", "cachekv_int8_type": "dynamic"}],
    ids=["bfloat16", "int8"],
)
def test_a_model_agrees_with_the_twin_and_speculation_changes_no_bit(
    tiny_model, kernels, twin, storage, monkeypatch
):
    monkeypatch.setattr(PlainOps, "interpreter", twin.interpreter)  # which rounds as these kernels do

    def answers(kernels, **options):
        monkeypatch.setenv("PREDICTOR_KERNELS", kernels)
        arguments = PredictorArgument(
            model_name_or_path=tiny_model, temperature=0, ignore_eos=True, **storage | options
        )
        predictor = create_predictor(arguments)
        assert kernels in predictor.describe()
        return predictor.generate(PROMPTS[:2])

    plain = answers(kernels, speculate_method="none", max_length=24)
    drafted = answers(
        kernels, speculate_draft_policy="fixed", batch_size=2, prefill_chunk_size=7, max_length=24
    )
    assert [(own.token_ids, own.logprobs) for own in drafted] == [
        (own.token_ids, own.logprobs) for own in plain
    ]
    assert sum(own.stats.drafted for own in drafted) > 0
    for ours, theirs in zip(plain, answers("plain", speculate_method="none", max_length=1), strict=True):
        assert ours.logprobs[0] == pytest.approx(theirs.logprobs[0], abs=0.1)


def test_the_8_bit_cache_holds_more_tokens_and_changes_the_logits_a_little(tiny_model):
    wide, narrow = (
        load(tiny_model, temperature=0, max_length=1, dtype="float16", cachekv_int8_type=kind)
        for kind in ("None", "dynamic")
    )
    assert "8-bit KV cache" in narrow.describe()
    assert block_bytes(narrow) < 0.65 * block_bytes(wide)
    changes = [
        abs(a.logprobs[0] - b.logprobs[0])
        for a, b in zip(wide.generate(PROMPTS), narrow.generate(PROMPTS), strict=True)
    ]
    assert 0 < max(changes) < 0.1
    with pytest.raises(PredictorError, match="static is not supported; use dynamic"):
        load(tiny_model, cachekv_int8_type="static")
