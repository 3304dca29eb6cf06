"""References: texts that an answer will probably resemble."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import islice
from typing import TYPE_CHECKING, Any, TypeVar
from weakref import WeakValueDictionary

from predictor.errors import PredictorError
from predictor.options.kinds import is_unicode

if TYPE_CHECKING:  # a data file is checked before the tokenizer's library loads
    from predictor.text.prompt import Prompt
    from predictor.text.tokenizer import Tokenizer

MOST_CHARACTERS = 16 << 20  # of one request's references together
# The tokenizer's library takes hundreds of bytes a token. A cut within a word costs a draft at most.
_PIECE_CHARACTERS = 1 << 17
# Beside the latest request's references, the recently used ones are kept up to both of these.
KEPT_TOKENS, KEPT_REFERENCES = 2 << 20, 4096

T = TypeVar("T")
Spelling = tuple[str, bool]  # a text, and whether its lines are to end with CRLF


def reference_texts(value: object) -> tuple[str, ...]:
    """A string, a list of strings or None, without the blank ones. No text is copied."""
    texts = [] if value is None else [value] if isinstance(value, str) else value
    if not isinstance(texts, list | tuple) or not all(isinstance(text, str | None) for text in texts):
        raise PredictorError("reference must be a string or a list of strings")
    kept = [text for text in texts if text and not text.isspace()]
    if sum(map(len, kept)) > MOST_CHARACTERS:
        raise PredictorError(
            f"reference is over the limit of {MOST_CHARACTERS} characters; give only the relevant part"
        )
    if not all(map(is_unicode, kept)):
        raise PredictorError("reference holds half of a surrogate pair, such as a cut emoji; remove it")
    return tuple(kept)


class Reference(list[int]):
    """A reference's tokens, which never change. What drafters build from them lives as long as they do."""

    def __init__(self, tokens: Iterable[int] = ()) -> None:
        super().__init__(tokens)
        self.indexes: dict[Hashable, dict[tuple[int, ...], Any]] = {}


def shared_index(texts: Sequence[Sequence[int]], kind: Hashable, build: Callable[[], T]) -> T:
    """An index of `texts`, built once for all requests that hold these very objects.

    So no request is served by a text that it was not given, whatever its scope. A text is in one index of a
    `kind` at a time, which bounds the indexes by the texts. An index must not refer to them.
    """
    slots = [text.indexes if isinstance(text, Reference) else {} for text in texts]
    key, boxes = tuple(map(id, texts)), [slot.get(kind, {}) for slot in slots]
    if key not in boxes[0] or any(box is not boxes[0] for box in boxes):  # an id may have been reused
        for box in boxes:
            box.clear()
        boxes[0] = {key: build()}
        for slot in slots:
            slot[kind] = boxes[0]
    index: T = boxes[0][key]
    return index


class ReferenceEncoder:
    """Gives equal texts one `Reference`, so it must serve one scope only."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: int) -> None:
        self._tokenizer = tokenizer
        self._vocabulary = vocabulary
        self._alive: WeakValueDictionary[Spelling, Reference] = WeakValueDictionary()  # here, or in a request
        self._recent: OrderedDict[Spelling, Reference] = OrderedDict()

    def encode(self, texts: Sequence[str], prompt: Prompt) -> list[list[int]]:
        if not texts:
            return []
        # A model tends to answer a prompt that has CRLF in kind, but not always; so both spellings are kept.
        contents = (
            [prompt] if isinstance(prompt, str) else [str(message.get("content")) for message in prompt]
        )
        spellings = [(text, False) for text in texts]
        if any("\r\n" in content for content in contents):
            spellings[:0] = [(text, "\n" in text) for text in texts]
        references: list[list[int]] = [self._reference(spelling) for spelling in dict.fromkeys(spellings)]
        self._forget_oldest(len(self._recent) - len(references))
        return references

    def _reference(self, spelling: Spelling) -> Reference:
        if (reference := self._alive.get(spelling)) is None:
            reference = self._alive[spelling] = self._tokenize(*spelling)
        self._recent[spelling] = reference
        self._recent.move_to_end(spelling)
        return reference

    def _forget_oldest(self, count: int) -> None:
        """Trims the `count` least recent. The longest is not counted, so that one of any length can stay."""
        lengths = [len(reference) for reference in islice(self._recent.values(), count)]
        tokens = sum(lengths) - max(lengths, default=0)
        for length in lengths:
            if tokens <= KEPT_TOKENS and count <= KEPT_REFERENCES:
                break
            self._recent.popitem(last=False)
            tokens, count = tokens - length, count - 1

    def _tokenize(self, text: str, has_crlf: bool) -> Reference:
        text = text.removeprefix("\ufeff").replace("\r\n", "\n")
        text = text.replace("\n", "\r\n") if has_crlf else text
        pieces = (text[start : start + _PIECE_CHARACTERS] for start in range(0, len(text), _PIECE_CHARACTERS))
        return Reference(
            token for piece in pieces for token in self._tokenizer.encode(piece) if token < self._vocabulary
        )
