"""Loads what draft_model_name_or_path names, once it is known to fit the target."""

from predictor.arguments import PredictorArgument
from predictor.errors import PredictorError
from predictor.model_loader.base import Model
from predictor.model_loader.decoder import Decoder
from predictor.model_loader.families import record
from predictor.model_loader.loading import open_checkpoint
from predictor.text.loading import token_spellings
from predictor.text.tokenizer import Tokenizer


def load_draft_model(arguments: PredictorArgument, target: Model, tokenizer: Tokenizer) -> Decoder:
    """One vocabulary may be longer than the other, but they must agree wherever both name a token."""
    checkpoint = open_checkpoint(str(arguments.draft_model_name_or_path), record)
    own = token_spellings(checkpoint)
    for token, (ours, theirs) in enumerate(zip(own, tokenizer.vocabulary(), strict=False)):
        if ours and theirs and ours != theirs:
            raise PredictorError(
                f"token {token} is {ours!r:.40} in the draft model {checkpoint.name}, but {theirs!r:.40} in "
                "the target; use a draft model with the target's tokenizer"
            )
    return Decoder(checkpoint, target.ops, quant_type=arguments.draft_model_quant_type)
