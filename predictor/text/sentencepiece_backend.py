"""A SentencePiece model behind the part of `tokenizers.Tokenizer` that we use.

The library itself does the encoding: a conversion to merges breaks ties between pieces differently.
"""

import copy
import importlib
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers

from predictor.checkpoints import files
from predictor.errors import PredictorError
from predictor.installation import extra_command
from predictor.text.added_tokens import Added, TokenSettings
from predictor.text.backend_parts import SPACE, sentencepiece_decoder

# Protobuf merges what is appended to a message. This sets normalizer_spec.add_dummy_prefix to false.
_NO_DUMMY_PREFIX = b"\x1a\x02\x18\x00"


class Encoding(NamedTuple):
    ids: list[int]
    offsets: list[tuple[int, int]]  # in characters
    special_tokens_mask: list[int]  # 1 for the tokens around the text
    pieces: Sequence[str]  # the whole vocabulary

    @property
    def tokens(self) -> list[str]:
        return [self.pieces[token] for token in self.ids]


class SentencePieceBackend:
    def __init__(
        self,
        path: Path,
        settings: TokenSettings,
        added: Sequence[Added],
        before: Sequence[str],
        after: Sequence[str],
        strips: bool,
    ) -> None:
        """`before` and `after` are the tokens that frame a text which has no chat template.

        With `strips`, a token stored without flags takes the whitespace on both sides, as in PaddleNLP.
        """
        changes = _NO_DUMMY_PREFIX if settings.values.get("add_prefix_space") is False else b""
        self._model = self._later_model = model = _load(path, changes)
        self._strips = strips
        self._pieces: list[str] = model.id_to_piece(list(range(model.get_piece_size())))
        self._ids = {piece: token for token, piece in enumerate(self._pieces)}
        for token in added:
            if token.text not in self._ids:
                self._ids[token.text] = len(self._pieces)
                self._pieces.append(token.text)
            if token.id not in (None, self._ids[token.text]):
                raise settings.misnumbered(token, self._ids[token.text])
        self._added = {token.text: token for token in added}
        self._added_pattern = _longest_of(self._added)
        self._before, self._after = ([self._ids[text] for text in texts] for texts in (before, after))
        if settings.values.get("legacy") is False:  # then only the text's very start gets a space
            self._later_model = _load(path, _NO_DUMMY_PREFIX)
        self.decoder = sentencepiece_decoder(model.normalize("a").startswith(SPACE))

    def respelt(self, aliases: Mapping[int, str]) -> "SentencePieceBackend":
        """A copy that finds these added tokens by their aliases only, and gives them new ids."""
        twin = copy.copy(self)
        twin._pieces = [*self._pieces, *aliases.values()]
        twin._ids = self._ids | {
            text: token for token, text in enumerate(aliases.values(), len(self._pieces))
        }
        twin._added = {aliases.get(self._ids[text], text): token for text, token in self._added.items()}
        twin._added_pattern = _longest_of(twin._added)
        return twin

    def encode_batch(self, texts: Sequence[str], add_special_tokens: bool) -> list[Encoding]:
        return [self._encode(text, add_special_tokens) for text in texts]

    def _encode(self, text: str, add_special_tokens: bool) -> Encoding:
        before, after = (self._before, self._after) if add_special_tokens else ([], [])
        tokens = list(self._tokens(text))
        return Encoding(
            [*before, *(token for token, _ in tokens), *after],
            [(0, 0)] * len(before) + [span for _, span in tokens] + [(0, 0)] * len(after),
            [1] * len(before) + [0] * len(tokens) + [1] * len(after),
            self._pieces,
        )

    def token_to_id(self, text: str) -> int | None:
        return self._ids.get(text)

    def id_to_token(self, token: int) -> str | None:
        return self._pieces[token] if token < len(self._pieces) else None

    def get_vocab(self, with_added_tokens: bool = True) -> dict[str, int]:
        return dict(self._ids)

    def get_added_tokens_decoder(self) -> dict[int, tokenizers.AddedToken]:
        """Control pieces count as special, since they have no text."""
        controls = filter(self._model.is_control, range(self._model.get_piece_size()))
        tokens = {self._ids[text]: token.for_tokenizers() for text, token in self._added.items()}
        return tokens | {
            token: tokenizers.AddedToken(self._pieces[token], special=True) for token in controls
        }

    def no_truncation(self) -> None:
        """It has none."""

    def no_padding(self) -> None:
        """It has none."""

    def _tokens(self, text: str) -> Iterator[tuple[int, tuple[int, int]]]:
        start, strips_right = 0, False
        for match in self._added_pattern.finditer(text):
            flags = self._added[match[0]].flags
            yield from self._span(text, start, match.start(), strips_right, flags.get("lstrip", self._strips))
            yield self._ids[match[0]], match.span()
            start, strips_right = match.end(), flags.get("rstrip", self._strips)
        yield from self._span(text, start, len(text), strips_right, False)

    def _span(
        self, text: str, start: int, stop: int, strip_start: bool, strip_end: bool
    ) -> Iterator[tuple[int, tuple[int, int]]]:
        model = self._later_model if start else self._model
        part = text[start:stop].lstrip() if strip_start else text[start:stop]
        start = stop - len(part)
        encoded = model.encode(part.rstrip() if strip_end else part, out_type="offset_mapping")
        for token, (begin, end) in zip(encoded["ids"], encoded["offsets"], strict=True):
            yield token, (start + begin, start + end)


def _longest_of(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


def _load(path: Path, changes: bytes) -> Any:
    try:
        sentencepiece = importlib.import_module("sentencepiece")
        if [int(part) for part in re.findall(r"\d+", sentencepiece.__version__)] < [0, 2, 3]:
            raise ImportError("it gives no offsets")
    except ImportError as error:
        raise PredictorError(
            f"{path} needs the sentencepiece package, 0.2.3 or later; run {extra_command('sentencepiece')}"
        ) from error
    model, data = sentencepiece.SentencePieceProcessor(), files.read_bytes(path)
    try:
        model.load_from_serialized_proto(data + changes)
    except (RuntimeError, OSError, ValueError) as error:
        raise PredictorError(
            f"{path} is truncated, damaged or not a SentencePiece model; download it again"
        ) from error
    return model
