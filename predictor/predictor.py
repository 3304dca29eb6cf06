"""The public class: prompts in, text out."""

import hashlib
import json
import secrets
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from numbers import Integral
from typing import Any, Literal, overload

from predictor.arguments import GenerationSettings, ModelArgument, PredictorArgument
from predictor.checkpoints.checkpoint import open_checkpoint
from predictor.engine.generation import Generation
from predictor.engine.job import Job, Piece
from predictor.engine.loop import Engine
from predictor.engine.scheduler import Scheduler
from predictor.engine.strategies import Strategies, Target
from predictor.engine.trace import Tracer
from predictor.errors import PredictorError
from predictor.models.config import parse_config
from predictor.models.decoder import Decoder
from predictor.ops.loading import load_ops
from predictor.ops.noise import derive
from predictor.paths import refuse_shared_files
from predictor.reference import reference_texts
from predictor.runtime.runner import ModelRunner
from predictor.runtime.sampler import Sampler
from predictor.state.request import Request
from predictor.text.references import ReferenceEncoder
from predictor.text.stream import TextStream
from predictor.text.tokenizer import Prompt, Tokenizer
from predictor.text_file import read_text

Settings = Mapping[str, Any]
Resolved = tuple[GenerationSettings, tuple[str, ...]]  # a request's settings and references


