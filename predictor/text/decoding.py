"""Tokens to text, one at a time.

The tokenizers library decodes whole lists, and a later token can change the text of earlier ones. So the
decoder of tokenizer.json is read here as the bytes of each token, and text is the UTF-8 of their join.
The result is the library's, except that a run of fallback bytes with an invalid one in it keeps its valid
characters, where the library turns the whole run into U+FFFD, and that an added token keeps its accents.
"""

import codecs
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from predictor.errors import PredictorError

_FALLBACK_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")

# Byte-level BPE spells a visible Latin-1 byte as itself, and the others, in order, from U+0100.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF_CHAR = {chr(byte): byte for byte in _VISIBLE} | {
    chr(0x100 + rank): byte for rank, byte in enumerate(sorted(set(range(256)) - set(_VISIBLE)))
}
_CHAR_OF_BYTE = {byte: char for char, byte in _BYTE_OF_CHAR.items()}


def spell_bytes(data: bytes) -> str:
    """As byte-level BPE spells them."""
    return data.decode("latin-1").translate(_CHAR_OF_BYTE)


def spells_broken_bytes(text: str) -> bool:
    """Whether byte-level BPE would read it as bytes that are no text, as it would "Málaga"."""
    if text.isascii() or not all(char in _BYTE_OF_CHAR for char in text):
        return False
    return "\ufffd" in bytes(_BYTE_OF_CHAR[char] for char in text).decode(errors="replace")


class TokenBytes(dict[int, bytes | None]):
    """Each token's bytes, worked out on first use. None for a token that has no text."""

    def __init__(
        self,
        decoder: Mapping[str, Any] | None,
        spelling: Callable[[int], str | None],
        literal_ids: Collection[int] = (),
    ) -> None:
        """`literal_ids` are spelt as their text, even where the others are spelt by their bytes."""
        super().__init__()
        self._spelling, self._literal_ids = spelling, literal_ids
        self._separator = "" if decoder else " "
        self._replacements: list[tuple[str, str, str]] = []  # old, new, new in a text's first token
        self._byte_level = self._byte_fallback = False
        self.strip_char, self.strip_count = " ", 0  # taken off the start of the whole text
        joined = False
        for step in _flatten(decoder):
            kind = step["type"]
            if kind == "ByteLevel" and not joined:
                self._byte_level = joined = True
            elif kind == "Fuse":
                joined = True
            elif kind == "ByteFallback" and not joined:
                self._byte_fallback = True
            elif kind == "Replace" and not joined and "String" in step["pattern"]:
                self._replacements.append((step["pattern"]["String"], step["content"], step["content"]))
            elif kind == "Metaspace" and not joined:
                at_start = " " if step.get("prepend_scheme") == "never" else ""
                self._replacements.append((step["replacement"], " ", at_start))
            elif kind == "Strip" and joined and not step["stop"] and not self.strip_count:
                self.strip_char, self.strip_count = step["content"], step["start"]
            else:
                raise PredictorError(
                    f"tokenizer.json has a {kind} decoder step that is not supported; "
                    "use a model with a byte-level BPE or SentencePiece tokenizer"
                )

    @property
    def may_lack_characters(self) -> bool:
        return not self._byte_level

    def __missing__(self, token: int) -> bytes | None:
        self[token] = self.spell(token, is_first=False)
        return self[token]

    def spell(self, token: int, is_first: bool) -> bytes | None:
        text = self._spelling(token)
        if text is None:
            return None
        for old, new, new_at_start in self._replacements:
            text = text.replace(old, new_at_start if is_first else new)
        if self._byte_fallback and (match := _FALLBACK_BYTE.fullmatch(text)):
            return bytes.fromhex(match[1])
        if (
            self._byte_level
            and token not in self._literal_ids
            and all(char in _BYTE_OF_CHAR for char in text)
        ):
            return bytes(_BYTE_OF_CHAR[char] for char in text)
        return (text if is_first else self._separator + text).encode()


class IncrementalDecoder:
    """Decodes one text. It holds back at most the three bytes of an unfinished character."""

    def __init__(self, table: TokenBytes, continues: bool = False) -> None:
        """A text that `continues` another keeps the space that a tokenizer takes off a beginning."""
        self._table = table
        self._is_first = not continues
        self._to_strip = 0 if continues else table.strip_count
        self._unfinished = b""

    def push(self, token: int) -> str:
        data = self._table.spell(token, is_first=True) if self._is_first else self._table[token]
        if data is None:
            return ""
        self._is_first = False
        data = self._unfinished + data
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._unfinished = data[used:]
        while self._to_strip and text:
            if text[0] == self._table.strip_char:
                text, self._to_strip = text[1:], self._to_strip - 1
            else:
                self._to_strip = 0
        return text

    def finish(self) -> str:
        data, self._unfinished = self._unfinished, b""
        return data.decode(errors="replace")


def _flatten(decoder: Mapping[str, Any] | None) -> Iterator[Mapping[str, Any]]:
    if decoder and decoder["type"] == "Sequence":
        for step in decoder["decoders"]:
            yield from _flatten(step)
    elif decoder:
        yield decoder
