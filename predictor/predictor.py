"""The public class: prompts in, text out."""

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from itertools import count
from numbers import Integral
from typing import Any, Literal, overload

from predictor.arguments import ModelArgument, PredictorArgument
from predictor.engine.generation import Generation, Score
from predictor.engine.job import Job, Piece
from predictor.engine.loop import Engine
from predictor.engine.pipeline import Pipeline, Resolved
from predictor.engine.preambles import Preambles
from predictor.errors import PredictorError
from predictor.runtime.model_info import Tokenizer
from predictor.text.prompt import Prompt

Settings = Mapping[str, Any]
MOST_TOP_LOGPROBS = 100
UNREAD_PIECES = 4  # at which a stream first gives up its place to a request that waits


class Stream(Iterator[Piece]):
    """The pieces of one answer, which join to its text. Closing it cancels the request."""

    on_reasoning: Callable[[str], object] | None = None
    """If set, it is called with each piece of the model's thoughts, which come before the text."""

    def __init__(self, engine: Engine, job: Job) -> None:
        self._engine, self._job = engine, job
        self._asides_told = 0
        self._is_started = self._is_closed = False
        job.patience = UNREAD_PIECES

    def __next__(self) -> Piece:
        job = self._job
        try:
            if not (self._is_started or self._is_closed):
                self._is_started = True
                self._engine.add(job)
            while not self._is_closed:
                has_ended = job.has_ended  # first, as another thread's step may add its last pieces
                for part in job.asides[self._asides_told :]:
                    self._asides_told += 1
                    if self.on_reasoning and part.kind == "reasoning":
                        self.on_reasoning(part.text)
                if job.pieces:
                    return job.pieces.popleft()
                if has_ended and job.fault:  # raised to the job's own caller, whoever ran the step
                    raise job.fault
                if has_ended:
                    break
                self._engine.step()
        except BaseException:
            self.close()
            raise
        self.close()
        raise StopIteration

    def close(self) -> None:
        """Cancels the request, unless it has ended. Any thread may call it."""
        self._is_closed = True
        if self._is_started:
            self._engine.cancel(self._job)
            self._is_started = False
            self._engine.save()

    def __del__(self) -> None:
        self.close()

    @property
    def result(self) -> Generation:
        """The full result, once the stream has ended."""
        if self._job.result is None:
            raise PredictorError("the stream has not ended; read it to the end before asking for its result")
        return self._job.result


class Predictor:
    """A loaded model. Make one with `create_predictor`.

    A prompt is a string or a list of role/content messages. Keyword `settings` are fields of
    `GenerationSettings`, and override those of the `PredictorArgument` for that call. One more is
    `reference`: a string or a list of strings that the answer will probably resemble.
    """

    def __init__(self, arguments: PredictorArgument) -> None:
        if not isinstance(arguments, PredictorArgument):
            raise PredictorError(
                f"the arguments are of type {type(arguments).__name__}; "
                "give PredictorArgument(model_name_or_path=...)"
            )
        self._pipeline = Pipeline(arguments)

    @overload
    def predict(
        self, prompts: Iterable[Prompt], /, return_tokens: Literal[False] = False, **settings: Any
    ) -> list[str]: ...

    @overload
    def predict(
        self, prompts: Iterable[Prompt], /, return_tokens: Literal[True], **settings: Any
    ) -> tuple[list[str], list[list[int]]]: ...

    def predict(self, prompts: Iterable[Prompt], /, return_tokens: bool = False, **settings: Any) -> Any:
        """Each prompt's answer; with `return_tokens`, also its token ids. A prompt that fails raises."""
        if return_tokens not in (True, False):
            raise PredictorError("return_tokens must be True or False; give settings as keywords")
        results = []
        for index, result in enumerate(self.generate_each(prompts, **settings)):
            if result.error:
                raise PredictorError(f"prompt {index}: {result.error}")
            results.append(result)
        texts = [result.text for result in results]
        return (texts, [result.token_ids for result in results]) if return_tokens else texts

    def stream_predict(self, prompt: Prompt, /, **settings: Any) -> Stream:
        """One answer, as it is written."""
        job = self._pipeline.job_from_text(prompt, self._pipeline.resolve(settings), 0)
        return Stream(self._pipeline.engine, job)

    def generate(
        self,
        prompts: Iterable[Prompt],
        each: Sequence[Settings] | None = None,
        *,
        first_index: int = 0,
        **settings: Any,
    ) -> list[Generation]:
        """Each prompt's full result. A prompt that can't be answered gets an `error`, and the rest go on.

        `each` holds one mapping of settings a prompt, on top of the keywords. A request without a `seed`
        derives one from the predictor's and its index, counted from `first_index`. What the prompts begin
        alike with is read once. `cache_prompt=True` keeps it for later calls too, and False shares nothing.
        """
        return list(self.generate_each(prompts, each, first_index=first_index, **settings))

    def generate_each(
        self,
        prompts: Iterable[Prompt],
        each: Sequence[Settings] | None = None,
        *,
        first_index: int = 0,
        **settings: Any,
    ) -> Generator[Generation, None, None]:
        """Like `generate`, but yields results in input order as they finish. Closing it cancels the rest."""
        prompts = _as_list(prompts)
        if not (isinstance(first_index, Integral) and 0 <= first_index < 2**62):
            raise PredictorError("first_index must be an integer from 0 to 2**62 - 1")
        if each is None:
            resolved = [self._pipeline.resolve(settings)] * len(prompts)
        elif (
            not isinstance(each, Sequence)
            or len(each) != len(prompts)
            or not all(isinstance(own, Mapping) for own in each)
        ):
            raise PredictorError(
                f"`each` must be a list with one mapping for each of the {len(prompts)} prompts"
            )
        else:
            resolved = [self._pipeline.resolve({**settings, **own}) for own in each]
        preambles = self._pipeline.preambles_for(len(prompts), [settings, *(each or ())])
        requests = zip(count(int(first_index)), prompts, resolved)
        return _in_order(answers(self._pipeline, requests, preambles), int(first_index))

    def score(
        self,
        texts: Iterable[str],
        prompts: Iterable[Prompt] | None = None,
        *,
        top_logprobs: int = 1,
        **settings: Any,
    ) -> list[Score]:
        """The logprob of each text's tokens, and that many of the most likely tokens in each place.

        With `prompts`, each text is scored as the answer to its own. Otherwise it gets no template, and its
        first token is not scored, unless the tokenizer puts a start token before it.
        """
        listed: list[Any] = _as_list(texts)
        before: Sequence[Prompt | None] = [None] * len(listed) if prompts is None else _as_list(prompts)
        if len(before) != len(listed):
            raise PredictorError(
                f"there are {len(listed)} texts and {len(before)} prompts; give one for each"
            )
        if not (isinstance(top_logprobs, int) and 0 <= top_logprobs <= MOST_TOP_LOGPROBS):
            raise PredictorError(f"top_logprobs must be an integer from 0 to {MOST_TOP_LOGPROBS}")
        pipeline, scores = self._pipeline, {}
        resolved = pipeline.resolve({**settings, "max_length": 1, "min_length": 0})
        makers = (
            (index, partial(pipeline.job_to_score, text, prompt, resolved.settings, top_logprobs, index))
            for index, (text, prompt) in enumerate(zip(listed, before, strict=True))
        )
        preambles = None if prompts is None else pipeline.preambles_for(len(listed), [settings])
        with closing(_ended(pipeline, makers, preambles)) as ended:
            for index, job in ended:
                if not (isinstance(job, Job) and (own := job.scores)):
                    raise PredictorError(f"text {index}: {job}")
                tokens = job.prompt.token_ids[len(job.prompt.token_ids) - len(own.logprobs) :]
                tops = list(map(dict, own.top_logprobs))
                scores[index] = Score(token_ids=tokens, logprobs=own.logprobs, top_logprobs=tops)
        return [scores[index] for index in range(len(listed))]

    @property
    def tokenizer(self) -> Tokenizer:
        """The model's."""
        return self._pipeline.info.tokenizer

    def describe(self) -> str:
        """The start-up line: the model, the ops, and the strategy, with whether it is lossy."""
        return self._pipeline.describe()


