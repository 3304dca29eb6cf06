"""Parts an answer into thoughts, text and tool calls as its tokens arrive.

Calls are written under a grammar, so nothing that has been passed on ever has to be taken back.
"""

import json
import re
import secrets
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any, TypeVar

from predictor.chat.dialect import (
    PARAMETER,
    PARAMETER_END,
    PARAMETER_NAME_END,
    RESPONSE,
    RESPONSE_END,
    CallFormat,
)
from predictor.chat.shape import GAP, Shape
from predictor.text.stream import Part, TextStream
from predictor.text.tokenizer import Tokenizer

T = TypeVar("T")
Reading = Generator[None, None, T]  # yields when it needs more text

_JSON_MARK = re.compile(r'\\.?|["{}]', re.DOTALL)


class ParsedStream(TextStream):
    """Stop strings count only in the text."""

    def __init__(self, tokenizer: Tokenizer, stop: Sequence[str], continues: bool, shape: Shape) -> None:
        super().__init__(tokenizer, stop, continues)
        self._shape = shape
        self._parser = Parser(shape, tokenizer)

    @property
    def is_aside(self) -> bool:
        return self._parser.is_aside

    def push(self, token: int, may_stop: bool = True) -> str:
        text = super().push(token, may_stop)
        if (
            self._held and self.is_aside and not self.stopped
        ):  # calls have begun, so no text can complete a stop
            text += self._release("", is_last=True)
        return text

    def _decode(self, token: int) -> str:
        stand_in = self._shape.stand_ins.get(token)
        return self._route(self._decoder.finish() + stand_in if stand_in else self._decoder.push(token))

    def _decode_rest(self) -> str:
        return self._route(self._decoder.finish(), is_last=True)

    def _route(self, text: str, is_last: bool = False) -> str:
        parts = self._parser.push(text, is_last)
        self.asides += [part for part in parts if part.kind != "content"]
        return "".join(part.text for part in parts if part.kind == "content")


