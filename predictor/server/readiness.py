"""What the HTTP process is told of the loaded model, so that it can check requests by itself."""

from predictor.arguments import GenerationSettings
from predictor.engine.pipeline import Pipeline
from predictor.errors import PredictorError
from predictor.server.messages import Ready
from predictor.text.prompt import EncodedPrompt


def ready_message(pipeline: Pipeline) -> Ready:
    engine = pipeline.engine
    return Ready(
        pipeline.checkpoint.name,
        pipeline.describe(),
        pipeline.limits.context,
        pipeline.limits.vocabulary,
        engine.runner.cache.total_blocks,
        engine.speculation.speculates(pipeline.arguments),
        _refusal_of_blocks(pipeline),
        pipeline.arguments,
    )


def _refusal_of_blocks(pipeline: Pipeline) -> str | None:
    """Found once, so that the HTTP process can give a 400 before a stream has begun."""
    try:
        settings = GenerationSettings(decode_strategy="block_confidence")
        pipeline.job_from_tokens(EncodedPrompt([0], False), settings, (), 0)
    except PredictorError as error:
        return str(error)
    return None
