"""Keeps the control tokens that a user or a tool spells out as text.

Their first characters are masked before the template sees them. So the control tokens in what it renders
are its own, or come from the system or the assistant.
"""

import re
import secrets
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import cached_property
from typing import Any

import tokenizers

from predictor.text.prompt import Messages
from predictor.text.sentencepiece_backend import SentencePieceBackend

Backend = tokenizers.Tokenizer | SentencePieceBackend

_TRUSTED_ROLES = ("system", "developer", "assistant")
_STAND_IN = "\ufffd"


class ControlTokens:
    def __init__(
        self,
        backend: Backend,
        tokens: Mapping[int, tokenizers.AddedToken],
        tokenize: Callable[[Backend, str], Any],
        unknown: int | None,
    ) -> None:
        """`unknown` is the token that any text may yield, for a character that the vocabulary lacks."""
        self._backend, self._tokens, self._tokenize = backend, tokens, tokenize
        self.ids = frozenset(tokens) - {unknown}
        self._texts = sorted(token.content for token in tokens.values())
        groups = defaultdict(list)
        for text in self._texts:
            groups[text[:2]].append(text)
        self._by_opening = {opening: tuple(texts) for opening, texts in groups.items()}
        self._openings = _any_of(groups)
        self._initials = _any_of({text[0] for text in self._texts})
        self._longest = max(map(len, self._texts), default=0)
        # Such a token is found in normalized text, so it has spellings that only the tokenizer knows.
        is_normalizing = getattr(backend, "normalizer", None) is not None
        self._has_other_spellings = is_normalizing and any(token.normalized for token in tokens.values())
        # Digits pass unchanged through whatever a template does to text, such as tojson or upper.
        self._secret = f"9{secrets.randbelow(10**18):018}"
        self._mask = re.compile(rf"{self._secret}(\d{{7}})")

    def masked(self, messages: Messages) -> Messages | None:
        """None if there is nothing to mask."""
        result = list(map(self._masked_message, messages))
        return None if result == messages else result

    def encode(self, rendered: str) -> list[int]:
        """The tokens of masked messages that were rendered."""
        text = self._mask.sub(lambda match: chr(int(match[1])), rendered)
        framed = self._tokenize(self._backend, self._mask.sub(_STAND_IN, rendered))
        real = [pair for pair in zip(framed.ids, framed.offsets, strict=True) if pair[0] in self.ids]
        ids: list[int] = self._tokenize(self._backend, text).ids
        if [token for token in ids if token in self._tokens] == [token for token, _ in real]:
            return ids
        pieces, done = [], 0
        for token, (start, stop) in real:
            pieces += [text[done:start], self._alias(token)]
            done = stop
        twin, own_ids = self._twin
        encoding = self._tokenize(twin, "".join([*pieces, text[done:]]))
        ids = []
        for token, spelling in zip(encoding.ids, encoding.tokens, strict=True):
            if self._backend.id_to_token(token) != spelling:
                ids.append(own_ids.get(token, token))
            elif token in self.ids:  # the vocabulary itself reaches it from text
                ids += self._by_character(spelling)
            else:
                ids.append(token)
        return ids

    def _masked_message(self, message: dict[str, Any]) -> dict[str, Any]:
        if message["role"] in _TRUSTED_ROLES:  # but a call's arguments may quote anyone
            calls = message.get("tool_calls")
            return message | {"tool_calls": self.masked_value(calls)} if calls else message
        return {
            key: self._masked_text(value, may_be_joined=True)
            if key == "content"
            else self.masked_value(value)
            for key, value in message.items()
        }

    def masked_value(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._masked_text(value)
        if isinstance(value, Mapping):
            return {self.masked_value(key): self.masked_value(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            items = map(self.masked_value, value)
            return list(items) if isinstance(value, list) else tuple(items)
        return value

    def _masked_text(self, text: str, may_be_joined: bool = False) -> str:
        starts = {*self._starts(text), *(self._unfinished(text) if may_be_joined else ())}
        pieces, done = [], 0
        for start in sorted(starts):
            pieces += [text[done:start], f"{self._secret}{ord(text[start]):07}"]
            done = start + 1
        return "".join([*pieces, text[done:]]) if pieces else text

    def _starts(self, text: str) -> Iterator[int]:
        match = self._openings.search(text)
        while match:
            start = match.start()
            if text.startswith(self._by_opening[match[0]], start):
                yield start
            match = self._openings.search(text, start + 1)
        if self._has_other_spellings:
            encoding = self._tokenize(self._backend, text)
            for token, (start, stop) in zip(encoding.ids, encoding.offsets, strict=True):
                if token in self.ids and (spelt := text[start:stop].lstrip()):
                    yield stop - len(spelt)

    def _unfinished(self, text: str) -> Iterator[int]:
        """Where the text ends in the beginning of a control token, which the next message could finish."""
        text = text.rstrip()
        for match in self._initials.finditer(text, max(0, len(text) - self._longest)):
            ending = text[match.start() :]
            at = bisect_left(self._texts, ending)
            if at < len(self._texts) and self._texts[at].startswith(ending):
                yield match.start()

    def _alias(self, token: int) -> str:
        return f"<{self._secret}:{token}>"

    @cached_property
    def _twin(self) -> tuple[Backend, dict[int, int]]:
        """A tokenizer that knows control tokens by their aliases only, and its added tokens' real ids."""
        backend, added = self._backend, self._backend.get_added_tokens_decoder()
        aliases = {token: self._alias(token) for token in self._tokens}
        if isinstance(backend, SentencePieceBackend):
            twin: Any = backend.respelt(aliases)
        else:
            twin = tokenizers.Tokenizer(backend.model)  # it is shared, not copied
            for part in ("normalizer", "pre_tokenizer"):
                if getattr(backend, part) is not None:
                    setattr(twin, part, getattr(backend, part))
            twin.add_tokens(
                [
                    tokenizers.AddedToken(aliases[token], lstrip=e.lstrip, rstrip=e.rstrip, normalized=False)
                    for token, e in self._tokens.items()
                ]
                + [entry for token, entry in added.items() if token not in aliases]
            )
        spellings = {token: entry.content for token, entry in added.items()} | aliases
        return twin, {twin.token_to_id(text): token for token, text in spellings.items()}

    def _by_character(self, spelling: str) -> list[int]:
        ids = []
        for char in spelling:
            whole = self._backend.token_to_id(char)
            in_bytes = (self._backend.token_to_id(f"<0x{byte:02X}>") for byte in char.encode())
            ids += [token for token in in_bytes if token is not None] if whole is None else [whole]
        return ids


def _any_of(texts: Collection[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len))) or "(?!)")