def answers(
    pipeline: Pipeline,
    requests: Iterable[tuple[int, Prompt, Resolved | Settings]],
    preambles: Preambles | None = None,
) -> Generator[tuple[int, Generation], None, None]:
    """Each request's index and result, in the step that ends it. Closing it cancels the rest."""
    caller = object()

    def start(index: int, prompt: Prompt, settings: Resolved | Settings) -> Job:
        resolved = settings if isinstance(settings, Resolved) else pipeline.resolve(settings)
        return pipeline.job_from_text(prompt, resolved, index, caller)

    makers = ((one[0], partial(start, *one)) for one in requests)
    with closing(_ended(pipeline, makers, preambles)) as ended:
        for index, job in ended:
            yield index, job.result if isinstance(job, Job) and job.result else _failure(job)


def _ended(
    pipeline: Pipeline, makers: Iterable[tuple[int, Callable[[], Job]]], preambles: Preambles | None
) -> Generator[tuple[int, Job | PredictorError], None, None]:
    engine, batch_size, makers = pipeline.engine, pipeline.arguments.batch_size, iter(makers)
    started: list[Job] = []
    try:
        while True:
            for job in [job for job in started if job.has_ended]:
                started.remove(job)
                yield job.index, job.fault or job
            # Prompts are tokenized only as places in the batch come up.
            while len(started) < 2 * batch_size and (maker := next(makers, None)):
                try:
                    started.append(maker[1]())
                except PredictorError as error:
                    yield maker[0], error
                else:
                    if preambles:
                        started[-1].preambles = preambles
                    engine.add(started[-1])
            if not started:
                return
            engine.step()
    finally:
        for job in started:
            engine.cancel(job)
        engine.save()


def _failure(error: object) -> Generation:
    return Generation(finish_reason="error", error=str(error))


def _in_order(
    finished: Generator[tuple[int, Generation], None, None], first: int
) -> Generator[Generation, None, None]:
    held: dict[int, Generation] = {}
    with closing(finished):
        for index, result in finished:
            held[index] = result
            while first in held:
                yield held.pop(first)
                first += 1


def pipeline_of(predictor: Predictor) -> Pipeline:
    """For the commands and measurements, which need more than the public class promises."""
    return predictor._pipeline


def predictor_on(pipeline: Pipeline) -> Predictor:
    predictor = Predictor.__new__(Predictor)
    predictor._pipeline = pipeline
    return predictor


def _as_list(prompts: Iterable[Prompt]) -> list[Prompt]:
    """A lone string or conversation is one prompt."""
    if isinstance(prompts, str):
        return [prompts]
    if not isinstance(prompts, Iterable) or isinstance(prompts, Mapping | bytes):
        raise PredictorError(f"prompts must be a list, not {type(prompts).__name__}; wrap a prompt in [ ]")
    items: list[Any] = list(prompts)
    return [items] if items and all(isinstance(item, Mapping) for item in items) else items


def create_predictor(
    predictor_args: PredictorArgument | None = None, model_args: ModelArgument | None = None
) -> Predictor:
    """Loads a model. `model_args` is accepted as in PaddleNLP; only the command reads its files."""
    return Predictor(PredictorArgument() if predictor_args is None else predictor_args)