class Parser:
    def __init__(self, shape: Shape, tokenizer: Tokenizer) -> None:
        self._shape = shape
        # A marker that is out of place is just its token's text.
        self._texts = {
            ord(one): tokenizer.token_bytes(token).decode() for token, one in shape.stand_ins.items()
        }
        self._unread, self._has_ended = "", False
        self._parts: list[Part] = []
        self.is_aside = False  # it is within thoughts or calls
        self._reading = self._answer()

    def push(self, text: str, is_last: bool = False) -> list[Part]:
        self._unread += text
        self._has_ended, self._parts = is_last, []
        next(self._reading, None)
        return self._parts

    def _answer(self) -> Reading[None]:
        shape, calls, closers = self._shape, self._shape.calls, []
        if shape.thinking and (yield from self._take(shape.thinking[0])):
            self.is_aside = True
            yield from self._skip_line_ends()
            yield from self._until([shape.thinking[1]], self._emitter("reasoning"), trims=True)
            self.is_aside = False
            yield from self._skip_line_ends() if shape.has_free_text else self._take(GAP)
        if (
            shape.thinking
            and shape.wraps_response
            and shape.has_free_text
            and (yield from self._take(RESPONSE))
        ):
            yield from self._skip_line_ends()
            closers.append(RESPONSE_END)
        if calls and (yield from self._opens_with_call(calls)):
            return (yield from self._calls(calls))
        markers = [*closers, *(calls.openers if calls and shape.has_free_text else ())]
        while marker := (yield from self._until(markers, self._emitter("content"), trims=bool(markers))):
            if calls and marker in calls.openers:
                if (yield from self._take(calls.before)):
                    return (yield from self._calls(calls))
                if not (yield from self._take(calls.no_call or calls.before)):
                    return  # it was cut
                markers = []  # the grammar allows only text now
            yield from self._skip_line_ends()

    def _opens_with_call(self, format: CallFormat) -> Reading[bool]:
        """If so, the name is next. Without an opener, only a tool's name tells a call from other JSON."""
        for opener in format.openers:
            if (yield from self._take(opener + format.before)):
                return True
        for name in () if format.needs_opener else self._shape.functions:
            if (yield from self._comes(format.before + name + format.middle)):
                return (yield from self._take(format.before))
        return False

    def _calls(self, format: CallFormat) -> Reading[None]:
        self.is_aside = True
        while name := (yield from self._word(format.middle)):
            self._parts.append(Part("call", name, f"call_{secrets.token_hex(12)}"))
            yield from (
                self._tagged(self._shape.functions[name]) if format.has_tagged_arguments else self._object()
            )
            if not (format.between and (yield from self._take(format.between))):
                break

    def _object(self) -> Reading[None]:
        depth, is_in_string, emit = 0, False, self._emitter("arguments")
        while True:
            end = len(self._unread)
            for mark in _JSON_MARK.finditer(self._unread):
                if mark[0] == "\\":  # what it escapes is still to come
                    end = mark.start()
                elif mark[0] == '"':
                    is_in_string = not is_in_string
                elif not is_in_string and not (depth := depth + (1 if mark[0] == "{" else -1)):
                    return emit(self._cut(mark.end()))
            emit(self._cut(end))
            if self._has_ended:
                return
            yield

    def _tagged(self, bare: Mapping[str, bool]) -> Reading[None]:
        emit, separator = self._emitter("arguments"), ""

        def emit_escaped(text: str) -> None:
            emit(json.dumps(text, ensure_ascii=False)[1:-1])

        emit("{")
        while (yield from self._take(PARAMETER)):
            if (name := (yield from self._word(PARAMETER_NAME_END))) is None:
                return
            emit(f"{separator}{json.dumps(name, ensure_ascii=False)}: ")
            separator = ", "
            if bare.get(name) and (yield from self._take_null()):
                emit("null")
                continue
            emit(quote := '"' if name in bare else "")
            if not (yield from self._until([PARAMETER_END], emit_escaped if quote else emit)):
                return
            emit(quote)
        if not self._has_ended:  # or else it was cut, and must not look whole
            emit("}")

    def _emitter(self, kind: Any) -> Callable[[str], None]:
        def emit(text: str) -> None:
            if text := text.translate(self._texts):
                self._parts.append(Part(kind, text))

        return emit

    def _cut(self, length: int) -> str:
        text, self._unread = self._unread[:length], self._unread[length:]
        return text

    def _comes(self, text: str) -> Reading[bool]:
        while len(self._unread) < len(text) and text.startswith(self._unread) and not self._has_ended:
            yield
        return self._unread.startswith(text)

    def _take(self, text: str) -> Reading[bool]:
        """Whether that comes next. If so, it is passed over."""
        if found := (yield from self._comes(text)):
            self._cut(len(text))
        return found

    def _take_null(self) -> Reading[bool]:
        return (yield from self._take(f"null{PARAMETER_END}")) or (
            yield from self._take(f"None{PARAMETER_END}")
        )

    def _skip_line_ends(self) -> Reading[None]:
        while (yield from self._take("\n")):
            pass

    def _word(self, end: str) -> Reading[str | None]:
        pieces: list[str] = []
        return "".join(pieces) if (yield from self._until([end], pieces.append)) else None

    def _until(
        self, markers: Sequence[str], emit: Callable[[str], None], trims: bool = False
    ) -> Reading[str]:
        """Emits what comes before the first marker, and returns that, or "" at the end.

        If it `trims`, whitespace before the marker is dropped.
        """
        while True:
            text = self._unread
            if found := [(text.find(marker), marker) for marker in markers if marker in text]:
                start, marker = min(found)
                emit(text[:start].rstrip() if trims else text[:start])
                self._cut(start + len(marker))
                return marker
            if self._has_ended:
                emit(self._cut(len(text)))
                return ""
            first = max(len(text) - max(map(len, markers), default=0), 0)
            begun = (at for at in range(first, len(text)) if any(m.startswith(text[at:]) for m in markers))
            safe = text[: next(begun, len(text))]
            emit(self._cut(len(safe.rstrip() if trims else safe)))
            yield
