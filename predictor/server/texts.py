"""Text to tokens and back, in the HTTP process, so that the engine's does nothing but step."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from predictor.arguments import GenerationSettings, PredictorArgument, with_model_defaults
from predictor.chat.path import Chat
from predictor.chat.shape import Shape
from predictor.errors import BadSetting, PredictorError
from predictor.grammar.compiler import Compiler
from predictor.model_loader.opening import OpenedModel, open_model
from predictor.server.errors import TOO_LONG, ApiError, bad_field
from predictor.server.messages import Ready
from predictor.text.decoding import IncrementalDecoder
from predictor.text.prompt import EncodedPrompt, Messages, ModelLimits, PromptTooLong, UnknownToken, too_long
from predictor.text.references import ReferenceEncoder, reference_texts

MOST_CHARACTERS = 1 << 20  # of a text that no context bounds: a prediction, or one for /tokenize
_MARGIN = 256  # tokens

RawPrompt = Sequence[str | int]  # pieces of text and token ids


class Texts:
    def __init__(
        self, model: Ready, opened: OpenedModel | None = None, compiler: Compiler | None = None
    ) -> None:
        """`opened` and `compiler` are the engine's own, if it is in this process."""
        opened = opened or open_model(model.arguments)
        self._chat, self._bare = Chat(opened.tokenizer), opened.tokenizer.without_template()
        self._lacks_template = not opened.tokenizer.has_template and model.arguments.chat_template != "none"
        self._limits = ModelLimits(model.context, model.vocabulary)
        self.context, self.arguments = model.context, model.arguments
        self._settings_of_model = opened.sampling.keys()
        self.refusals = model.refusals
        self._spellings = self._bare.vocabulary()
        self._longest_token = max(map(len, self._spellings))
        self.markers = set(map(self.spelling, self._chat.dialect.stand_ins))
        self._compiler = compiler or self._chat.compiler(model.vocabulary, opened.end_tokens)

    def with_defaults(self, arguments: PredictorArgument, defaults: Mapping[str, Any]) -> PredictorArgument:
        """A protocol's `defaults` yield to the user's flags, and to the model's own settings."""
        left = {name: value for name, value in defaults.items() if name not in self._settings_of_model}
        return with_model_defaults(arguments, left)

    def conversation(
        self, field: str, messages: Messages, settings: GenerationSettings
    ) -> tuple[EncodedPrompt, Shape]:
        characters = sum(len(message["content"]) for message in messages)
        self._refuse_hopeless(field, characters, settings.src_length)
        prompt, shape = self._templated(field, messages, settings, self.context)
        return self._fitting(field, prompt), shape

    def conversation_tokens(self, messages: Messages, settings: GenerationSettings) -> list[int]:
        """Whether or not they fit the context."""
        return self._templated("messages", messages, replace(settings, src_length=None), None)[0].token_ids

    def check_grammar(self, shape: Shape) -> None:
        """Raises BadSetting now, as the engine's error would be a 500, and come after a stream's headers.

        The engine compiles it again, since a matcher can't be sent to another process.
        """
        if shape.grammar:
            self._compiler.constraint(shape.grammar)

    def raw_prompt(self, pieces: RawPrompt, src_length: int | None, adds_special: bool) -> EncodedPrompt:
        """No template is applied. `adds_special` is as in `encode`."""
        self._refuse_hopeless("prompt", sum(len(p) for p in pieces if isinstance(p, str)), src_length)
        if adds_special and len(pieces) == 1 and isinstance(pieces[0], str):
            with self._blaming("prompt"):
                prompt = self._bare.encode_prompt(pieces[0], src_length, context=self.context)
            return self._fitting("prompt", replace(prompt, is_continued=True))
        tokens = self.encode(
            "prompt", self._end_of(pieces, src_length) if src_length else pieces, adds_special
        )
        if not tokens:
            raise bad_field("prompt", "is empty, so there is nothing to continue; give some text")
        kept = tokens[-src_length:] if src_length else tokens
        return self._fitting("prompt", EncodedPrompt(kept, len(kept) < len(tokens), is_continued=True))

    def has_frame(self) -> bool:
        """Whether the tokenizer puts special tokens around a text."""
        return self.encode("prompt", ["a"], adds_special=True) != self.encode("prompt", ["a"])

    def prediction(self, text: str, has_crlf: bool) -> list[list[int]]:
        refuse_long_text("prediction", len(text))
        with self._blaming("prediction"):
            encoder = ReferenceEncoder(self._bare, self._limits.vocabulary)
            return encoder.encode(reference_texts(text), "\r\n" * has_crlf)

    def encode(self, field: str, pieces: RawPrompt, adds_special: bool = False) -> list[int]:
        """With `adds_special`, text at the beginning gets the tokenizer's start token, if any."""
        tokens: list[int] = []
        with self._blaming(field):
            for index, piece in enumerate(pieces):
                if isinstance(piece, int):
                    tokens.append(piece)
                elif adds_special and piece and not index:
                    tokens += self._bare.encode_prompt(piece).token_ids
                else:
                    tokens += self._bare.encode(piece)
        self.require_known(field, tokens)
        return tokens

    def decode(self, tokens: Sequence[int]) -> str:
        """Special tokens are spelt out."""
        return b"".join(map(self.spelt_bytes, tokens)).decode(errors="replace")

    def decoder(self, continues: bool) -> IncrementalDecoder:
        return self._bare.incremental_decoder(continues)

    def spelling(self, token: int) -> str:
        """As in the vocabulary."""
        return "".join(self._spellings[token : token + 1])

    def token_bytes(self, token: int) -> bytes:
        """What the token adds to an answer: nothing, if it is special."""
        return self._bare.token_bytes(token)

    def spelt_bytes(self, token: int) -> bytes:
        return self.token_bytes(token) or self.spelling(token).encode()

    def require_known(self, field: str, tokens: Collection[int]) -> None:
        with self._blaming(field):
            self._limits.require_known(tokens)

    def _templated(
        self, field: str, messages: Messages, settings: GenerationSettings, context: int | None
    ) -> tuple[EncodedPrompt, Shape]:
        if self._lacks_template:
            raise bad_field(
                field,
                "can't be read without a chat template, and this model has none; start the server with "
                "--chat_template, or send a prompt to /v1/completions",
            )
        with self._blaming(field):
            return self._chat.prepare(messages, settings, context)

    def _end_of(self, pieces: RawPrompt, tokens: int) -> RawPrompt:
        """Enough that its last `tokens` tokens lie far from where it was cut."""
        kept: list[str | int] = []
        room = (min(tokens, self.context) + _MARGIN) * self._longest_token
        for piece in reversed(pieces):
            kept.append(piece[-room:] if isinstance(piece, str) else piece)
            room -= len(piece) if isinstance(piece, str) else self._longest_token
            if room <= 0:
                break
        return kept[::-1]

    def _refuse_hopeless(self, field: str, characters: int, src_length: int | None) -> None:
        """Spares tokenizing a text that could not fit even if it were all of the longest token."""
        is_cut_to_fit = src_length is not None and src_length < self.context
        if not is_cut_to_fit and characters > self.context * self._longest_token:
            raise self._refusal(field, too_long(f"over {self.context}", self.context))

    def _fitting(self, field: str, prompt: EncodedPrompt) -> EncodedPrompt:
        with self._blaming(field):
            self._limits.require_fit(prompt)
        return prompt

    @contextmanager
    def _blaming(self, field: str) -> Iterator[None]:
        try:
            yield
        except BadSetting:  # these name their own settings
            raise
        except PredictorError as error:
            raise self._refusal(field, error) from None

    def _refusal(self, field: str, error: PredictorError) -> ApiError:
        if isinstance(error, UnknownToken):
            last = self._limits.vocabulary - 1
            return bad_field(field, f"has token {error.token!s:.20}, but ids run from 0 to {last}")
        if not isinstance(error, PromptTooLong):
            return ApiError(400, f"{field}: {error}", field)
        refusal = ApiError(400, f"{field}: {error}", field, TOO_LONG)
        if error.size is not None:
            refusal.body["error"].update(n_prompt_tokens=error.size, n_ctx=self.context)
        return refusal


def refuse_long_text(field: str, length: int) -> None:
    if length > MOST_CHARACTERS:
        raise bad_field(field, f"has a length of {length}, and the limit is {MOST_CHARACTERS}; send less")
