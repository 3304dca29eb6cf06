"""A model's tokenizer together with its chat template."""

import copy
import hashlib
import json
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

from predictor.errors import PredictorError, one_line
from predictor.text.chat_template import Template, try_out
from predictor.text.control_tokens import Backend, ControlTokens
from predictor.text.decoding import IncrementalDecoder, TokenBytes
from predictor.text.prompt import EncodedPrompt, Messages, Prompt, as_messages, cut_conversation, too_long
from predictor.text.tokenizer_files import MAX_VOCABULARY, Vocabulary, is_library_fault

# Tokenizing takes about 500 bytes a token. So a text that may be too long is first counted in pieces.
_PIECE = 2**14  # characters
_CUT_SLACK = 16  # tokens that a cut between two pieces may add
_ANCHOR = "\x02"  # a character that no token joins to the next
_USUAL_CHARACTERS = 4  # of a token
_SILENT_MESSAGES = 1024  # that a template may leave out, in a conversation that fits


class _Frame(NamedTuple):
    controls: ControlTokens
    closers: frozenset[int]  # the control tokens with which the template ends a message


class Framing(NamedTuple):
    """How a conversation goes through the template."""

    variables: Mapping[str, Any] = {}
    continues: bool = False  # as in ChatTemplate.render
    # The last changes to the messages and the variables, after users' control tokens have been masked.
    arrange: Callable[[Messages, Mapping[str, Any]], tuple[Messages, Mapping[str, Any]]] | None = None


_USUAL_FRAMING = Framing()