class Stream(Iterator[Piece]):
    """The pieces of one answer, which join to its text. Closing it cancels the request."""

    def __init__(self, engine: Engine, job: Job) -> None:
        self._job = job
        self._pieces = self._run(engine, job)

    @staticmethod
    def _run(engine: Engine, job: Job) -> Generator[Piece, None, None]:
        engine.add(job)
        try:
            while job.pieces or job.result is None:
                if job.pieces:
                    yield job.pieces.popleft()
                else:
                    engine.step()
        finally:
            engine.cancel(job)
            engine.save()

    def __next__(self) -> Piece:
        return next(self._pieces)

    def close(self) -> None:
        self._pieces.close()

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

    def __init__(self, arguments: PredictorArgument, *, model: Decoder | None = None) -> None:
        """`model` shares another predictor's weights: same model, dtype, quant_type and threads."""
        if not isinstance(arguments, PredictorArgument):
            raise PredictorError(
                f"the arguments are of type {type(arguments).__name__}; "
                "give PredictorArgument(model_name_or_path=...)"
            )
        self._arguments = arguments
        memory = None if arguments.draft_memory == "none" else arguments.draft_memory
        refuse_shared_files(
            {"trace": arguments.trace, "draft_memory": memory}, {"reference": arguments.reference}
        )
        ops = load_ops(arguments.num_threads, device=arguments.device)
        self._strategies = Strategies(arguments, ops.bit_exact)
        self._references = reference_texts(
            arguments.reference and read_text(arguments.reference, "reference", 16)
        )
        self._checkpoint = checkpoint = open_checkpoint(arguments.model_name_or_path, parse_config)
        self._tokenizer = Tokenizer.from_folder(checkpoint.folder, arguments.chat_template)
        self._end_tokens = checkpoint.end_token_ids | self._tokenizer.end_token_ids
        model = model or Decoder(checkpoint, ops, arguments.dtype, arguments.quant_type)
        vocabulary, context = model.config.vocab_size, model.config.context_length
        self._wanted_context = min(arguments.total_max_length or context, context)
        runner = ModelRunner(
            model, self._wanted_context, arguments.batch_size, arguments.block_size, arguments.kv_cache_memory
        )
        self._engine = Engine(
            runner,
            Sampler(ops, vocabulary, self._end_tokens),
            Scheduler(runner.cache, arguments.batch_size, arguments.prefill_chunk_size),
            self._strategies.speculation(Target(runner, self._tokenizer, self._end_tokens)),
        )
        self._reference_encoder = ReferenceEncoder(self._tokenizer, vocabulary)
        if arguments.trace or arguments.verbose:
            self._engine.listeners.append(Tracer(self._tokenizer, arguments.trace, arguments.verbose))

    @overload
    def predict(
        self, prompts: Iterable[Prompt], return_tokens: Literal[False] = False, **settings: Any
    ) -> list[str]: ...

    @overload
    def predict(
        self, prompts: Iterable[Prompt], return_tokens: Literal[True], **settings: Any
    ) -> tuple[list[str], list[list[int]]]: ...

    def predict(self, prompts: Iterable[Prompt], return_tokens: bool = False, **settings: Any) -> Any:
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

    def stream_predict(self, prompt: Prompt, **settings: Any) -> Stream:
        """One answer, as it is written."""
        return Stream(self._engine, self._new_job(prompt, self._resolve(settings), 0))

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
        derives one from the predictor's and its index, counted from `first_index`.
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
            resolved = [self._resolve(settings)] * len(prompts)
        elif (
            not isinstance(each, Sequence)
            or len(each) != len(prompts)
            or not all(isinstance(own, Mapping) for own in each)
        ):
            raise PredictorError(
                f"`each` must be a list with one mapping for each of the {len(prompts)} prompts"
            )
        else:
            resolved = [self._resolve({**settings, **own}) for own in each]
        return self._run(deque(enumerate(zip(prompts, resolved, strict=True), int(first_index))))

    def _run(self, todo: deque[tuple[int, tuple[Prompt, Resolved]]]) -> Generator[Generation, None, None]:
        engine = self._engine
        started: deque[Job | Generation] = deque()
        try:
            while todo or started:
                # Prompts are tokenized only as places in the batch come up.
                while (todo and len(engine.scheduler.waiting) < self._arguments.batch_size) or not started:
                    index, (prompt, settings) = todo.popleft()
                    try:
                        job = self._new_job(prompt, settings, index)
                    except PredictorError as error:
                        started.append(Generation(finish_reason="error", error=str(error)))
                    else:
                        started.append(job)
                        engine.add(job)
                result = started[0].result if isinstance(started[0], Job) else started[0]
                if result is None:
                    engine.step()
                else:
                    started.popleft()
                    yield result
        finally:
            with ExitStack() as cancels:  # all of them, even if a drafter fails as it releases one
                cancels.callback(engine.save)
                for entry in started:
                    if isinstance(entry, Job):
                        cancels.callback(engine.cancel, entry)

    def _resolve(self, settings: Settings) -> Resolved:
        own = dict(settings)
        references = reference_texts(own.pop("reference", None)) + self._references
        return self._arguments.request_settings(own), references

    def _new_job(self, prompt: Prompt, resolved: Resolved, index: int) -> Job:
        runner, (settings, references) = self._engine.runner, resolved
        encoded = self._tokenizer.encode_prompt(prompt, settings.src_length)
        tokens = list(encoded.token_ids)
        if len(tokens) >= runner.context:
            more = "raise kv_cache_memory, " if runner.context < self._wanted_context else ""
            raise PredictorError(
                f"the prompt has {len(tokens)} tokens, and the context holds {runner.context} with the "
                f"answer; {more}shorten it, or cut it with src_length"
            )
        if max(tokens) >= runner.model.config.vocab_size:
            raise PredictorError(f"the model has no token {max(tokens)}; use the tokenizer that came with it")
        seed = settings.seed
        if seed is None:
            shared = self._arguments.seed
            seed = secrets.randbits(63) if shared is None else derive(shared, index) >> 1
        request = Request(
            tokens, len(tokens), settings, seed, self._reference_encoder.encode(references, prompt)
        )
        stream = TextStream(self._tokenizer, settings.stop)
        return Job(request, index, stream, self._end_tokens, runner.context, encoded.was_cut)

    def describe(self) -> str:
        """The start-up line: the model, the ops, and the strategy, with whether it is lossy."""
        runner = self._engine.runner
        limited = " (limited by kv_cache_memory)" if runner.context < self._wanted_context else ""
        line = (
            f"{self._checkpoint.name}: {runner.model.storage}, context {runner.context}{limited}, "
            f"{runner.ops.describe()}; "
        )
        return line + self._strategies.describe()

    def answer_identity(self) -> dict[str, Any]:
        """What decides the answers, besides the prompts and their settings. `--resume` compares it."""
        arguments, runner = self._arguments, self._engine.runner
        identity: dict[str, Any] = {
            "model": self._checkpoint.fingerprint(),
            "chat_template": self._tokenizer.template_fingerprint(),
            "quant_type": arguments.quant_type,
            "dtype": None if arguments.quant_type else runner.model.dtype,
            "total_max_length": runner.context,
            **self._strategies.answer_identity(),
        }
        if self._strategies.changes_text:
            identity["reference"] = hashlib.sha256(json.dumps(self._references).encode()).hexdigest()
        return identity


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
