"""Loads what draft_model_name_or_path names, or else the model's own MTP layer."""

import logging

from predictor.arguments import PredictorArgument
from predictor.checkpoints.base import Checkpoint
from predictor.drafters.head.opening import StoredHead, open_drafter, own_head
from predictor.drafters.head.published import PublishedHead
from predictor.drafters.model.loading import require_same_tokens
from predictor.errors import PredictorError
from predictor.model_loader.base import Model
from predictor.model_loader.decoder import Decoder
from predictor.runtime.runner import require_decoder
from predictor.text.tokenizer import Tokenizer

NOTHING_TO_QUANTIZE = "draft_model_quant_type needs a draft model; give draft_model_name_or_path"


def load_drafter(
    arguments: PredictorArgument,
    needs_head: bool,
    checkpoint: Checkpoint,
    target: Model,
    tokenizer: Tokenizer,
) -> Model | PublishedHead | None:
    """`checkpoint` is the target's. An MTP layer that nobody asked for may fail, and is then left out."""
    name, quant_type = arguments.draft_model_name_or_path, arguments.draft_model_quant_type
    try:
        found = open_drafter(name, checkpoint, needs_head) if name else own_head(checkpoint)
        if isinstance(found, StoredHead):
            if found.checkpoint and found.checkpoint is not checkpoint:
                require_same_tokens(found.checkpoint, tokenizer)
            return PublishedHead(found, require_decoder(target), quant_type)
    except PredictorError as error:
        if name or needs_head or quant_type:
            raise
        logging.getLogger("predictor").warning("drafting without the model's MTP layer: %s", error)
        return None
    if found:
        require_same_tokens(found, tokenizer)
        return Decoder(found, target.ops, quant_type=quant_type)
    if needs_head:
        raise PredictorError(
            f"speculate_method {arguments.speculate_method} needs a head, and {checkpoint.name} has no MTP "
            "layer; give draft_model_name_or_path"
        )
    if quant_type:
        raise PredictorError(NOTHING_TO_QUANTIZE)
    return None
