"""Loads a draft model, once it is known to speak the target's tokens."""

from predictor.checkpoints.checkpoint import open_checkpoint
from predictor.drafters._entry import Setup
from predictor.drafters.model.advisor import ModelAdvisor
from predictor.errors import PredictorError
from predictor.models.config import parse_config
from predictor.models.decoder import Decoder
from predictor.text.loading import token_spellings


def load_draft_model(setup: Setup, draws_at_random: bool = False) -> ModelAdvisor:
    """One vocabulary may be longer than the other, but they must agree wherever both name a token."""
    arguments = setup.arguments
    checkpoint = open_checkpoint(str(arguments.draft_model_name_or_path), parse_config)
    own = token_spellings(checkpoint)
    for token, (ours, theirs) in enumerate(zip(own, setup.tokenizer.vocabulary(), strict=False)):
        if ours and theirs and ours != theirs:
            raise PredictorError(
                f"token {token} is {ours!r:.40} in the draft model {checkpoint.name}, but {theirs!r:.40} in "
                "the target; use a draft model with the target's tokenizer"
            )
    model = Decoder(checkpoint, setup.runner.ops, quant_type=arguments.draft_model_quant_type)
    return ModelAdvisor(model, setup.runner, arguments.batch_size, setup.end_tokens, draws_at_random)
