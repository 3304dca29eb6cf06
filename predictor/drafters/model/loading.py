"""Whether a checkpoint may draft for the target."""

from predictor.checkpoints.base import Checkpoint
from predictor.errors import PredictorError
from predictor.text.loading import token_spellings
from predictor.text.tokenizer import Tokenizer


def require_same_tokens(checkpoint: Checkpoint, tokenizer: Tokenizer) -> None:
    """One vocabulary may be longer than the other, but they must agree wherever both name a token."""
    own = token_spellings(checkpoint)
    for token, (ours, theirs) in enumerate(zip(own, tokenizer.vocabulary(), strict=False)):
        if ours and theirs and ours != theirs:
            raise PredictorError(
                f"token {token} is {ours!r:.40} in the draft model {checkpoint.name}, but {theirs!r:.40} in "
                "the target; use a draft model with the target's tokenizer"
            )
