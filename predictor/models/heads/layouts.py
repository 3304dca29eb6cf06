"""Knows a published head by its config.json, in the layout of each program that writes one."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from predictor.checkpoints.naming import architectures_of
from predictor.errors import PredictorError
from predictor.graph.config import Config
from predictor.graph.config_values import invalid, unsupported
from predictor.graph.graph import Graph
from predictor.graph.rope import RopeStyle
from predictor.graph.weights import Weights
from predictor.models.heads import dflash, eagle3
from predictor.models.heads.base import Network, Parts

EAGLE3, DFLASH, DSPARK, MTP = "EAGLE-3", "DFlash", "DSpark", "MTP"
MOST_FEATURES = 64
RENAMES = {r"^model\.": "", r"^midlayer\.": "layers.0."}
UNUSED = r"d2t|t2d|verifier_(norm|lm_head)\.weight|.*rotary_emb\.\w+"
_SPECULATORS = {"eagle3": EAGLE3, "dflash": DFLASH, "dspark": DSPARK}
_MARKS = ("eagle", "dflash", "dspark", "domino", "medusa", "mtp")  # in the name of a head's class
_KEYS = ("speculators_model_type", "draft_vocab_size", "dflash_config", "medusa_num_heads")


class Layout(NamedTuple):
    kind: str
    build: Callable[[Graph, Parts, Weights], Network]
    config: Config
    depths: list[int]  # it reads the target's hidden states after this many layers


def is_head(raw: Mapping[str, Any]) -> bool:
    """It may still be of a kind that is refused."""
    return any(raw.get(key) is not None for key in _KEYS) or any(mark in _class(raw) for mark in _MARKS)


def kind_of(raw: Mapping[str, Any]) -> str:
    name = _class(raw)
    if (own := raw.get("speculators_model_type")) is not None:
        if str(own) not in _SPECULATORS:
            raise unsupported("speculators_model_type", own)
        return _SPECULATORS[own]
    if "dflash2" not in name and "domino" not in name:
        if "dspark" in name or _nested(raw, "dflash_config").get("projector_type") == "dspark":
            return DSPARK
        if "dflash" in name or raw.get("dflash_config") is not None:
            return DFLASH
        if "eagle3" in name or raw.get("draft_vocab_size") is not None:
            return EAGLE3
        if "mtp" in name:
            return MTP
    raise PredictorError(
        f"its architecture {', '.join(architectures_of(raw)) or 'Medusa'!r:.80} is not supported; "
        f"use a head of: {EAGLE3}, {DFLASH}, {DSPARK}, {MTP}"
    )


def read_layout(raw: Mapping[str, Any], target_layers: int) -> Layout:
    """Of any kind but MTP, whose settings are the target's."""
    kind = kind_of(raw)
    own = {**raw, **_nested(raw, "transformer_layer_config"), **_nested(raw, "dflash_config")}
    defaults: dict[str, Any] = {"head_dim": 128} if own.get("model_type") == "qwen3" else {}
    if kind != EAGLE3:
        defaults |= {"block_size": 16, "sample_from_anchor": kind == DSPARK}
    config = Config(defaults | own, {}, RopeStyle())
    config.expect("model_type", "llama", "mistral", "qwen2", "qwen3")
    if config.rope.short_length:
        raise unsupported("the RoPE type", config.rope.kind)
    if (made_for := config.size("num_target_layers", target_layers)) != target_layers:
        raise misfit("num_hidden_layers", made_for, target_layers)
    depths = _listed_depths(own, target_layers) or _usual_depths(kind, config.num_layers, target_layers)
    if not 0 <= min(depths) <= max(depths) <= target_layers:
        raise PredictorError(
            f"it reads the hidden states after {depths} layers, and the target has {target_layers}; "
            "use a head that was made for this model"
        )
    return Layout(kind, eagle3.build if kind == EAGLE3 else dflash.build, config, depths)


def misfit(size: str, made_for: object, own: object) -> PredictorError:
    return PredictorError(
        f"it was made for a model whose {size} is {made_for}, not {own}; "
        "use a head that was made for this model"
    )


def _listed_depths(own: Mapping[str, Any], target_layers: int) -> list[int]:
    """An id names the state that enters a layer, or under some keys the state that leaves it."""
    for settings, key, shift in (
        (own, "eagle_aux_hidden_state_layer_ids", 0),
        (own, "aux_hidden_state_layer_ids", 0),
        (own, "target_layer_ids", 1),
        (_nested(own, "eagle_config"), "eagle_aux_hidden_state_layer_ids", 1),
    ):
        if (ids := settings.get(key)) is not None:
            is_list = isinstance(ids, list) and 0 < len(ids) <= MOST_FEATURES
            if not is_list or any(type(one) is not int or abs(one) > 2**16 for one in ids):
                raise invalid(key, ids, f"a list of 1 to {MOST_FEATURES} layer numbers")
            return [one + shift for one in ids]
    return []


def _usual_depths(kind: str, layers: int, target_layers: int) -> list[int]:
    if kind == EAGLE3:
        return [2, target_layers // 2, target_layers - 3]
    if layers == 1:
        return [target_layers // 2 + 1]
    return [round(1 + layer * (target_layers - 4) / (layers - 1)) + 1 for layer in range(layers)]


def _class(raw: Mapping[str, Any]) -> str:
    return " ".join(architectures_of(raw)).lower()


def _nested(raw: Mapping[str, Any], key: str) -> dict[str, Any]:
    nested = {} if raw.get(key) is None else raw[key]
    if not isinstance(nested, dict):
        raise invalid(key, nested, "an object")
    return nested
