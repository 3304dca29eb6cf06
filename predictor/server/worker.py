"""The work of the engine's process. Its one Python thread steps, and reports each step."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import product

from predictor.engine.job import Job, as_fault
from predictor.engine.pipeline import Pipeline
from predictor.engine.scoring import PromptScores
from predictor.ops.noise import derive
from predictor.server import messages
from predictor.server.channel import Channel, Unreadable
from predictor.server.messages import Submit, Update
from predictor.server.outbox import Outbox
from predictor.server.prediction import Prediction
from predictor.server.readiness import ready_message
from predictor.server.reporter import Entry, Reporter, withheld

IDLE_SECONDS_BEFORE_SAVING = 5.0

logger = logging.getLogger("predictor")


class Worker:
    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._engine = pipeline.engine
        self._reporter = Reporter(pipeline.engine)
        self._outbox = Outbox()
        encoder = pipeline.reference_encoder
        self._references = {
            has_crlf: encoder.encode(pipeline.references, "\r\n" * has_crlf) for has_crlf in (False, True)
        }
        self.ready = ready_message(pipeline)
        self._jobs: dict[int, Job] = {}
        self._failures: list[Update] = []  # of choices that have no job

    def run(self, channel: Channel) -> None:
        """Ends only with the channel. Any other error fails the requests that it concerns."""
        is_saved = True
        while True:
            patience = 0 if self._jobs or self._failures else None if is_saved else IDLE_SECONDS_BEFORE_SAVING
            received = channel.receive(patience)
            for message in received:
                self.handle(message)
            if self._jobs:
                is_saved = False
            elif not received:
                self.save()
                is_saved = True
            self.step(channel.send)

    def step(self, send: Callable[[messages.Report], None]) -> None:
        try:
            if self._jobs:
                self._engine.step()
            self._outbox.post(self._reporter.report(self._failures), send)
        except ConnectionError:
            raise
        except Exception as error:  # the report is lost, with what any begun choice had in it
            if self._failures and not self._jobs:  # not even a failure can be told
                raise
            lost, waiting = self._outbox.discard(), set(self._engine.scheduler.waiting)
            begun = [
                key for key, job in self._jobs.items() if key in lost or job.has_ended or job not in waiting
            ]
            self._fail(begun or list(self._jobs), withheld(error))
        else:
            self._failures = []
            self.cancel([key for key, job in self._jobs.items() if job.has_ended])

    def save(self) -> None:
        try:
            self._engine.save()
        except Exception as error:
            logger.warning("%s", as_fault(error))

    def handle(self, message: Submit | messages.Cancel | Unreadable) -> None:
        if isinstance(message, Unreadable):
            self._fail(message.keys, str(as_fault(message.error)))
        elif isinstance(message, messages.Cancel):
            self.cancel(message.keys)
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
                prompt, settings, references, key, scope=scope, caller=request.first_key, shape=request.shape
            )
            job.top_logprob_count = request.top_logprob_count
            if request.scores_prompts:
                job.scores = PromptScores(prompt.token_ids, 1, request.top_logprob_count)
            self._reporter.follow(job, Entry(key, self._engine.speculation.speculates(settings), prediction))
            self._jobs[key] = job
            self._engine.add(job)

    def _fail(self, keys: Sequence[int], fault: str) -> None:
        self._failures += [messages.failure(key, fault) for key in keys]
        self.cancel(keys)

    def cancel(self, keys: Sequence[int]) -> None:
        for key in keys:
            if job := self._jobs.pop(key, None):  # it may have ended while a cancellation was on its way
                self._reporter.forget(job)
                try:
                    self._engine.cancel(job)
                except Exception as error:  # the engine drops it when it next steps
                    logger.warning("%s", as_fault(error))
