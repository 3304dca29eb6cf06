"""A request on its way through the engine."""

from collections import deque
from collections.abc import Collection, Hashable
from typing import Literal

from predictor.engine.explaining import Account
from predictor.engine.generation import Generation, Stats, thoughts_and_calls
from predictor.engine.preambles import Preambles
from predictor.engine.scoring import PromptScores
from predictor.errors import PredictorError
from predictor.grammar.constraint import Constraint
from predictor.runtime.host_rows import advance_mirostat
from predictor.runtime.row import Row, raw_top
from predictor.state.draft import Draft
from predictor.state.long_rope import LongRope
from predictor.state.request import Request
from predictor.text.prompt import EncodedPrompt
from predictor.text.stream import TextStream
from predictor.verifiers.base import Verifier


class Piece(str):
    """A piece of streamed text."""

    drafted = False
    """Whether the token that completed it came from a draft."""


class Job:
    def __init__(
        self,
        request: Request,
        index: int,
        stream: TextStream,
        end_tokens: Collection[int],
        context: int,
        long_rope: LongRope,
        prompt: EncodedPrompt,
        caller: Hashable,
        constraint: Constraint | None = None,
    ) -> None:
        self.request = request
        self.constraint = request.masking = constraint
        self.index = index  # of its prompt, in the file or list
        self.caller = caller
        self.prompt = prompt
        self.patience: int | None = None  # for a stream: the unread pieces at which it gives up its place
        self.stats = Stats(prompt_tokens=request.prompt_length)
        self.pieces: deque[Piece] = deque()  # text that has not been streamed yet
        self.new_pieces: list[Piece] = []  # of its latest step
        self.asides = stream.asides  # its thoughts and calls so far
        self.reasoning_tokens = 0  # of its answer, up to the last that added to its thoughts
        self.result: Generation | None = None
        self.fault: PredictorError | None = None  # why it left the engine, if it failed
        self.logprobs: list[float] = []
        self.top_logprob_count = 0
        self.top_logprobs: list[list[tuple[int, float]]] = []  # for each token, if any are asked for
        self.scores: PromptScores | None = None  # if its prompt's logprobs are asked for
        self.preambles: Preambles | None = None  # if set, only what it shares with those prompts is kept
        self.preamble: int | None = None  # if known: the leading tokens that other prompts share
        self.reused = 0  # tokens of the prompt that the cache already held
        self.public_reuse = 0  # as many of those as a count that anyone can read may show
        self.matched = 0  # tokens that the cache knew, even if sliding layers had dropped them
        self.blocks: list[int] = []
        self.cached = 0  # leading tokens whose keys and values are in `blocks`
        self.is_long = long_rope.is_long(len(request.tokens))  # the kind of those keys
        self.fresh = 0  # last tokens that its next decoding step feeds: those that no pass has stored
        self.verifier: Verifier | None = None  # made from its settings when it is first needed
        self.account: Account | None = None  # of its latest step, if the engine explains
        self.lookahead = 0  # slots after its text that it must have before it is drafted for
        self.proposal: Draft | None = None  # kept while the job waits, so a drafter is asked once a position
        self._stream = stream
        self._end_tokens = () if request.settings.ignore_eos else end_tokens
        self._longest = min(request.prompt_length + request.settings.max_length, context)
        self._long_rope = long_rope
        self._is_paused = False

    @property
    def has_ended(self) -> bool:
        return self.result is not None or self.fault is not None

    @property
    def is_unread(self) -> bool:
        return self.patience is not None and len(self.pieces) >= self.patience

    @property
    def is_paused(self) -> bool:
        """It gave up its place, and needs none until its pieces have been read."""
        self._is_paused &= bool(self.pieces)
        return self._is_paused

    def fail(self, error: Exception) -> None:
        """Its first fault is the one that counts."""
        self.fault = self.fault or as_fault(error)

    def pause(self) -> None:
        # Resuming reads the whole text again, so two streams that are read in turn pause ever more rarely.
        self._is_paused, self.patience = True, 2 * (self.patience or 1)

    @property
    def stop_string(self) -> str | None:
        """The one that ended the answer, if any did."""
        return self._stream.stop_string

    @property
    def remaining(self) -> int:
        """Tokens that the answer may still gain."""
        return self._longest - len(self.request.tokens)

    @property
    def draft_room(self) -> int:
        """The most tokens that its next draft may add. The bonus token takes the answer's last place."""
        return min(self.remaining - 1, self._long_rope.reach(len(self.request.tokens)))

    @property
    def has_outgrown_keys(self) -> bool:
        """Its text has become long, and its keys are still short ones."""
        return self.is_long != self._long_rope.is_long(len(self.request.tokens))

    def start_over(self) -> None:
        """It has lost its blocks, and will read its text again."""
        self.cached, self.is_long = 0, self._long_rope.is_long(len(self.request.tokens))

    @property
    def backlog(self) -> int:
        """Tokens to feed before the job can decode.

        That is the rest of its prompt, which yields the first token. After preemption it is all but the
        fresh tokens, so that the next step is the one that it would have taken anyway.
        """
        return len(self.request.tokens) - self.fresh - self.cached

    def commit(self, token: int, row: Row, drafted: bool) -> None:
        """Adds one token. Every way to end, and what is streamed, is decided only here."""
        self.request.tokens.append(token)
        self.logprobs.append(row.raw_logprob(token))
        if self.top_logprob_count:
            self.top_logprobs.append(raw_top(row, self.top_logprob_count))
        settings = self.request.settings
        if settings.mirostat:
            advance_mirostat(self.request, row.probability(token))
        may_stop = self.request.output_length >= settings.min_length
        if token in self._end_tokens or (
            may_stop and self._stream.is_stop_token(token, settings.stop_token_ids)
        ):
            return self._finish("stop", drafted)
        told = len(self.asides)
        self._release(self._stream.push(token, may_stop), drafted)
        if len(self.asides) > told and self.asides[told].kind == "reasoning":
            self.reasoning_tokens = self.request.output_length
        if self.constraint and self.constraint.commit(token):
            self._finish("stop", drafted)
        elif self._stream.stopped or not self.remaining:
            self._finish("length", drafted)

    def _release(self, text: str, drafted: bool) -> None:
        if text:
            piece = Piece(text)
            piece.drafted = drafted
            self.pieces.append(piece)
            self.new_pieces.append(piece)

    def _finish(self, reason: Literal["stop", "length"], drafted: bool) -> None:
        self._release(self._stream.finish(), drafted)
        reasoning, tool_calls = thoughts_and_calls(self.asides)
        self.result = Generation(
            text=self._stream.text,
            reasoning=reasoning,
            tool_calls=tool_calls,
            token_ids=self.request.tokens[self.request.prompt_length :],
            logprobs=self.logprobs,
            finish_reason="stop" if self._stream.stopped else reason,
            prompt_was_cut=self.prompt.was_cut,
            stats=self.stats,
        )


def as_fault(error: Exception) -> PredictorError:
    if isinstance(error, PredictorError):
        return error
    mend = "lower batch_size, or send less" if isinstance(error, MemoryError) else "please report it"
    fault = PredictorError(f"the engine failed with {error!r:.200}; {mend}")
    fault.__cause__ = error
    return fault


class fail_on_error:
    """A context in which an error is the fault of these jobs, and of no others."""

    def __init__(self, *jobs: Job) -> None:
        self._jobs = jobs

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if not isinstance(error, Exception):
            return False
        for job in self._jobs:
            job.fail(error)
        return True
