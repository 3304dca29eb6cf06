"""What every route that generates has in common. A protocol adds its prompts and its replies' shapes."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

from predictor.arguments import MAX_TOKENS, PredictorArgument
from predictor.server.encoding import Json
from predictor.server.errors import bad_field
from predictor.server.fields import MOST_CHOICES, Fields
from predictor.server.messages import Ending, Submit, Update
from predictor.server.texts import Texts
from predictor.text.prompt import EncodedPrompt

SERVING_DEFAULTS = {"max_length": MAX_TOKENS, "min_length": 0, "cache_prompt": True}
LEAST_LOGPROB = -9999.0  # JSON has no infinity


class Exchange(ABC):
    """One request, checked and tokenized, and the writer of its reply."""

    defaults: ClassVar[Mapping[str, Any]]
    """For the settings that neither a field nor a flag gives."""
    stream_end: ClassVar[bytes] = b""

    def __init__(self, fields: Fields, arguments: PredictorArgument, texts: Texts, model_name: str) -> None:
        self.texts = texts
        self.model_name = model_name
        self.settings = fields.settings(arguments, self.defaults, texts)
        self.is_streamed = fields.switch("stream")
        self.choices_each = fields.integer("n_cmpl" if fields.get("n_cmpl") else "n", 1, 1, MOST_CHOICES)
        self.top_logprob_count: int | None = None  # None if no logprobs are wanted
        self.read_options(fields)
        self.prompts, has_crlf = self.read_prompts(fields)
        self.choice_count = len(self.prompts) * self.choices_each
        if self.choice_count > MOST_CHOICES:
            raise bad_field("n", f"asks for {self.choice_count} choices in all; the limit is {MOST_CHOICES}")
        prediction = texts.prediction(fields.prediction(), has_crlf, self.choice_count)
        self.submission = Submit(
            0,
            self.prompts,
            self.choices_each,
            self.settings,
            self.top_logprob_count or 0,
            prediction,
            has_crlf,
        )

    @abstractmethod
    def read_options(self, fields: Fields) -> None:
        """Reads the fields that only this route has."""

    def read_prompts(self, fields: Fields) -> tuple[list[EncodedPrompt], bool]:
        """The prompts, and whether any has a CRLF."""
        prompts = fields.raw_prompts()
        has_crlf = any(isinstance(piece, str) and "\r\n" in piece for pieces in prompts for piece in pieces)
        return [self.texts.raw_prompt(pieces, self.settings.src_length) for pieces in prompts], has_crlf

    @abstractmethod
    def reply(self, choices: Sequence[Update]) -> Json | list[Json]:
        """From one update for each choice, which holds all of it."""

    @abstractmethod
    def events(self, index: int, update: Update) -> Iterator[Json]:
        """What a stream says about this news of one choice."""

    def token_logprobs(self, update: Update) -> Iterator[Json]:
        """For each token, itself and the most likely ones in its place."""
        tops = update.top_logprobs or [[]] * len(update.tokens)
        return (
            self._logprob(token, logprob) | {"top_logprobs": [self._logprob(*other) for other in top]}
            for token, logprob, top in zip(update.tokens, update.logprobs, tops, strict=True)
        )

    def _logprob(self, token: int, logprob: float) -> Json:
        data = self.texts.token_bytes(token)
        text = data.decode(errors="replace")
        return {"id": token, "token": text, "bytes": list(data), "logprob": max(logprob, LEAST_LOGPROB)}


def joined(updates: Sequence[Update]) -> Update:
    """One choice's updates as one."""
    return updates[-1]._replace(
        text="".join(update.text for update in updates),
        tokens=[token for update in updates for token in update.tokens],
        logprobs=[logprob for update in updates for logprob in update.logprobs],
        top_logprobs=[top for update in updates for top in update.top_logprobs],
    )


def timings(endings: Sequence[Ending]) -> Json:
    """llama.cpp's. Choices run side by side, so their counts add up and the longest time stands."""
    stats = [ending.stats for ending in endings]
    cached = sum(ending.reused for ending in endings)
    result: Json = {"cache_n": cached}
    for phase, tokens, seconds in (
        ("prompt", sum(s.prompt_tokens for s in stats) - cached, max(s.prefill_s for s in stats)),
        ("predicted", sum(ending.token_count for ending in endings), max(s.decode_s for s in stats)),
    ):
        result[f"{phase}_n"] = tokens
        result[f"{phase}_ms"] = seconds * 1000
        result[f"{phase}_per_token_ms"] = seconds * 1000 / tokens
        result[f"{phase}_per_second"] = tokens / seconds if seconds else 0.0
    if drafted := sum(s.drafted for s in stats):
        result.update(draft_n=drafted, draft_n_accepted=sum(s.accepted for s in stats))
    return result
