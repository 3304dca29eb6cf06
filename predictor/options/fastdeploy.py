"""Turns FastDeploy's speculative_config into our options."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from predictor.errors import PredictorError
from predictor.options.declaration import Option, did_you_mean
from predictor.options.kinds import Choice, Integer, Kind, Location, Number, Unsupported
from predictor.options.verifier_aliases import VERIFIER_ALIASES, is_alias, meaning_of

METHODS = {
    "ngram": "inference_with_reference",
    "ngram_match": "inference_with_reference",
    "suffix": "auto",
    "mtp": "mtp",
    "eagle": "eagle",
    "naive": "none",
    "none": "none",
}
QUANT_TYPES = {"wint8": "weight_only_int8", "wint4": "weight_only_int4"}
_NO_DEBUGGING = dict.fromkeys(("accept_all", "reject_all"), "leave it out, or write a Verifier that does so")


def _key(default: object, kind: Kind, refused: Mapping[str, str] | None = None) -> Option:
    return Option(default, kind, "", "answer", "", refused or {})


# With FastDeploy's defaults. A key that `_our_options` does not read has no effect.
KEYS = {
    "method": _key("none", Choice(tuple(METHODS))),
    "num_speculative_tokens": _key(1, Integer(1, 256)),
    "max_ngram_size": _key(5, Integer(1, 64)),
    "min_ngram_size": _key(2, Integer(1, 64)),
    "verify_strategy": _key("topp", Choice(tuple(VERIFIER_ALIASES))),
    "max_candidate_len": _key(5, Integer(1, 1024)),
    "verify_window": _key(2, Integer(1, 256)),
    "suffix_decoding_max_tree_depth": _key(64, Integer(1, 2**31 - 1)),
    "suffix_decoding_max_cached_requests": _key(-1, Integer(-1, 2**31 - 1)),
    "suffix_decoding_max_spec_factor": _key(1.0, Number(0, 1e6)),
    "suffix_decoding_min_token_prob": _key(0.1, Number(0, 1)),
    "num_model_steps": _key(1, Integer(1, 256)),
    "mtp_strategy": _key("default", Choice(("default", "with_ngram"))),
    "model": _key(None, Location("a head's folder, GGUF file or hub name")),
    "quantization": _key(None, Choice(tuple(QUANT_TYPES))),
    "accept_policy": _key("normal", Choice(("normal",)), _NO_DEBUGGING),
    "benchmark_mode": _key(False, Unsupported(False, "leave it out, and measure with `predictor bench`")),
}


def with_speculative_config(given: Mapping[str, Any]) -> dict[str, Any]:
    """Checked values, in which speculative_config is replaced by what it adds to the others."""
    values = dict(given)
    if (config := values.pop("speculative_config", None)) is None:
        return values
    keys = _checked(config)
    if values.get("speculate_method") == "none":
        return values
    ours = _our_options(keys)
    if "speculate_verify_strategy" not in values:
        name = keys["verify_strategy"]  # which here never means a plug-in
        ours |= {"speculate_verify_strategy": name} if is_alias(name) else meaning_of(name, {})
    return ours | values


def _checked(config: Mapping[str, Any]) -> dict[str, Any]:
    for key in config:
        if key not in KEYS:
            hint = did_you_mean(key, KEYS) or "; leave it out"
            raise PredictorError(f"speculative_config has no key {key!r:.80}{hint}")
    return {key: one.checked(f"speculative_config's {key}", config.get(key)) for key, one in KEYS.items()}


def _our_options(keys: Mapping[str, Any]) -> dict[str, Any]:
    ours = {
        "speculate_method": METHODS[keys["method"]],
        "speculate_max_draft_token_num": keys["num_speculative_tokens"],
        "speculate_max_ngram_size": keys["max_ngram_size"],
        "speculate_max_candidate_len": keys["max_candidate_len"],
        "speculate_verify_window": keys["verify_window"],
    }
    if keys["model"]:
        ours["draft_model_name_or_path"] = keys["model"]
    if keys["quantization"]:
        ours["draft_model_quant_type"] = QUANT_TYPES[keys["quantization"]]
    if keys["method"] in ("mtp", "eagle"):
        ours["speculate_max_draft_token_num"] = max(keys["num_speculative_tokens"], keys["num_model_steps"])
        if keys["mtp_strategy"] == "with_ngram":
            ours["speculate_method"] = "auto"
    if keys["method"] == "suffix":
        ours["speculate_min_confidence"] = keys["suffix_decoding_min_token_prob"]
        if keys["suffix_decoding_max_cached_requests"] == 0:
            ours["draft_memory"] = "none"
    return ours
