"""What decides a loaded pipeline's answers, for a run that is resumed."""

import hashlib
import json
from typing import Any

from predictor.engine.pipeline import Pipeline


def answer_identity(pipeline: Pipeline) -> dict[str, Any]:
    arguments, runner = pipeline.arguments, pipeline.engine.runner
    identity: dict[str, Any] = {
        "model": pipeline.checkpoint.fingerprint(),
        "lora_path": runner.model.adapter_fingerprint,
        "lora_scale": arguments.lora_scale if arguments.lora_path else None,
        "chat_template": pipeline.tokenizer.template_fingerprint(),
        "quant_type": arguments.quant_type,
        "dtype": None if arguments.quant_type else runner.model.dtype,
        # Free memory may limit the context too, but differs at each start.
        "total_max_length": runner.context if arguments.kv_cache_memory else pipeline.wanted_context,
        **pipeline.strategies.answer_identity(),
    }
    if pipeline.strategies.changes_text:
        identity["reference"] = hashlib.sha256(json.dumps(pipeline.references).encode()).hexdigest()
    return identity
