"""How far an answer strays from what the target model would write."""

from collections.abc import Sequence
from typing import NamedTuple

from predictor.arguments import GenerationSettings
from predictor.evaluation.internals import engine_of
from predictor.evaluation.passes import forced_logits
from predictor.predictor import Predictor, pipeline_of
from predictor.runtime.host_rows import advance_mirostat
from predictor.state.draft import Draft
from predictor.state.request import Request
from predictor.text.prompt import Prompt


class Score(NamedTuple):
    logprob: float  # summed over the answer, of the model's own distribution
    undrawable: int  # tokens to which the request's sampler gives no chance


def score_answer(
    predictor: Predictor, prompt: Prompt, answer: Sequence[int], settings: GenerationSettings
) -> Score:
    """Feeds the answer to the sampler as a draft, so that each token is judged as plain decoding would."""
    engine = engine_of(predictor)
    encoded, shape = pipeline_of(predictor).chat.prepare(prompt, settings, None)
    prompt_tokens, constraint = encoded.token_ids, pipeline_of(predictor).constraint(shape, settings)
    tokens = [*prompt_tokens, *answer]
    logprob, undrawable = 0.0, 0
    request = Request([], len(prompt_tokens), settings, seed=0, masking=constraint)
    for positions, logits in forced_logits(engine.runner, tokens, len(prompt_tokens)):
        request.tokens = tokens[: positions.start]
        draft = Draft(tokens[positions.start : positions.stop])
        (rows,) = engine.sampler.rows(logits, [(request, draft)], [1])
        for token, row in zip(draft.tokens, rows, strict=False):
            logprob += row.raw_logprob(token)
            undrawable += row.probability(token) == 0
            advance_mirostat(request, row.probability(token))
            if constraint:
                constraint.commit(token)
    return Score(logprob, undrawable)
