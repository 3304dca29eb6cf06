"""A model's tokenizer together with its chat template."""

import hashlib
import json
import logging
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import tokenizers

from predictor.checkpoints.files import one_line
from predictor.errors import PredictorError
from predictor.text.chat_template import ChatTemplate, FragmentTemplate, load_template
from predictor.text.decoding import IncrementalDecoder, TokenBytes
from predictor.text.prompt import EncodedPrompt, Messages, Prompt, as_messages, cut_conversation
from predictor.text.sentencepiece_backend import SentencePieceBackend
from predictor.text.tokenizer_files import MAX_VOCABULARY, is_library_fault, read_tokenizer

__all__ = ["EncodedPrompt", "Prompt", "Tokenizer"]

logger = logging.getLogger("predictor")


class Tokenizer:
    def __init__(
        self,
        backend: tokenizers.Tokenizer | SentencePieceBackend,
        special_tokens: Mapping[str, str],
        template: ChatTemplate | FragmentTemplate | None,
    ) -> None:
        """`special_tokens` maps names such as "eos_token" to their text."""
        backend.no_truncation()
        backend.no_padding()
        self._backend = backend
        self._special_tokens = dict(special_tokens)
        self._template = template
        named_ids = {name: backend.token_to_id(text) for name, text in special_tokens.items()}
        end_token = named_ids.get("eos_token")
        self.end_token_ids: frozenset[int] = frozenset(() if end_token is None else (end_token,))
        added = backend.get_added_tokens_decoder()
        self._silent_ids = {token for token, entry in added.items() if entry.special} | {*named_ids.values()}
        decoder = None if backend.decoder is None else json.loads(backend.decoder.__getstate__())
        self._token_bytes = TokenBytes(decoder, self._spelling)
        self._has_warned = False

    @classmethod
    def from_folder(cls, folder: Path, chat_template: str | None = None) -> "Tokenizer":
        """`chat_template` is None for the tokenizer's own, "none" for no template, or a file or folder."""
        folder = Path(folder)
        backend, special_tokens = read_tokenizer(folder)
        return cls(backend, special_tokens, load_template(folder, chat_template))

    def encode_prompt(self, prompt: Prompt, src_length: int | None = None) -> EncodedPrompt:
        """The tokens that the model is fed. `src_length` caps them, cutting the user's text on the left."""
        messages = as_messages(prompt)
        if self._template is None:
            encoded = self._encode_bare(messages, src_length)
        else:
            encoded = self._encode_chat(self._template, messages, src_length)
        if not encoded.token_ids:
            raise PredictorError("the prompt is empty, so there is nothing to continue; give some text")
        return encoded

    def encode(self, text: str) -> list[int]:
        """The text alone: no template, and no special tokens added."""
        ids: list[int] = self._tokenize(text, add_special_tokens=False).ids
        return ids

    def decode(self, ids: Iterable[int]) -> str:
        """Special tokens, and ids beyond the vocabulary, give no text."""
        decoder = self.incremental_decoder()
        return "".join(map(decoder.push, ids)) + decoder.finish()

    def incremental_decoder(self, continues: bool = False) -> IncrementalDecoder:
        return IncrementalDecoder(self._token_bytes, continues)

    def token_bytes(self, token: int) -> bytes:
        """What the token adds to an answer: nothing, if it is special."""
        return self._token_bytes[token] or b""

    def special_text(self, token: int) -> str | None:
        """How a special token is spelt, though it adds no text. None for any other token."""
        return self._backend.id_to_token(token) if token in self._silent_ids else None

    def vocabulary(self) -> list[str]:
        """Token strings by id. An id that no token has is an empty string."""
        ids = self._backend.get_vocab(with_added_tokens=True)
        if (largest := max(ids.values(), default=-1)) >= MAX_VOCABULARY:
            raise PredictorError(f"the tokenizer has the id {largest}, so it is damaged; download it again")
        strings = [""] * (largest + 1)
        for string, token in sorted(ids.items()):  # the library's order is random, and two may share an id
            strings[token] = string
        return strings

    def fingerprint(self) -> str:
        """Equal for tokenizers whose ids mean the same. Draft memories hold it, so it must never change."""
        return _digest(self.vocabulary())

    def template_fingerprint(self) -> str:
        """Equal for the same template, whichever file it came from. Resume records hold it."""
        if self._template is None:
            return _digest(None)
        return _digest([self._template.source.replace("\r\n", "\n"), self._special_tokens])

    def _encode_chat(
        self, template: ChatTemplate | FragmentTemplate, messages: Messages, limit: int | None
    ) -> EncodedPrompt:
        def encode(conversation: Messages) -> list[int]:
            return self.encode(template.render(conversation, self._special_tokens))

        def token_starts(text: str) -> list[int]:
            return [start for start, _ in self._tokenize(text, add_special_tokens=False).offsets]

        ids = encode(messages)
        if limit is None or len(ids) <= limit:
            return EncodedPrompt(ids, was_cut=False)
        return EncodedPrompt(cut_conversation(messages, limit, encode, token_starts), was_cut=True)

    def _encode_bare(self, messages: Messages, limit: int | None) -> EncodedPrompt:
        if [message["role"] for message in messages] != ["user"]:
            raise PredictorError(
                "a conversation needs a chat template, and none is in use; "
                "set chat_template to a template's file, or give the prompt as a string"
            )
        encoding = self._tokenize(messages[0]["content"], add_special_tokens=True)
        ids = encoding.ids
        if ids and ids[-1] in self.end_token_ids and encoding.special_tokens_mask[-1]:
            self._warn_of_end_token(ids)
        if limit is None or len(ids) <= limit:
            return EncodedPrompt(ids, was_cut=False)
        # The frame is what the tokenizer put around the text, such as a start token.
        text_positions = [i for i, is_frame in enumerate(encoding.special_tokens_mask) if not is_frame]
        frame = len(ids) - len(text_positions)
        if frame > limit:
            raise PredictorError(
                f"src_length is {limit}, but the tokenizer adds {frame} special tokens; raise src_length"
            )
        dropped = set(text_positions[: len(ids) - limit])
        return EncodedPrompt([token for i, token in enumerate(ids) if i not in dropped], was_cut=True)

    def _warn_of_end_token(self, ids: list[int]) -> None:
        """It stays, as in PaddleNLP and transformers, since a model may have been trained to answer it."""
        if len(ids) > 1 and not self._has_warned:  # alone, it may be a start token of the same id
            self._has_warned = True
            logger.warning(
                "the tokenizer ends each prompt with its end token (add_eos_token), so the model may begin "
                "a new text; unless it was trained that way, give a chat_template without one"
            )

    def _tokenize(self, text: str, add_special_tokens: bool) -> Any:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise PredictorError(
                f"the text holds a lone surrogate (U+{ord(text[error.start]):04X}), which is not a "
                "character; remove it, or check the text's encoding"
            ) from error
        try:
            # Unlike encode, this gives up the GIL, so a long text holds up no other thread of a server.
            return self._backend.encode_batch([text], add_special_tokens=add_special_tokens)[0]
        except BaseException as error:  # some damage to its files shows only on some texts
            if not is_library_fault(error):
                raise
            raise PredictorError(
                f"the tokenizer failed on this text ({one_line(error)}); download its files again"
            ) from error

    def _spelling(self, token: int) -> str | None:
        if token in self._silent_ids or not 0 <= token < 2**32:
            return None
        spelling: str | None = self._backend.id_to_token(token)
        return spelling


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