class Tokenizer:
    def __init__(self, vocabulary: Vocabulary, template: Template | None) -> None:
        self._backend = backend = vocabulary.backend
        backend.no_truncation()
        backend.no_padding()
        self._special_tokens = dict(vocabulary.named)
        self._listed_controls = vocabulary.controls
        self._spellings = vocabulary.spellings
        self._template = template
        named_ids = {name: backend.token_to_id(text) for name, text in vocabulary.named.items()}
        end_token = named_ids.get("eos_token")
        self.end_token_ids: frozenset[int] = frozenset(() if end_token is None else (end_token,))
        added = backend.get_added_tokens_decoder()
        self._silent_ids = {token for token, entry in added.items() if entry.special} | {*named_ids.values()}
        decoder = None if backend.decoder is None else json.loads(backend.decoder.__getstate__())
        self._token_bytes = TokenBytes(decoder, self._spelling, vocabulary.literal_ids)

    @property
    def has_template(self) -> bool:
        return self._template is not None

    @property
    def template_source(self) -> str:
        return self._template.source if self._template else ""

    def render(self, messages: Messages, framing: Framing = _USUAL_FRAMING) -> str:
        """Needs a template."""
        assert self._template
        messages, variables = (framing.arrange or (lambda *same: same))(messages, framing.variables)
        return self._template.render(messages, self._special_tokens, variables, framing.continues)

    def without_template(self) -> "Tokenizer":
        """For raw prompts. It shares this one's vocabulary."""
        bare = copy.copy(self)
        bare._template = None
        return bare

    def check_template(self) -> None:
        """Refuses now what the first prompt would: a template that runs away, or drops the prompt."""
        _ = self._frame

    def encode_prompt(
        self,
        prompt: Prompt,
        src_length: int | None = None,
        *,
        context: int | None = None,
        framing: Framing = _USUAL_FRAMING,
    ) -> EncodedPrompt:
        """The tokens that the model is fed. `src_length` caps them, cutting the user's text on the left.

        A prompt far over `context` raises PromptTooLong before it is tokenized whole. One that is returned
        may still be over it, and the caller, who then has its length, refuses it.
        """
        messages = as_messages(prompt)
        if self._template is None:
            encoded = self._encode_bare(messages, src_length, context)
        else:
            encoded = self._encode_chat(framing, messages, src_length, context)
        if not encoded.token_ids:
            raise PredictorError("the prompt is empty, so there is nothing to continue; give some text")
        return encoded

    def encode(self, text: str) -> list[int]:
        """The text alone: no template, and no special tokens added."""
        ids: list[int] = _tokenize(self._backend, text).ids
        return ids

    def encode_sequel(self, text: str) -> list[int]:
        """As `encode`, for text that follows other text, and so gets no space from SentencePiece."""
        ids = self.encode(text)
        if b"".join(map(self.token_bytes, ids)) == text.encode():
            return ids
        anchor, anchored = self.encode(_ANCHOR), self.encode(_ANCHOR + text)
        return anchored[len(anchor) :] if anchored[: len(anchor)] == anchor else ids

    def decode(self, ids: Iterable[int]) -> str:
        """Special tokens, and ids beyond the vocabulary, give no text."""
        decoder = self.incremental_decoder()
        return "".join(map(decoder.push, ids)) + decoder.finish()

    def incremental_decoder(self, continues: bool = False) -> IncrementalDecoder:
        return IncrementalDecoder(self._token_bytes, continues)

    def token_bytes(self, token: int) -> bytes:
        """What the token adds to an answer: nothing, if it is special."""
        return self._token_bytes[token] or b""

    def spelt_bytes(self, token: int) -> bytes:
        """The same, but a special token is spelt out."""
        return self.token_bytes(token) or (self.special_text(token) or "").encode()

    def token_id(self, spelling: str) -> int | None:
        token: int | None = self._backend.token_to_id(spelling)
        return token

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
            strings[token] = self._spellings.get(token, string)
        return strings

    def fingerprint(self) -> str:
        """Equal for tokenizers whose ids mean the same. Draft memories hold it, so it must never change."""
        return _digest(self.vocabulary())

    def extends(self, fingerprint: object) -> bool:
        """Whether that is the fingerprint of this vocabulary, or of a start of it: ids then mean the same."""
        digest = hashlib.sha256()
        for index, spelling in enumerate(self.vocabulary()):  # as `_digest` writes a list
            digest.update(f"{', ' if index else '['}{json.dumps(spelling)}".encode())
            (whole := digest.copy()).update(b"]")
            if whole.hexdigest() == fingerprint:
                return True
        return False

    def template_fingerprint(self) -> str:
        """Equal for the same template, whichever file it came from. Resume records hold it."""
        if self._template is None:
            return _digest(None)
        return _digest([self._template.source.replace("\r\n", "\n"), self._special_tokens])

    @cached_property
    def _frame(self) -> _Frame:
        """Control tokens are those of transformers: special ones, and added ones that the template spells."""
        spelt = self.template_source if self._listed_controls is None else self._listed_controls
        tokens = {
            token: entry
            for token, entry in self._backend.get_added_tokens_decoder().items()
            if entry.content.strip() and (token in self._silent_ids or entry.content in spelt)
        }
        unknown = self._backend.token_to_id(self._special_tokens.get("unk_token", "<unk>"))
        # GPT-2's unknown token is its end token, and its vocabulary lacks no character.
        is_apart = self._token_bytes.may_lack_characters
        controls = ControlTokens(self._backend, tokens, _tokenize, unknown if is_apart else None)
        sequels = try_out(self._template, self._special_tokens) if self._template else []
        firsts = (next((t for t in self.encode(s[:_PIECE]) if t in controls.ids), None) for s in sequels)
        return _Frame(controls, frozenset(token for token in firsts if token is not None))

    def _encode_chat(
        self, framing: Framing, messages: Messages, limit: int | None, context: int | None
    ) -> EncodedPrompt:
        controls, closers = self._frame
        masked_framing = framing._replace(variables=controls.masked_value(framing.variables))

        def encode(conversation: Messages) -> list[int] | None:
            least = len(conversation) - _SILENT_MESSAGES
            if limit is not None and least > limit:
                return None
            if context is not None and least > context:
                raise too_long(f"over {context}", context)
            text = self.render(conversation, framing)
            if self._surplus(text, limit):
                return None
            self._refuse_hopeless(text, context)
            if (masked := controls.masked(conversation)) or masked_framing != framing:
                return controls.encode(self.render(masked or conversation, masked_framing))
            return self.encode(text)

        def token_starts(text: str) -> list[int]:
            skipped = max(self._surplus(text, limit), self._surplus(text, context))
            return [skipped + start for start, _ in _tokenize(self._backend, text[skipped:]).offsets]

        ids, was_cut = encode(messages), False
        if limit is not None and (ids is None or len(ids) > limit):
            ids, was_cut = cut_conversation(messages, limit, encode, token_starts), True
        # A boundary counts its closer, which no user's text can hold: a part of a message never ends in one.
        boundaries = tuple([count for count, token in enumerate(ids or (), 1) if token in closers])
        return EncodedPrompt(ids or [], was_cut, framing.continues, boundaries)

    def _encode_bare(self, messages: Messages, limit: int | None, context: int | None) -> EncodedPrompt:
        if [message["role"] for message in messages] != ["user"]:
            raise PredictorError(
                "a conversation needs a chat template, and none is in use; "
                "set chat_template to a template's file, or give the prompt as a string"
            )
        text = messages[0]["content"]
        if context is not None and (limit is None or limit >= context):
            self._refuse_hopeless(text, context)
        encoding = _tokenize(self._backend, text[self._surplus(text, limit) :], add_special_tokens=True)
        # The frame is what the tokenizer put around the text, such as a start token.
        ids, is_frame = encoding.ids, encoding.special_tokens_mask
        # add_eos_token serves training: after an end token, a model begins another text.
        # Alone, it may be a start token of the same id.
        if len(ids) > 1 and ids[-1] in self.end_token_ids and is_frame[-1]:
            ids, is_frame = ids[:-1], is_frame[:-1]
        if limit is None or len(ids) <= limit:
            return EncodedPrompt(ids, was_cut=False)
        if (frame := sum(is_frame)) > limit:
            raise PredictorError(
                f"src_length is {limit}, but the tokenizer adds {frame} special tokens; raise src_length"
            )
        dropped = set([i for i, framing in enumerate(is_frame) if not framing][: len(ids) - limit])
        return EncodedPrompt([token for i, token in enumerate(ids) if i not in dropped], was_cut=True)

    def _surplus(self, text: str, most: int | None) -> int:
        """How many leading characters can go, with over `most` tokens left. 0 unless the text is long."""
        if most is None or len(text) <= _USUAL_CHARACTERS * most + _PIECE:
            return 0
        count = 0
        for start in range(len(text) - _PIECE, 0, -_PIECE):
            count += len(self.encode(text[start : start + _PIECE])) - _CUT_SLACK
            if count > most:
                return start
        return 0

    def _refuse_hopeless(self, text: str, context: int | None) -> None:
        if context is not None and self._surplus(text, context):
            raise too_long(f"over {context}", context)

    def _spelling(self, token: int) -> str | None:
        if token in self._silent_ids or not 0 <= token < 2**32:
            return None
        spelling: str | None = self._backend.id_to_token(token)
        return spelling


def _tokenize(backend: Backend, text: str, add_special_tokens: bool = False) -> Any:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise PredictorError(
            f"the text holds a lone surrogate (U+{ord(text[error.start]):04X}), which is not a "
            "character; remove it, or check the text's encoding"
        ) from error
    try:
        # Unlike encode, this gives up the GIL, so a long text holds up no other thread of a server.
        return backend.encode_batch([text], add_special_tokens=add_special_tokens)[0]
    except BaseException as error:  # some damage to its files shows only on some texts
        if not is_library_fault(error):
            raise
        raise PredictorError(
            f"the tokenizer failed on this text ({one_line(error)}); download its files again"
        ) from error


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
