"""What PaddleNLP's predictor takes and we don't act on: flags without effect, and refused flags and values.

The flags are dataclass fields, so that type checkers accept the calls that PaddleNLP's users already have.
"""

from __future__ import annotations

from dataclasses import dataclass

from predictor.options.declaration import CheckedOptions, Group
from predictor.options.kinds import Boolean, Choice, Integer, Text

NO_EFFECT = Group("PaddleNLP flags without effect", "none")
LACKING = Group("PaddleNLP flags that are refused", "none")

# Values of options that we do have, each with what to do instead.
REFUSED_DEVICES = dict.fromkeys(("npu", "xpu", "gcu", "mlu", "dcu"), "use cpu or gpu, or leave it out")
REFUSED_QUANT_TYPES = dict.fromkeys(
    ("a8w8", "a8w8c8", "a8w8c4", "a8w8_fp8", "a8w8_fp8_c8"),
    "it needs a calibrated checkpoint, so use weight_only_int8 or weight_only_int4",
)
REFUSED_STRATEGIES = {"beam_search": "use sampling or greedy_search"}


@dataclass(kw_only=True)
class PaddleNLPFlags(CheckedOptions):
    inference_model: bool = NO_EFFECT.option(False, Boolean(), "Picks fused ops, which are always on here.")
    block_attn: bool = NO_EFFECT.option(False, Boolean(), "Picks a paged cache, which is always on here.")
    append_attn: bool = NO_EFFECT.option(False, Boolean(), "Picks an attention kernel.")
    use_flash_attention: bool = NO_EFFECT.option(False, Boolean(), "Picks an attention kernel.")
    avx_model: bool = NO_EFFECT.option(False, Boolean(), "Picks AVX kernels, which are detected here.")
    avx_type: str | None = NO_EFFECT.option(None, Text(), "Picks the type of the AVX kernels.")
    avx_cachekv_type: str | None = NO_EFFECT.option(None, Text(), "Picks the type of the AVX kernels' cache.")
    mla_use_matrix_absorption: bool = NO_EFFECT.option(
        False, Boolean(), "Picks a kernel for DeepSeek models."
    )
    return_full_hidden_states: bool = NO_EFFECT.option(
        False, Boolean(), "Feeds a draft head, as is done here."
    )
    output_via_mq: bool = NO_EFFECT.option(True, Boolean(), "Sends tokens through a message queue.")
    mode: str = NO_EFFECT.option("dynamic", Choice(("dynamic", "static")), "Picks the kind of graph.")
    dynamic_insert: bool = NO_EFFECT.option(
        False, Boolean(), "Picks continuous batching, which is always on here."
    )
    total_request_num: int | None = NO_EFFECT.option(
        None, Integer(0, 2**31 - 1), "Sizes the buffers of continuous batching."
    )

    model_prefix: str = LACKING.unsupported(
        "model", "The file prefix of an exported static graph.", "give the checkpoint, not an exported graph"
    )
    prefix_path: str | None = LACKING.unsupported(None, "Prefix-tuning weights.", "leave it out")
    export_precache: bool = LACKING.unsupported(False, "Use a prefix-tuning cache.", "leave it out")
    use_fake_parameter: bool = LACKING.unsupported(False, "Run on random weights.", "leave it out")
    weightonly_group_size: str = LACKING.unsupported(
        "-1", "The weights that share a scale.", "leave it out, as groups always have 32 weights"
    )
    weight_block_size: str | None = LACKING.unsupported(None, "The blocks of fp8 weights.", "leave it out")
    moe_quant_type: str | None = LACKING.unsupported(None, "Quantize the experts.", "leave it out")


@dataclass(kw_only=True)
class PaddleNLPModelFlags(CheckedOptions):
    model_type: str | None = NO_EFFECT.option(
        None, Text(), "Names the architecture, which is read from the checkpoint here."
    )
