"""What the HTTP process is told of the loaded model, so that it can check requests by itself."""

from predictor.engine.pipeline import Pipeline
from predictor.server.messages import Ready


def ready_message(pipeline: Pipeline) -> Ready:
    engine = pipeline.engine
    return Ready(
        pipeline.checkpoint.name,
        pipeline.describe(),
        pipeline.limits.context,
        pipeline.limits.vocabulary,
        engine.runner.cache.total_blocks,
        engine.speculation.speculates(pipeline.arguments),
        pipeline.strategies.refusals,
        pipeline.arguments,
        sum(group.total_blocks for group in engine.runner.cache.pooled),
    )
