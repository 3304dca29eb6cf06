"""Random heads of the published shapes, in int4 like their targets: what drafting costs, and the speed-ups
that this projects to. `benchmarks/published_head/costs.py` has the method.
"""

from functools import cache, partial
from itertools import groupby
from unittest import mock

from benchmarks.cuda.models import DELTA_NET, QWEN3_5_9B, TINY, random_model, random_tokens, text_of
from benchmarks.cuda.stand_in import StandIn
from benchmarks.published_head.costs import Side, Sizes, measure_head, measure_useless
from benchmarks.published_head.random_heads import HEADS, random_head, write_mtp_layer
from predictor.evaluation import passes
from predictor.evaluation.internals import engine_of

_SIZES = {"hidden_size": 2048, "intermediate_size": 6144, "tie_word_embeddings": True}
QWEN3_1_7B = _SIZES | {"model_type": "qwen3", "vocab_size": 151936, "num_hidden_layers": 28, "head_dim": 128}
QWEN3_1_7B |= {"num_attention_heads": 16, "num_key_value_heads": 8}
QWEN3_5_2B = QWEN3_5_9B | _SIZES | {"num_hidden_layers": 24, "linear_num_value_heads": 16}
QWEN3_5_2B |= {"num_attention_heads": 8, "num_key_value_heads": 2}
TINY_QWEN3 = TINY | {"model_type": "qwen3", "num_hidden_layers": 8, "head_dim": 16}
TINY_QWEN3_5 = TINY | DELTA_NET | {"model_type": QWEN3_5_2B["model_type"]}
BRIEF = Sizes(rounds=1, chains=(1, 2), plain_steps=1, answer_tokens=3)
INT4 = "weight_only_int4"


def waits_in_a_draft(load, head, prompt):
    """How often the host waits for the device while it drafts a tree. Fetches in a row wait only once."""
    side = Side(load(**head, speculate_draft_policy="fixed", speculate_max_draft_token_num=7), prompt)
    drafter, is_waiting = side.engine.speculation.drafter, []

    def note(stand_in, name, *arguments, call=StandIn._call, **keywords):
        is_waiting.append(name == "wait" or (name == "copy" and not arguments[-1]))
        return call(stand_in, name, *arguments, **keywords)

    def watched(orders, propose=drafter.propose_batch):
        with mock.patch.object(StandIn, "_call", note):
            return propose(orders)

    drafter.propose_batch = watched
    side.step()
    waits = sum(waited for waited, _ in groupby(is_waiting))
    assert (side.drafted, waits) == (7, 1), f"{waits} waits for {side.drafted} tokens"
    return waits


def checks(rig):
    if rig.is_emulated:
        passes.BANDWIDTH_BYTES = 1 << 20
    sizes, length = (BRIEF, 4) if rig.is_emulated else (Sizes(), 128)
    qwen3, qwen3_5 = (TINY_QWEN3, TINY_QWEN3_5) if rig.is_emulated else (QWEN3_1_7B, QWEN3_5_2B)

    @cache
    def target(is_recurrent):
        load = partial(random_model(rig, qwen3_5 if is_recurrent else qwen3, "int4"), total_max_length=512)
        return load, engine_of(load(speculate_method="none")).runner.model.config

    def measure(name):
        load, config = target(name == "MTP")
        if name == "MTP":
            write_mtp_layer(rig.folder / "random/model.safetensors", config)
            head = {"speculate_method": "mtp", "draft_model_quant_type": INT4}
        else:
            head = random_head(rig.folder / name, name, config, INT4)
        prompt = text_of(random_tokens(1, length))
        figures = measure_head(load, name, head, prompt, sizes)
        figures["never helping"] = measure_useless(load, head, prompt, sizes)
        return figures | {"waits in a draft": waits_in_a_draft(load, head, prompt)}

    for name in (*HEADS, "MTP"):
        yield name, partial(measure, name)
