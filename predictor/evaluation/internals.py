"""The only place where measurements reach behind the public class."""

from collections import defaultdict

from predictor.arguments import PredictorArgument
from predictor.drafters.base import Step
from predictor.engine.entries import name_of
from predictor.engine.job import Job
from predictor.engine.loop import Engine
from predictor.engine.pipeline import Pipeline
from predictor.engine.strategies import DraftModels, Strategies
from predictor.engine.timing import Timing
from predictor.evaluation.distance import Distance
from predictor.model_loader.base import Model
from predictor.predictor import Predictor, Settings, pipeline_of, predictor_on
from predictor.text.prompt import Prompt
from predictor.text.tokenizer import Tokenizer


def engine_of(predictor: Predictor) -> Engine:
    return pipeline_of(predictor).engine


def tokenizer_of(predictor: Predictor) -> Tokenizer:
    return pipeline_of(predictor).tokenizer


def check_strategies(arguments: PredictorArgument) -> None:
    """Raises what loading would about the drafter, the policy and the verifier, and loads no model."""
    Strategies(arguments, is_batch_invariant=True)


def is_lossy(predictor: Predictor) -> bool:
    chosen = pipeline_of(predictor).strategies
    return chosen.is_isolated and bool(chosen.verifier.lossy)


def strategy_names(predictor: Predictor) -> dict[str, str]:
    chosen = pipeline_of(predictor).strategies
    return {"drafter": name_of(chosen.method), "verifier": name_of(chosen.verifier_choice)}


def submit(predictor: Predictor, prompt: Prompt, settings: Settings) -> Job:
    """Adds a request, and leaves the stepping of the engine to the caller."""
    pipeline = pipeline_of(predictor)
    job = pipeline.job_from_text(prompt, pipeline.resolve(settings), 0)
    pipeline.engine.add(job)
    return job


def model_key(arguments: PredictorArgument) -> tuple[object, ...]:
    files = ("model_name_or_path", "revision", "lora_path", "lora_scale")
    return tuple(
        getattr(arguments, name) for name in (*files, "device", "dtype", "quant_type", "num_threads")
    )


class SharedModels:
    """Makes predictors that have their own cache and drafter, and loads each model once."""

    def __init__(self) -> None:
        self._models: dict[tuple[object, ...], Model] = {}
        self._drafts: dict[tuple[object, ...], DraftModels] = defaultdict(dict)

    def fresh(self, arguments: PredictorArgument) -> Predictor:
        key = model_key(arguments)
        predictor = predictor_on(Pipeline(arguments, self._models.get(key), drafts=self._drafts[key]))
        self._models[key] = engine_of(predictor).runner.model
        return predictor


class DistanceMeter:
    """Has the engine explain its steps, and sums them for each request."""

    def __init__(self, predictor: Predictor) -> None:
        self._distances: dict[int, Distance] = defaultdict(Distance)
        engine = engine_of(predictor)
        engine.speculation.explains = True
        engine.listeners.append(self._add)

    def take(self, index: int) -> Distance:
        """That of the prompt with this index in the latest call."""
        return self._distances.pop(index, Distance())

    def _add(self, job: Job, step: Step, timing: Timing) -> None:
        assert job.account is not None
        self._distances[job.index].add(job.account, len(step.tokens))


class DraftingClock:
    """Adds up the part of decoding that goes to proposing and sizing drafts, and to learning from them."""

    def __init__(self, predictor: Predictor) -> None:
        self.seconds = 0.0
        engine_of(predictor).listeners.append(self._add)
        self._last: Timing | None = None

    def _add(self, job: Job, step: Step, timing: Timing) -> None:
        is_first_token = len(step.tokens) == job.request.output_length
        if timing is not self._last and not is_first_token:  # a batch's requests share one timing
            self.seconds += timing.drafting_seconds
            self._last = timing
