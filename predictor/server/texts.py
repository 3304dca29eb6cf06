"""Text to tokens and back, in the HTTP process, so that the engine's does nothing but step."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from predictor.arguments import PredictorArgument
from predictor.errors import PredictorError
from predictor.models.loading import open_target
from predictor.server.errors import ApiError, bad_field
from predictor.server.messages import Ready
from predictor.text.loading import load_tokenizer
from predictor.text.prompt import EncodedPrompt, Messages
from predictor.text.references import ReferenceEncoder, reference_texts

MOST_CHARACTERS = 1 << 20  # of a text that no context bounds: a prediction, or one for /tokenize
TOO_LONG = "exceed_context_size_error"

RawPrompt = Sequence[str | int]  # pieces of text and token ids


class Texts:
    def __init__(self, arguments: PredictorArgument, model: Ready) -> None:
        checkpoint = open_target(arguments.model_name_or_path)
        self._chat = load_tokenizer(checkpoint, arguments.chat_template)
        self._bare = load_tokenizer(checkpoint, "none")
        self._model = model
        self.refusal_of_blocks = model.refusal_of_blocks
        self._spellings = self._bare.vocabulary()
        self._longest_token = max(map(len, self._spellings))

    def conversation(self, messages: Messages, src_length: int | None) -> EncodedPrompt:
        self._refuse_hopeless("messages", sum(len(message["content"]) for message in messages), src_length)
        with _blaming("messages"):
            return self._fitting("messages", self._chat.encode_prompt(messages, src_length))

    def raw_prompt(self, pieces: RawPrompt, src_length: int | None) -> EncodedPrompt:
        """No template is applied. If it begins with text, it gets the tokenizer's start token, if any."""
        self._refuse_hopeless("prompt", sum(len(p) for p in pieces if isinstance(p, str)), src_length)
        if len(pieces) == 1 and isinstance(pieces[0], str):
            with _blaming("prompt"):
                prompt = self._bare.encode_prompt(pieces[0], src_length)
            return self._fitting("prompt", replace(prompt, is_continued=True))
        tokens = self.encode("prompt", pieces, adds_special=True)
        if not tokens:
            raise bad_field("prompt", "is empty, so there is nothing to continue; give some text")
        kept = tokens[-src_length:] if src_length else tokens
        return self._fitting("prompt", EncodedPrompt(kept, len(kept) < len(tokens), is_continued=True))

    def prediction(self, text: str, has_crlf: bool, choices: int) -> list[list[int]]:
        refuse_long_text("prediction", len(text))
        if len(text) * choices > MOST_CHARACTERS:  # the engine indexes it for each, while the others wait
            raise bad_field(
                "prediction",
                f"has {len(text)} characters for each of {choices} choices, and the limit is "
                f"{MOST_CHARACTERS} in all; send less, or lower n",
            )
        with _blaming("prediction"):
            encoder = ReferenceEncoder(self._bare, self._model.vocabulary)
            return encoder.encode(reference_texts(text), "\r\n" * has_crlf)

    def encode(self, field: str, pieces: RawPrompt, adds_special: bool = False) -> list[int]:
        tokens: list[int] = []
        with _blaming(field):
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

    def token_bytes(self, token: int) -> bytes:
        """What the token adds to an answer: nothing, if it is special."""
        return self._bare.token_bytes(token)

    def spelt_bytes(self, token: int) -> bytes:
        return self.token_bytes(token) or "".join(self._spellings[token : token + 1]).encode()

    def require_known(self, field: str, tokens: Sequence[int]) -> None:
        for token in (min(tokens, default=0), max(tokens, default=0)):
            if not 0 <= token < self._model.vocabulary:
                raise bad_field(
                    field, f"has token {token!s:.20}, but ids run from 0 to {self._model.vocabulary - 1}"
                )

    def _refuse_hopeless(self, field: str, characters: int, src_length: int | None) -> None:
        """Spares tokenizing a text that could not fit even if it were all of the longest token."""
        if src_length is None and characters > self._model.context * self._longest_token:
            raise self._too_long(field, f"{characters} characters")

    def _fitting(self, field: str, prompt: EncodedPrompt) -> EncodedPrompt:
        if len(prompt.token_ids) >= self._model.context:
            error = self._too_long(field, f"{len(prompt.token_ids)} tokens")
            error.body["error"].update(n_prompt_tokens=len(prompt.token_ids), n_ctx=self._model.context)
            raise error
        self.require_known(field, prompt.token_ids)
        return prompt

    def _too_long(self, field: str, size: str) -> ApiError:
        room = f"the context holds {self._model.context} tokens with the answer"
        return bad_field(field, f"has {size}, and {room}; shorten it, or cut it with src_length", TOO_LONG)


def refuse_long_text(field: str, length: int) -> None:
    if length > MOST_CHARACTERS:
        raise bad_field(field, f"has a length of {length}, and the limit is {MOST_CHARACTERS}; send less")


@contextmanager
def _blaming(field: str) -> Iterator[None]:
    try:
        yield
    except PredictorError as error:
        raise ApiError(400, f"{field}: {error}", field) from None
