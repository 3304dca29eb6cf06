"""How an option is declared, and how a dataclass of them is kept valid."""

from __future__ import annotations

import dataclasses
import difflib
import reprlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from predictor.errors import PredictorError
from predictor.options.foreign_names import OUR_NAMES
from predictor.options.kinds import Boolean, Choice, Flaw, Kind, Location, RepeatedKey, Text, Unsupported

# What changing an option can change. "none" marks flags that are accepted for PaddleNLP's sake.
Effect = Literal["answer", "speed", "files", "none"]


def did_you_mean(word: object, known: Collection[str], prefix: str = "") -> str:
    """The closest known name as "; did you mean X?", or nothing if none is close."""
    typed = str(word)[:100].lower().replace("-", "_")
    if typed in OUR_NAMES and OUR_NAMES[typed] in known:
        return f"; did you mean {prefix}{OUR_NAMES[typed]}?"
    close = [name for name in known if len(typed) >= 3 and name.startswith(typed)]
    close = close or difflib.get_close_matches(typed, known, n=1, cutoff=0.7)
    close = close or [name for name in known if len(typed) >= 3 and typed in name]
    close = close or difflib.get_close_matches(typed, known, n=1)
    return f"; did you mean {prefix}{close[0]}?" if close else ""


@dataclass(frozen=True)
class Option:
    """All that is known about one option. `refused` maps a value that we lack to what to do instead."""

    default: object
    kind: Kind
    group: str
    effect: Effect
    help: str
    refused: Mapping[str, str]

    @property
    def is_switch(self) -> bool:
        """Whether the bare flag means true."""
        return isinstance(self.default, bool) or isinstance(self.kind, Boolean)

    @property
    def description(self) -> str:
        """The help, the allowed values and the default, for `--help` and the flag reference."""
        if isinstance(self.kind, Unsupported):
            return f"{self.help} Not supported: refused unless left at its default."
        if self.effect == "none":
            return f"{self.help} Accepted, and has no effect."
        text = self.help
        if not self.is_switch and not isinstance(self.kind, Text | Location):
            text += f" Takes {self.kind.accepts}."
        if not self.is_switch and self.default not in (None, "", (), {}):
            text += f" Default: {self.default}."
        return text

    def checked(self, name: str, value: object) -> object:
        """The value in its stored form. None stands for the default."""
        if value is None:
            value = self.default
        if value is None:
            return None
        if isinstance(value, str) and value.lower() in self.refused:
            raise PredictorError(f"{name} {value} is not supported; {self.refused[value.lower()]}")
        try:
            return self.kind.normalise(value)
        except Flaw as error:
            raise PredictorError(f"{name} {error}") from None
        except RepeatedKey as error:
            raise PredictorError(f"{name} has two values for {_brief(error.args[0])}; remove one") from None
        except (ValueError, OverflowError, RecursionError):
            pass
        if isinstance(self.kind, Unsupported):
            raise PredictorError(f"{name} is not supported; {self.kind.mend}")
        hint = did_you_mean(value, self.kind.names) if isinstance(self.kind, Choice) else ""
        raise PredictorError(f"{name} must be {self.kind.accepts}, not {_brief(value)}{hint}")


def _brief(value: object) -> str:
    if isinstance(value, int) and value.bit_length() > 128:  # Python refuses to print the longest ones
        return "a number that long"
    return reprlib.repr(value).replace("\n", " ")[:200]


@dataclass(frozen=True)
class Group:
    """A heading in `--help` and the docs, with the effect that most options under it have."""

    title: str
    effect: Effect

    def option(
        self,
        default: object,
        kind: Kind,
        help: str,
        *,
        effect: Effect | None = None,
        refused: Mapping[str, str] | None = None,
    ) -> Any:
        """A dataclass field that carries its declaration."""
        declared = Option(default, kind, self.title, effect or self.effect, help, refused or {})
        if isinstance(default, dict):
            return dataclasses.field(default_factory=default.copy, metadata={"option": declared})
        return dataclasses.field(default=default, metadata={"option": declared})

    def unsupported(self, default: object, help: str, mend: str) -> Any:
        return self.option(default, Unsupported(default, mend), help)


def options_of(*classes: Any) -> Mapping[str, Option]:
    """The options of these dataclasses by name, in the order declared."""
    return {field.name: field.metadata["option"] for cls in classes for field in dataclasses.fields(cls)}


def refuse_unknown(
    names: Collection[Any], known: Collection[str], noun: str, at_load: Collection[str] = ()
) -> None:
    """`at_load` has the options of loading a model, where `names` come too late for those."""
    for name in names:
        if name in known:
            continue
        ours = OUR_NAMES.get(name, name)
        if ours in at_load and ours not in known:
            raise PredictorError(
                f"{name} is not a {noun}, since it is fixed when the model loads; "
                f"give {ours} to PredictorArgument"
            )
        raise PredictorError(f"unknown {noun} {name!r:.80}{did_you_mean(name, known)}")


class CheckedOptions:
    """Base of a dataclass of options: each value is checked and normalised whenever it is assigned."""

    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[Any]]]

    _given: frozenset[str]

    def __new__(cls, **values: object) -> Any:
        refuse_unknown(values, cls.__dataclass_fields__, f"{cls.__name__} option")
        self = super().__new__(cls)
        vars(self)["_given"] = frozenset(name for name, value in values.items() if value is not None)
        return self

    def __setattr__(self, name: str, value: object) -> None:
        fields = self.__dataclass_fields__
        refuse_unknown([name], fields, f"{type(self).__name__} option")
        if name in vars(self):  # not the constructor filling in a default
            vars(self)["_given"] = self._given | {name}
        vars(self)[name] = fields[name].metadata["option"].checked(name, value)


def given_names(options: CheckedOptions) -> frozenset[str]:
    """The options that the caller set, as opposed to those left at their defaults."""
    return options._given
