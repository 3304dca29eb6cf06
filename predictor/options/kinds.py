"""The kinds of value that an option takes.

A value may come as text (a flag, a YAML scalar) or as a Python object. One `Kind` handles both, so every
way of setting an option accepts the same values and fails with the same line.
"""

from __future__ import annotations

import json
import numbers
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

_BOOLEANS = dict.fromkeys(("yes", "true", "t", "y", "1"), True) | dict.fromkeys(
    ("no", "false", "f", "n", "0"), False
)
_SIZE = re.compile(r"(\d{1,19}(?:\.\d{1,9})?) *(?:([kmgt])(ib?|b)?|b)?", re.IGNORECASE)


def is_unicode(text: str) -> bool:
    """False if the text holds half of a surrogate pair, which no tokenizer or UTF-8 file can take."""
    return re.search(r"[\ud800-\udfff]", text) is None


class Flaw(ValueError):
    """What is wrong with a value, and the mend, in words that go on from the option's name."""


class Kind(Protocol):
    @property
    def accepts(self) -> str:
        """The allowed values in words, completing "must be ..."."""

    def normalise(self, value: object) -> object:
        """The value in its stored form. Raises ValueError if it is not allowed."""


@dataclass(frozen=True)
class Integer:
    least: int
    most: int
    step: int = 1

    @property
    def accepts(self) -> str:
        noun = "an integer" if self.step == 1 else f"a multiple of {self.step}"
        return f"{noun} from {self.least} to {self.most}"

    def normalise(self, value: object) -> int:
        if isinstance(value, str):
            value = int(value)
        if isinstance(value, bool) or not isinstance(value, numbers.Integral):
            raise ValueError
        number = int(value)
        if not self.least <= number <= self.most or number % self.step:
            raise ValueError
        return number


@dataclass(frozen=True)
class Number:
    least: float
    most: float

    @property
    def accepts(self) -> str:
        return f"a number from {self.least:g} to {self.most:g}"

    def normalise(self, value: object) -> float:
        if isinstance(value, bool) or not isinstance(value, str | numbers.Real):
            raise ValueError
        number = float(value)
        if not self.least <= number <= self.most:  # NaN fails here too
            raise ValueError
        return number


class Boolean:
    accepts = "true or false"

    def normalise(self, value: object) -> bool:
        spelling = str(value).lower()
        if spelling not in _BOOLEANS:
            raise ValueError
        return _BOOLEANS[spelling]


class Text:
    accepts = "text in valid Unicode"

    def normalise(self, value: object) -> str:
        if not isinstance(value, str) or not is_unicode(value):
            raise ValueError
        return value


@dataclass(frozen=True)
class Location:
    """A path or a name. A leading ~ is expanded, since no shell does so in YAML or after `--flag=`."""

    accepts: str

    def normalise(self, value: object) -> str:
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        if not isinstance(value, str) or not value.strip() or "\0" in value:
            raise ValueError
        return os.path.expanduser(value)


class Encoding:
    accepts = "an encoding's name, such as utf-8, gbk or cp1252"

    def normalise(self, value: object) -> str:
        try:
            "a".encode(name := Text().normalise(value))
        except LookupError:
            raise ValueError from None
        return name


class Revision:
    """A name that Git allows. The hub's cache uses it as a path, so it must stay within its folder."""

    accepts = "a branch, a tag or a commit"

    def normalise(self, value: object) -> str:
        if not isinstance(value, str) or not value.isprintable() or len(value.encode()) > 200:
            raise ValueError
        if re.search(r"[ ~^:?*\[\\]|\.\.|(\A|/)(\.|/|\Z)", value):
            raise ValueError
        return value


@dataclass(frozen=True)
class Several:
    """A list of one kind, or one such value. Its flag may be repeated."""

    kind: Kind
    most: int
    keeps_single: bool = False  # one value is stored as itself, and not as a tuple of one

    @property
    def accepts(self) -> str:
        return f"{self.kind.accepts}, or up to {self.most} of them"

    def normalise(self, value: object) -> object:
        items = value if isinstance(value, list | tuple) else [value]
        if len(items) > self.most:
            raise ValueError
        values = tuple(self.kind.normalise(item) for item in items)
        return values[0] if self.keeps_single and len(values) == 1 else values


