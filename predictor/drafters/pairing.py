"""Loads a draft model, once it is known to speak the target's tokens."""

from predictor.arguments import PredictorArgument
from predictor.checkpoints.checkpoint import open_checkpoint
from predictor.errors import PredictorError
from predictor.models.config import parse_config
from predictor.models.decoder import Decoder
from predictor.ops.interface import Ops
from predictor.text.loading import load_tokenizer
from predictor.text.tokenizer import Tokenizer


def load_draft_model(arguments: PredictorArgument, target: Tokenizer, ops: Ops) -> Decoder:
    """One vocabulary may be longer than the other, but they must agree wherever both name a token."""
    checkpoint = open_checkpoint(str(arguments.draft_model_name_or_path), parse_config)
    own = load_tokenizer(checkpoint, chat_template="none")
    for token, (ours, theirs) in enumerate(zip(own.vocabulary(), target.vocabulary(), strict=False)):
        if ours and theirs and ours != theirs:
            raise PredictorError(
                f"token {token} is {ours!r:.40} in the draft model {checkpoint.name}, but {theirs!r:.40} in "
                "the target; use a draft model with the target's tokenizer"
            )
    return Decoder(checkpoint, ops, quant_type=arguments.draft_model_quant_type)
