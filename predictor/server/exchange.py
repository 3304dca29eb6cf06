"""What every route that generates has in common. A protocol adds its prompts and its replies' shapes."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

from predictor.arguments import MAX_TOKENS
from predictor.chat.path import raw
from predictor.chat.shape import Shape
from predictor.server import route_fields as declared
from predictor.server.encoding import Json, to_event
from predictor.server.errors import ApiError, bad_field
from predictor.server.fields import Fields
from predictor.server.logprobs import Aligner, News
from predictor.server.messages import Ending, Ready, Submit, Update
from predictor.server.route_fields import MOST_CHOICES, Field
from predictor.server.settings import read_settings
from predictor.server.texts import Texts
from predictor.text.prompt import EncodedPrompt

SERVING_DEFAULTS = {"max_length": MAX_TOKENS, "min_length": 0, "cache_prompt": True}
OPENAI_DEFAULTS = SERVING_DEFAULTS | {"temperature": 1.0, "top_p": 1.0}


class Exchange(ABC):
    """One request, checked and tokenized, and the writer of its reply."""

    defaults: ClassVar[Mapping[str, Any]]
    """For the settings that neither a field nor a flag nor the model gives."""
    takes: ClassVar[tuple[Field[Any], ...]] = (
        declared.STREAM,
        declared.N,
        declared.N_CMPL,
        declared.CACHE_SALT,
        declared.PREDICTION,
        declared.SAMPLERS,
        declared.DO_SAMPLE,
        declared.ADD_SPECIAL_TOKENS,
        declared.ADD_SPECIAL,
        declared.RESPONSE_FORMAT,
        declared.STRUCTURED_OUTPUTS,
        declared.ADD_GENERATION_PROMPT,
        declared.NO_ECHO,
    )
    """The fields that it reads, besides the settings."""
    stream_end: ClassVar[bytes] = b""
    translate: ClassVar[Any] = None
    """A `Translate`, for a protocol whose fields are not those of OpenAI's chat."""

    def __init__(self, fields: Fields, model: Ready, texts: Texts, scope: str | None) -> None:
        self.texts = texts
        self.model_name = model.name
        self.settings = read_settings(fields, model.arguments, self.defaults, texts)
        self.is_streamed = fields.switch(declared.STREAM)
        self.choices_each = fields.integer(declared.N_CMPL if fields.get("n_cmpl") else declared.N, 1)
        self.top_logprob_count: int | None = None  # None if no logprobs are wanted
        self.echoes = fields.switch(declared.ECHO)
        if self.echoes and declared.ECHO not in self.takes:
            raise bad_field("echo", "is only for /v1/completions; leave it out")
        self.read_options(fields)
        with fields.naming_settings():
            self.prompts, self.shape, has_crlf = self.read_prompts(fields)
            texts.check_grammar(self.shape)
        self.choice_count = len(self.prompts) * self.choices_each
        if self.choice_count > MOST_CHOICES:
            raise bad_field("n", f"asks for {self.choice_count} choices in all; the limit is {MOST_CHOICES}")
        prediction = texts.prediction(fields.prediction(), has_crlf)
        self.submission = Submit(
            0,
            self.prompts,
            self.choices_each,
            self.settings,
            self.top_logprob_count or 0,
            prediction,
            has_crlf,
            scope,
            self.shape,
            scores_prompts=self.echoes and self.top_logprob_count is not None,
        )
        self._aligners: dict[int, Aligner] = {}

    @abstractmethod
    def read_options(self, fields: Fields) -> None:
        """Reads the fields that only this route has."""

    def read_prompts(self, fields: Fields) -> tuple[list[EncodedPrompt], Shape, bool]:
        """The prompts, the shape of their answers, and whether any has a CRLF."""
        fields.refuse_chat_settings()
        prompts = fields.raw_prompts()
        has_crlf = any(isinstance(piece, str) and "\r\n" in piece for pieces in prompts for piece in pieces)
        adds_special, limit = fields.adds_special_tokens(default=True), self.settings.src_length
        encoded = [self.texts.raw_prompt(pieces, limit, adds_special) for pieces in prompts]
        return encoded, raw(encoded[0], self.settings)[1], has_crlf

    @abstractmethod
    def reply(self, choices: Sequence[News]) -> Json | list[Json]:
        """From all the news of each choice."""

    @abstractmethod
    def events(self, index: int, news: News) -> Iterator[Json]:
        """What a stream says about this news of one choice."""

    def as_event(self, data: Json) -> bytes:
        return to_event(data)

    def error_event(self, error: ApiError) -> Json:
        """The last of a stream that fails."""
        return error.body

    def news(self, index: int, update: Update) -> News:
        """What can be told of this choice, now that the update has come."""
        if self.top_logprob_count is None and not self.echoes:
            return News(update.slot, update.text, update.tokens, (), update.ending, update.asides)
        if index not in self._aligners:
            self._aligners[index] = self.aligner(index // self.choices_each, update)
        aligner = self._aligners[index]
        news = aligner.push_unaligned(update) if self.shape.is_parsed else aligner.push(update)
        return news._replace(placed=()) if self.top_logprob_count is None else news

    def aligner(self, prompt: int, first: Update) -> Aligner:
        return Aligner(self.texts, self.prompts[prompt].is_continued)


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
        result[f"{phase}_per_token_ms"] = seconds * 1000 / max(tokens, 1)
        result[f"{phase}_per_second"] = tokens / seconds if seconds else 0.0
    if drafted := sum(s.drafted for s in stats):
        result.update(draft_n=drafted, draft_n_accepted=sum(s.accepted for s in stats))
    return result
