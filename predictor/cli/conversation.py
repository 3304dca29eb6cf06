"""The turns of `predictor chat`."""

from __future__ import annotations

import contextlib
import signal
from collections.abc import Iterator

from predictor.cli.console import murmur, say
from predictor.cli.showing import AnswerShower
from predictor.engine.job import Job
from predictor.errors import PredictorError
from predictor.predictor import Predictor, pipeline_of
from predictor.text.prompt import Messages, PromptTooLong

ANSWER_SHARE = 8  # an answer is sure of the context divided by this


class Conversation:
    def __init__(self, predictor: Predictor) -> None:
        self._pipeline = pipeline_of(predictor)
        if not self._pipeline.tokenizer.has_template:
            raise PredictorError("a chat needs a chat template, and none is in use; give --chat_template")
        self.messages: Messages = []
        self._turns = 0

    def answer(self, text: str) -> None:
        """What was written of a stopped answer stays in the conversation."""
        engine, question = self._pipeline.engine, {"role": "user", "content": text}
        job, pieces, told = self._job(question), [], 0
        with _noting_ctrl_c() as presses, AnswerShower(self._pipeline.arguments.color) as shower:
            engine.add(job)
            try:
                while not (job.has_ended or presses):
                    engine.step()
                    for part in job.asides[told:]:
                        shower.thoughts(part.text)
                    told = len(job.asides)
                    while job.pieces:
                        pieces.append(job.pieces.popleft())
                        shower.text(pieces[-1])
            finally:
                engine.cancel(job)
                engine.save()
        if job.fault:
            raise job.fault
        if pieces:
            self.messages += [
                question,
                job.result.message if job.result else {"role": "assistant", "content": "".join(pieces)},
            ]
        murmur(f"{_speed(job)}\n\n")

    def _job(self, question: dict[str, str]) -> Job:
        """When the context fills, half of the turns go at once, so that the next ones can reuse the cache."""
        pipeline, kept = self._pipeline, self.messages
        self._turns += 1
        room = min(pipeline.limits.context // ANSWER_SHARE, pipeline.arguments.max_length)
        while True:
            try:
                job = pipeline.job_from_text([*kept, question], pipeline.resolve({}), self._turns - 1)
                if job.remaining >= room or not kept:
                    break
            except PromptTooLong:
                if not kept:
                    raise
            kept = kept[len(kept) - len(kept) // 4 * 2 :]
        if dropped := (len(self.messages) - len(kept)) // 2:
            say(f"The context is full, so the model forgets the oldest {dropped} turn(s).")
        self.messages = kept
        return job


@contextlib.contextmanager
def _noting_ctrl_c() -> Iterator[list[int]]:
    """A KeyboardInterrupt within a step would empty the cache, so the step is let finish."""
    presses: list[int] = []
    usual = signal.signal(signal.SIGINT, lambda number, _: presses.append(number))
    try:
        yield presses
    finally:
        signal.signal(signal.SIGINT, usual)


def _speed(job: Job) -> str:
    stats, tokens = job.stats, job.request.output_length
    ending = "stopped: " if not job.result else "cut: " if job.result.finish_reason == "length" else ""
    rate = f", {(tokens - 1) / stats.decode_s:.1f} tokens/s" if stats.decode_s else ""
    return (
        f"[{ending}{tokens} tokens{rate}, {tokens / max(stats.steps, 1):.2f} a step; "
        f"prompt {stats.prompt_tokens} tokens, {job.reused} reused, {stats.prefill_s:.2f} s]"
    )
