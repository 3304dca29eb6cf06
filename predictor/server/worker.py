"""The work of the engine's process. Its one Python thread steps, and reports each step in one message."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import count, product
from typing import Literal

from predictor.arguments import GenerationSettings, PredictorArgument
from predictor.drafters.base import Step
from predictor.engine.job import Job, as_fault
from predictor.engine.loop import Timing
from predictor.engine.pipeline import Pipeline
from predictor.errors import PredictorError
from predictor.ops.noise import derive
from predictor.server import messages
from predictor.server.channel import Channel, Unreadable
from predictor.server.messages import Ending, Status, Submit, Update
from predictor.server.prediction import Prediction
from predictor.text.prompt import EncodedPrompt
from predictor.text.references import ReferenceEncoder

IDLE_SECONDS_BEFORE_SAVING = 5.0
_SHARED_FAULT = "a step that it shared with other requests failed; ask again, or see the server's log"

logger = logging.getLogger("predictor")


@dataclass
class Entry:
    """What the server knows of a job, beside what the engine does."""

    key: int
    speculates: bool
    prediction: Prediction | None
    reported: int = 0  # tokens
    accepted_predictions: int = 0
    rejected_predictions: int = 0


class Worker:
    def __init__(self, arguments: PredictorArgument) -> None:
        self._pipeline = pipeline = Pipeline(arguments)
        self._engine = engine = pipeline.engine
        engine.listeners.append(self._count)
        vocabulary = engine.runner.model.config.vocab_size
        encoder = ReferenceEncoder(pipeline.tokenizer, vocabulary)
        self._references = {
            has_crlf: encoder.encode(pipeline.references, "\r\n" * has_crlf) for has_crlf in (False, True)
        }
        self.ready = messages.Ready(
            pipeline.checkpoint.name,
            pipeline.describe(),
            engine.runner.context,
            vocabulary,
            engine.runner.cache.total_blocks,
            engine.speculation.speculates(pipeline.arguments),
            _refusal_of_blocks(pipeline),
            pipeline.arguments,
        )
        self._jobs: dict[int, Job] = {}
        self._entries: dict[Job, Entry] = {}
        self._slots: dict[Job, int] = {}
        self._failures: list[Update] = []  # of choices that have no job
        self._status = Status()

    def run(self, channel: Channel) -> None:
        """Ends only with the channel. Any other error fails the requests that it concerns."""
        is_saved = True
        while True:
            patience = 0 if self._jobs or self._failures else None if is_saved else IDLE_SECONDS_BEFORE_SAVING
            received = channel.receive(patience)
            for message in received:
                self._handle(message)
            if self._jobs:
                is_saved = False
            elif not received:
                self.save()
                is_saved = True
            try:
                if self._jobs:
                    self._engine.step()
                channel.send(self._report())
            except ConnectionError:
                raise
            except Exception as error:  # the report is lost, with what any begun choice had in it
                if self._failures and not self._jobs:  # not even a failure can be told
                    raise
                waiting = set(self._engine.scheduler.waiting)
                begun = [key for key, job in self._jobs.items() if job.has_ended or job not in waiting]
                self._fail(begun or list(self._jobs), self._withheld(error))
            else:
                self._failures = []
                self._drop([key for key, job in self._jobs.items() if job.has_ended])

    def save(self) -> None:
        try:
            self._engine.save()
        except Exception as error:
            logger.warning("%s", as_fault(error))

    def _handle(self, message: Submit | messages.Cancel | Unreadable) -> None:
        if isinstance(message, Unreadable):
            self._fail(message.keys, str(as_fault(message.error)))
        elif isinstance(message, messages.Cancel):
            self._drop(message.keys)
        else:
            try:
                self._add(message)
            except Exception as error:
                self._fail(message.keys, str(as_fault(error)))

    def _add(self, request: Submit) -> None:
        """Its choices get the very same prompt and references, so that each is read only once."""
        references = [*request.prediction, *self._references[request.has_crlf]]
        prediction = Prediction(request.prediction) if request.prediction else None
        scope = request.scope if request.settings.cache_prompt else None
        choices = product(request.prompts, range(request.choices_each))
        for key, (prompt, choice) in zip(request.keys, choices, strict=True):
            settings = request.settings
            if choice and settings.seed is not None:
                settings = replace(settings, seed=derive(settings.seed, choice) >> 1)
            job = self._pipeline.job_from_tokens(
                prompt, settings, references, key, scope=scope, caller=request.first_key
            )
            job.top_logprob_count = request.top_logprob_count
            self._entries[job] = Entry(key, self._engine.speculation.speculates(settings), prediction)
            self._jobs[key] = job
            self._engine.add(job)

    def _fail(self, keys: Sequence[int], fault: str) -> None:
        self._failures += [Update(key, -1, "", [], [], [], None, fault) for key in keys]
        self._drop(keys)

    def _drop(self, keys: Sequence[int]) -> None:
        for key in keys:
            if job := self._jobs.pop(key, None):  # it may have ended while a cancellation was on its way
                del self._entries[job]
                self._slots.pop(job, None)
                try:
                    self._engine.cancel(job)
                except Exception as error:  # the engine drops it when it next steps
                    logger.warning("%s", as_fault(error))

    def _withheld(self, error: Exception) -> str:
        """An error that several requests share may quote the text of any, so only the log gets it."""
        logger.warning("%s", as_fault(error))
        return _SHARED_FAULT

    def _count(self, job: Job, step: Step, _: Timing) -> None:
        status, entry = self._status, self._entries[job]
        if job.stats.steps == 1:
            status.prompt_tokens += job.request.prompt_length
            status.cached_tokens += _public_reuse(job)
        status.generated_tokens += len(step.tokens)
        status.drafted_tokens += len(step.draft)
        status.accepted_tokens += len(step.path)
        if entry.prediction:
            accepted, rejected = entry.prediction.count(step, job.request.tokens[-len(step.tokens) - 1])
            entry.accepted_predictions += accepted
            entry.rejected_predictions += rejected

    def _report(self) -> messages.Report:
        scheduler, cache, status = self._engine.scheduler, self._engine.runner.cache, self._status
        ended = [job for job in self._entries if job.has_ended]
        active = [*ended, *scheduler.running]
        self._assign_slots([job for job in active if not job.fault])  # one may fail while it waits
        updates = list(self._failures)
        for job in active:
            if job.fault or len(job.logprobs) > self._entries[job].reported:
                updates.append(self._update(job, ended))
        for job in ended:
            self._slots.pop(job, None)
        status.slots = {}
        for job, number in self._slots.items():
            entry = self._entries[job]
            status.slots[number] = messages.Slot(entry.key, entry.speculates, entry.reported, job.remaining)
        status.waiting = len(scheduler.waiting)
        status.used_blocks, status.kept_blocks = cache.total_blocks - cache.free_blocks, cache.kept_blocks
        return messages.Report(updates, status)

    def _assign_slots(self, active: list[Job]) -> None:
        """A job keeps its slot's number until it ends or is preempted."""
        slots = {job: self._slots[job] for job in active if job in self._slots}
        taken = set(slots.values())
        free = (slot for slot in count() if slot not in taken)
        self._slots = slots | {job: next(free) for job in active if job not in slots}

    def _update(self, job: Job, ended: list[Job]) -> Update:
        entry, ending = self._entries[job], None
        if fault := job.fault:
            sharers = {other.caller for other in ended if other.fault and _root(other.fault) is _root(fault)}
            return Update(
                entry.key, -1, "", [], [], [], None, self._withheld(fault) if len(sharers) > 1 else str(fault)
            )
        start, entry.reported = entry.reported, len(job.logprobs)
        text = "".join(job.pieces)
        tops = list(map(messages.packed_top, job.top_logprobs))
        job.pieces.clear()
        job.top_logprobs.clear()
        if job.result:
            cause: Literal["eos", "word", "limit"] = "word" if job.stop_string else "eos"
            ending = Ending(
                "limit" if job.result.finish_reason == "length" else cause,
                job.stop_string,
                job.stats,
                job.request.output_length,
                job.reused,
                entry.accepted_predictions,
                entry.rejected_predictions,
            )
        return Update(
            entry.key,
            self._slots[job],
            text,
            job.request.tokens[job.request.prompt_length + start :],
            job.logprobs[start:],
            tops,
            ending,
            None,
        )


def _root(fault: PredictorError) -> BaseException:
    return fault.__cause__ or fault


def _public_reuse(job: Job) -> int:
    """Anyone may store a guess without a scope, so /metrics must not show how far it matched this prompt."""
    if job.request.scope is not None:
        return job.reused
    ends = (*job.prompt.boundaries, job.request.prompt_length - 1)
    return max((end for end in ends if end <= job.reused), default=0)


def _refusal_of_blocks(pipeline: Pipeline) -> str | None:
    """Found once, so that the HTTP process can give a 400 before a stream has begun."""
    try:
        settings = GenerationSettings(decode_strategy="block_confidence")
        pipeline.job_from_tokens(EncodedPrompt([0], False), settings, (), 0)
    except PredictorError as error:
        return str(error)
    return None
