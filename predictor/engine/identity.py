"""What decides a loaded pipeline's answers, for a run that is resumed."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from predictor.arguments import (
    DRAFT_SETTINGS,
    VERIFY_SETTINGS,
    GenerationSettings,
    PredictorArgument,
    request_settings,
)
from predictor.options.declaration import options_of

if TYPE_CHECKING:  # the settings are compared before numpy and the model load
    from predictor.engine.pipeline import Pipeline

# Those of speculation are left to the strategies, which know where they matter.
SETTING_NAMES = sorted(
    options_of(GenerationSettings).keys() - {*DRAFT_SETTINGS, *VERIFY_SETTINGS, "cache_prompt"}
)


def settings_identity(arguments: PredictorArgument) -> dict[str, Any]:
    settings = request_settings(arguments, {})
    return {**{name: getattr(settings, name) for name in SETTING_NAMES}, "seed": arguments.seed}


def answer_identity(pipeline: Pipeline) -> dict[str, Any]:
    """An entry that is named after an option holds its value, unless it is the digest of a file."""
    from predictor.engine import strategy_report

    arguments, runner, strategies = pipeline.arguments, pipeline.engine.runner, pipeline.strategies
    identity: dict[str, Any] = {
        **settings_identity(arguments),
        "model": pipeline.checkpoint.fingerprint(),
        "weights": _files_digest(pipeline.checkpoint.weight_files),
        "vocabulary": pipeline.tokenizer.fingerprint(),
        "end_tokens": sorted(pipeline.end_tokens),
        "pre_tokenizer": arguments.pre_tokenizer,
        "lora_path": runner.model.adapter_fingerprint,
        "lora_scale": arguments.lora_scale if runner.model.adapter_fingerprint else None,
        "chat_template": pipeline.tokenizer.template_fingerprint(),
        "quant_type": arguments.quant_type,
        "cachekv_int8_type": arguments.cachekv_int8_type,
        "dtype": None if arguments.quant_type else runner.model.dtype,
        # Free memory may limit the context too, but differs at each start.
        "total_max_length": runner.context if arguments.kv_cache_memory else pipeline.wanted_context,
        **strategy_report.answer_identity(strategies),
    }
    if strategies.is_isolated:
        identity["reference"] = hashlib.sha256(json.dumps(pipeline.references).encode()).hexdigest()
        if head := strategies.head:
            identity["draft_model"] = _files_digest(head.files)
        elif (name := strategies.arguments.draft_model_name_or_path) and strategies.method != "none":
            identity["draft_model"] = _draft_model_digest(name)
    return identity


def _files_digest(paths: Sequence[Path]) -> str:
    """`Checkpoint.fingerprint` only samples large files, so it misses a change to some rows."""
    from predictor.checkpoints.fingerprint import content_fingerprint

    return content_fingerprint(paths)


def _draft_model_digest(name: str) -> str:
    from predictor.checkpoints.fingerprint import content_fingerprint
    from predictor.drafters.head import file as head
    from predictor.model_loader.loading import open_checkpoint

    if head.is_head(name):
        return content_fingerprint(Path(name, file) for file in (head.CONFIG, head.WEIGHTS))
    checkpoint = open_checkpoint(name)
    return hashlib.sha256(
        f"{checkpoint.fingerprint()}{_files_digest(checkpoint.weight_files)}".encode()
    ).hexdigest()