@dataclass(frozen=True)
class Choice:
    names: tuple[str, ...]

    @property
    def accepts(self) -> str:
        return " or ".join(name or '""' for name in self.names)

    def normalise(self, value: object) -> str:
        if not isinstance(value, str) or value.lower() not in self.names:
            raise ValueError
        return value.lower()


class OptionalChoice(Choice):
    """PaddleNLP's scripts spell an unset flag as None."""

    def normalise(self, value: object) -> Any:
        return None if isinstance(value, str) and value.lower() in ("", "none") else super().normalise(value)


@dataclass(frozen=True)
class ChoiceOrPlugin:
    """Anything but a built-in name is kept as it is: only the engine can tell whether it is a plug-in."""

    names: tuple[str, ...]

    @property
    def accepts(self) -> str:
        return f"{', '.join(self.names)} or a plug-in (module:Class, file.py:Class, an entry point's name)"

    def normalise(self, value: object) -> object:
        if value == "" or isinstance(value, numbers.Number | list | tuple | dict):
            raise ValueError
        return value.lower() if isinstance(value, str) and value.lower() in self.names else value


class ByteSize:
    accepts = "a size such as 512MB or 2GiB, or a count of bytes"

    def normalise(self, value: object) -> int:
        match = _SIZE.fullmatch(str(value).strip())
        if match is None:
            raise ValueError
        amount, prefix, suffix = match.groups("")
        base = 1000 if suffix.lower() == "b" else 1024
        power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
        size = int(float(amount) * base**power)
        if size < 1:
            raise ValueError
        return size


@dataclass(frozen=True)
class Strings:
    """One string or several. Its flag may be repeated."""

    most: int
    longest: int

    @property
    def accepts(self) -> str:
        return f"up to {self.most} strings of 1 to {self.longest} characters"

    def normalise(self, value: object) -> tuple[str, ...]:
        items = value if isinstance(value, list | tuple) else [value]
        strings = tuple(Text().normalise(item) for item in items)
        if len(strings) > self.most or not all(1 <= len(text) <= self.longest for text in strings):
            raise ValueError
        return strings


def _without_repeats(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    result: dict[Any, Any] = {}
    for key, value in pairs:
        if result.setdefault(key, value) != value:
            raise RepeatedKey(key)
    return result


class RepeatedKey(ValueError):
    """A mapping gives one key two values."""


class Keywords:
    accepts = 'a mapping, or a JSON object such as {"name": 1}'

    def normalise(self, value: object) -> dict[str, Any]:
        if isinstance(value, str):
            value = json.loads(value, object_pairs_hook=_without_repeats)
        if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
            raise ValueError
        return dict(value)


@dataclass(frozen=True)
class TokenBiases:
    most: int
    tokens: Integer
    biases: Number

    @property
    def accepts(self) -> str:
        return (
            f'a mapping, or a JSON object such as {{"50": -1.5}}, of up to {self.most} token ids '
            f"to {self.biases.accepts}"
        )

    def normalise(self, value: object) -> dict[int, float]:
        if isinstance(value, str):
            value = json.loads(value, object_pairs_hook=_without_repeats)
        if not isinstance(value, Mapping) or len(value) > self.most:
            raise ValueError
        return _without_repeats(
            (self.tokens.normalise(token), self.biases.normalise(bias)) for token, bias in value.items()
        )


@dataclass(frozen=True)
class Unsupported:
    """A PaddleNLP feature that we lack. Only the spellings of its default pass."""

    default: object
    mend: str
    accepts = "left at its default"

    def normalise(self, value: object) -> object:
        if self.default is False:
            is_default = not Boolean().normalise(value)
        else:
            is_default = str(value) == self.default or (
                not self.default and str(value).lower() in ("", "none")
            )
        if not is_default:
            raise ValueError
        return self.default
