"""The architectures that PaddleNLP's own code runs for us, and the configs that it may be given."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from predictor.checkpoints import paddlenlp_package
from predictor.checkpoints.paddlenlp import VERSION_KEY
from predictor.errors import PredictorError
from predictor.graph.config_values import size, unsupported
from predictor.model_loader.families import find_family

_MAX_CONTEXT = 2**20  # PaddleNLP fills its rotary tables for the whole context
_ACTIVATIONS = ("gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh", "relu", "silu", "swish")


class WrappedFamily(NamedTuple):
    name: str  # the class is this with ForCausalLM
    model_type: str
    tokenizer_class: str
    past_keyword: str = "past_key_values"
    takes_positions: bool = True
    square_masks: bool = False  # it keeps masks of [context, context]

    @property
    def architecture(self) -> str:
        return f"{self.name}ForCausalLM"


WRAPPED_FAMILIES = (
    WrappedFamily("Gemma", "gemma", "GemmaTokenizer"),
    WrappedFamily("GPTJ", "gptj", "GPTJTokenizer", square_masks=True),
    WrappedFamily("OPT", "opt", "GPTTokenizer", "cache", takes_positions=False),
    WrappedFamily(
        "CodeGen", "codegen", "CodeGenTokenizer", "cache", takes_positions=False, square_masks=True
    ),
    WrappedFamily("Bloom", "bloom", "BloomTokenizer", "cache", takes_positions=False),
)
# The same weights were saved from these classes too.
_OTHER_CLASSES = ("Model", "LMHeadModel", "ForPretraining", "ForGeneration")


def find_wrapped_family(raw: Mapping[str, Any]) -> WrappedFamily:
    """For a config.json that is of none of our own families. What can't be run is refused by name."""
    family = _match(raw) if VERSION_KEY in raw else None
    if family is None:
        raise _unknown(raw)
    if not paddlenlp_package.is_installed():
        raise PredictorError(
            f"{family.architecture} runs through PaddleNLP, which is not installed; "
            + paddlenlp_package.how_to_install()
        )
    # PaddleNLP looks these up by name, among its modules and Paddle's functions.
    for key in ("hidden_act", "hidden_activation", "activation_function"):
        if raw.get(key) not in (None, *_ACTIVATIONS):
            raise unsupported(key, raw[key])
    for key in ("use_long_sequence_strategies", "quantization_config"):
        if raw.get(key):
            raise unsupported(key, raw[key])
    return family


def context_length(settings: Mapping[str, Any]) -> int:
    """`settings` are those of PaddleNLP's config object, with its defaults."""
    keys = ("max_position_embeddings", "n_positions", "seq_length")
    key = next((key for key in keys if settings.get(key)), keys[0])
    context = size(settings, key, _MAX_CONTEXT, default=2048)
    if settings.get("sliding_window") and settings.get("use_sliding_window") is not False:
        # PaddleNLP ignores the window, which is right only while the whole text fits in it.
        context = min(context, size(settings, "sliding_window", 2**31))
    return context


def _match(raw: Mapping[str, Any]) -> WrappedFamily | None:
    listed = raw.get("architectures") or []
    for family in WRAPPED_FAMILIES:
        classes = (family.architecture, *(family.name + suffix for suffix in _OTHER_CLASSES))
        is_named = isinstance(listed, list) and any(name in classes for name in listed)
        if is_named or (not listed and raw.get("model_type") == family.model_type):
            return family
    return None


def _unknown(raw: Mapping[str, Any]) -> PredictorError:
    refusal = ""
    try:
        find_family(raw)
    except PredictorError as error:
        refusal = str(error)
    if VERSION_KEY in raw:
        names = ", ".join(family.name for family in WRAPPED_FAMILIES)
        refusal += f"; or, with the paddlenlp extra, of: {names}"
    return PredictorError(refusal)
