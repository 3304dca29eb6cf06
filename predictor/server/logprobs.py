"""Lines an answer's tokens up with its text, and writes their logprobs."""

import codecs
from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import NamedTuple

from predictor.server.encoding import Json
from predictor.server.messages import Ending, Update, unpacked_top
from predictor.server.texts import Texts
from predictor.text.stream import Part

LEAST_LOGPROB = -9999.0  # JSON has no infinity


class Placed(NamedTuple):
    """A token of an answer, or of a prompt that is echoed."""

    token: int
    logprob: float | None  # a prompt's first has none
    top: bytes  # the most likely tokens in its place, packed
    data: bytes  # what it adds to the text
    offset: int  # of the character that its first byte belongs to
    end: int | None  # characters up to its end; None if that is within one


class News(NamedTuple):
    """Of one choice. If logprobs are wanted, `placed` spell `text`."""

    slot: int
    text: str
    tokens: Sequence[int]
    placed: Sequence[Placed]
    ending: Ending | None
    asides: Sequence[Part] = ()


class Aligner:
    """The engine holds text back for a stop string or half a character. This holds its tokens back too."""

    def __init__(self, texts: Texts, is_continued: bool) -> None:
        self._texts = texts
        self._decoder = texts.decoder(is_continued)
        self._unfinished = b""
        self._decoded = 0  # characters of all the tokens so far
        self._given = 0  # characters passed on
        self._text = ""
        self._held: list[Placed] = []

    def echo(self, prompt: Sequence[int], scores: Sequence[tuple[float, bytes]], unwritten: int) -> None:
        """Puts the prompt first. Its special tokens are spelt out, but for that many that it was given."""
        for index, token in enumerate(prompt):
            logprob, top = scores[index - 1] if index and scores else (None, b"")
            placed, text = self._place(token, logprob, top, spells_special=index >= unwritten)
            self._held.append(placed)
            self._text += text

    def push_unaligned(self, update: Update) -> News:
        """For an answer whose tokens also spell thoughts or calls."""
        return News(
            update.slot, update.text, update.tokens, self._all_placed(update), update.ending, update.asides
        )

    def _all_placed(self, update: Update) -> list[Placed]:
        tops = update.top_logprobs or [b""] * len(update.tokens)
        return [placed for placed, _ in map(self._place, update.tokens, update.logprobs, tops)]

    def push(self, update: Update) -> News:
        self._held += self._all_placed(update)
        self._text += update.text
        held, known = self._held, self._given + len(self._text)
        if update.ending:
            placed = [self._clipped(one, known) for one in held]
            if update.ending.cause == "word":  # the stop string's tokens are no part of the text
                placed = placed[: len(list(takewhile(lambda o: o.offset < known or not o.data, held)))]
            return News(update.slot, self._text, [one.token for one in held], placed, update.ending)
        count, end = 0, self._given
        for number, one in enumerate(held, 1):
            if one.end is not None and one.end <= known:
                count, end = number, one.end
        text, self._text = self._text[: end - self._given], self._text[end - self._given :]
        self._given, self._held = end, held[count:]
        return News(update.slot, text, [one.token for one in held[:count]], held[:count], None)

    def _place(
        self, token: int, logprob: float | None, top: bytes, spells_special: bool = False
    ) -> tuple[Placed, str]:
        data, text = self._texts.token_bytes(token), self._decoder.push(token)
        if spells_special and not data:
            data, text = self._texts.spelt_bytes(token), self._decoder.finish() + self._texts.spelling(token)
        offset = self._decoded
        if data:  # bytes before it that it does not go on from have become one U+FFFD
            offset += len((self._unfinished + data[:1]).decode(errors="replace")) - 1
        joined = self._unfinished + data
        plain, used = codecs.utf_8_decode(joined, "replace", False)
        self._unfinished = joined[used:]
        self._decoded += len(text)
        data = data[len(plain) - len(text) :]  # a tokenizer may take a space off the answer's beginning
        return Placed(token, logprob, top, data, offset, None if self._unfinished else self._decoded), text

    def _clipped(self, one: Placed, length: int) -> Placed:
        """Without what lies beyond the text's end."""
        if one.offset >= length:
            return one._replace(data=b"", offset=length)
        starts = [index for index, byte in enumerate(one.data) if not index or byte & 0xC0 != 0x80]
        kept = length - one.offset
        return one._replace(data=one.data[: starts[kept]]) if kept < len(starts) else one


def entries(placed: Sequence[Placed], texts: Texts) -> Iterator[Json]:
    """For each token, itself and the most likely ones in its place, as in a chat and in llama.cpp."""
    for one in placed:
        top = [
            _entry(token, logprob, texts.spelt_bytes(token), texts.token_bytes(token))
            for token, logprob in unpacked_top(one.top)
        ]
        yield _entry(one.token, one.logprob, one.data, one.data) | {"top_logprobs": top}


def columns(placed: Sequence[Placed], texts: Texts) -> Json:
    """As in OpenAI's /v1/completions, where a token's text is a key."""

    def name(token: int, data: bytes = b"") -> str:
        return _distinct_text(data or texts.spelt_bytes(token)) or f"token_id:{token}"

    def top(one: Placed) -> dict[str, float] | None:
        if one.logprob is None:
            return None
        own, logprobs = name(one.token, one.data), {}
        for token, logprob in [*unpacked_top(one.top), (one.token, one.logprob)]:
            key = own if token == one.token else name(token)
            if token != one.token and (key == own or key in logprobs):  # such as "a" and its fallback byte
                key = f"token_id:{token}"
            logprobs[key] = max(logprob, LEAST_LOGPROB)
        return logprobs

    return {
        "tokens": (name(one.token, one.data) for one in placed),
        "token_logprobs": (_finite(one.logprob) for one in placed),
        "top_logprobs": map(top, placed),
        "text_offset": (one.offset for one in placed),
    }


def _entry(token: int, logprob: float | None, spelling: bytes, data: bytes) -> Json:
    text = spelling.decode(errors="replace")
    return {"id": token, "token": text, "bytes": list(data), "logprob": _finite(logprob)}


def _finite(logprob: float | None) -> float | None:
    return None if logprob is None else max(logprob, LEAST_LOGPROB)


def _distinct_text(data: bytes) -> str:
    """Parts of characters are spelt as bytes, as OpenAI does, so that they differ as keys."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
