"""The engine's process. It has one Python thread, which steps, and reports each step in one message."""

import ctypes
import logging
import select
import signal
import socket
import sys
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import count, product
from typing import Any, Literal

from predictor.arguments import GenerationSettings, PredictorArgument
from predictor.drafters.base import Step
from predictor.engine.job import Job
from predictor.engine.loop import Timing
from predictor.engine.pipeline import Pipeline
from predictor.errors import PredictorError
from predictor.ops.noise import derive
from predictor.server import messages
from predictor.server.messages import Ending, Status, Submit, Update
from predictor.server.prediction import Prediction
from predictor.text.prompt import EncodedPrompt
from predictor.text.references import ReferenceEncoder

IDLE_SECONDS_BEFORE_SAVING = 5.0
_PR_SET_PDEATHSIG = 1

logger = logging.getLogger("predictor")


class Channel:
    """Sending never waits: what the socket won't take yet goes out with a later call."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self._socket = connection
        self._unframer = messages.Unframer()
        self._unsent = bytearray()

    def send(self, message: object) -> None:
        self._unsent += messages.framed(message)
        self._flush()

    def receive(self, seconds: float | None) -> list[Any]:
        """The messages that have come, or else the first within this time. Raises EOFError at the end."""
        received: list[Any] = []
        while True:
            self._flush()
            try:
                if not (data := self._socket.recv(1 << 16)):
                    raise EOFError
                received += self._unframer.feed(data)
            except BlockingIOError:
                if received or seconds == 0:
                    return received
                poll = select.poll()
                poll.register(self._socket, select.POLLIN | (select.POLLOUT if self._unsent else 0))
                if not poll.poll(seconds and seconds * 1000):
                    return received

    def _flush(self) -> None:
        if self._unsent:
            with suppress(BlockingIOError):
                del self._unsent[: self._socket.send(self._unsent)]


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
            engine.speculation.speculates(arguments),
            _refusal_of_blocks(pipeline),
        )
        self._jobs: dict[int, Job] = {}
        self._entries: dict[Job, Entry] = {}
        self._slots: dict[Job, int] = {}
        self._updates: list[Update] = []
        self._status = Status()

    def run(self, channel: Channel) -> None:
        is_saved = True
        while True:
            patience = 0 if self._jobs else None if is_saved else IDLE_SECONDS_BEFORE_SAVING
            received = channel.receive(patience)
            for message in received:
                if isinstance(message, Submit):
                    self._add(message)
                else:
                    self._cancel(message)
            if self._jobs:
                self._engine.step()
                is_saved = False
            elif not received:
                self.save()
                is_saved = True
            channel.send(self._report())

    def save(self) -> None:
        try:
            self._engine.save()
        except PredictorError as error:
            logger.warning("%s", error)

    def _add(self, request: Submit) -> None:
        references = [*request.prediction, *self._references[request.has_crlf]]
        prediction = Prediction(request.prediction) if request.prediction else None
        choices = product(request.prompts, range(request.choices_each))
        for key, (prompt, choice) in enumerate(choices, request.first_key):
            settings = request.settings
            if choice and settings.seed is not None:
                settings = replace(settings, seed=derive(settings.seed, choice) >> 1)
            try:
                job = self._pipeline.job_from_tokens(prompt, settings, references, key)
            except PredictorError as error:
                self._updates.append(Update(key, -1, "", [], [], [], None, str(error)))
                continue
            job.top_logprob_count = request.top_logprob_count
            self._jobs[key] = job
            self._entries[job] = Entry(key, self._engine.speculation.speculates(settings), prediction)
            self._engine.add(job)

    def _cancel(self, request: messages.Cancel) -> None:
        for key in request.keys:
            if job := self._jobs.pop(key, None):  # it may have ended while the message was on its way
                del self._entries[job]
                self._engine.cancel(job)

    def _count(self, job: Job, step: Step, _: Timing) -> None:
        status, entry = self._status, self._entries[job]
        if job.stats.steps == 1:
            status.prompt_tokens += job.request.prompt_length
            status.cached_tokens += job.reused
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
        self._assign_slots(active)
        updates, self._updates = self._updates, []
        for job in active:
            if job.fault or len(job.logprobs) > self._entries[job].reported:
                updates.append(self._update(job))
        for job in ended:
            del self._jobs[self._entries.pop(job).key], self._slots[job]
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

    def _update(self, job: Job) -> Update:
        entry, ending = self._entries[job], None
        start, entry.reported = entry.reported, len(job.logprobs)
        text = "".join(job.pieces)
        job.pieces.clear()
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
            job.top_logprobs[start:],
            ending,
            str(job.fault) if job.fault else None,
        )


def _refusal_of_blocks(pipeline: Pipeline) -> str | None:
    """Found once, so that the HTTP process can give a 400 before a stream has begun."""
    try:
        settings = GenerationSettings(decode_strategy="block_confidence")
        pipeline.job_from_tokens(EncodedPrompt([0], False), settings, (), 0)
    except PredictorError as error:
        return str(error)
    return None


def main(descriptor: int) -> None:
    """Serves the socket until the HTTP process closes it."""
    # A service manager signals every process at once, and the running requests must still be finished.
    # Blocked rather than ignored, since importing Paddle installs handlers.
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM, signal.SIGINT})
    if sys.platform == "linux":  # the socket's end alone would go unseen during a download or a long pass
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("predictor: warning: %(message)s"))
    logger.addHandler(handler)
    logger.propagate = False

    channel = Channel(socket.socket(fileno=descriptor))
    with suppress(EOFError, ConnectionError):
        (arguments,) = channel.receive(None)
        try:
            worker = Worker(arguments)
        except PredictorError as error:
            channel.send(messages.LoadFailed(str(error)))
            return
        channel.send(worker.ready)
        try:
            worker.run(channel)
        except (EOFError, ConnectionError):
            worker.save()
