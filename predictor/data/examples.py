"""What one record of a data file asks."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from predictor.arguments import REQUEST_OPTIONS, SEEDS, PredictorArgument
from predictor.data.template import PromptTemplate
from predictor.errors import PredictorError
from predictor.files.json_values import is_deeper_than, json_pieces
from predictor.options.declaration import options_of, refuse_unknown
from predictor.options.kinds import Integer, is_unicode
from predictor.text.prompt import as_messages
from predictor.text.references import reference_texts

MAX_RECORD_DEPTH = 100
SOURCE_KEYS = ("src", "messages", "prompt")  # the first that a record has is its prompt
# All that an answer may depend on, besides a template's fields.
PROMPT_KEYS = frozenset({*SOURCE_KEYS, "tgt", "seed", "reference", "settings", "tools"})
TOO_DEEP = f"nested over {MAX_RECORD_DEPTH} levels deep; flatten it"
SHAPE = 'write an object such as {"src": "Hello"}'

_WRITTEN_SEEDS = Integer(-(2**63), 2**64 - 1)
_AT_LOAD = options_of(PredictorArgument)


@dataclass(frozen=True)
class Example:
    """One record of a data file. `prompt` never holds the record's last `tgt`, unless a template asks."""

    line: int
    record: dict[str, Any]
    prompt: str | list[dict[str, Any]]
    seed: int | None = None
    references: tuple[str, ...] = ()
    own_settings: Mapping[str, Any] = field(default_factory=dict)
    template: PromptTemplate | None = None
    is_request: bool = False  # of an OpenAI batch. The record is then all that counts

    @property
    def settings(self) -> dict[str, object]:
        """What this record changes in the shared generation settings."""
        own = {"seed": self.seed, "reference": self.references or None}
        return {name: value for name, value in own.items() if value is not None} | dict(self.own_settings)

    def value(self, name: str) -> Any:
        return by_plain_name(self.record).get(name)


def by_plain_name(record: Mapping[str, Any]) -> dict[str, Any]:
    """Its values by their keys in lower case and without outer spaces. A key that is spelt so wins."""
    return {str(key).strip().lower(): value for key, value in reversed(list(record.items()))} | dict(record)


def example_of(line: int, record: object, template: PromptTemplate | None = None) -> Example:
    if not isinstance(record, dict):
        raise PredictorError(f"not a JSON object; {SHAPE}")
    if is_deeper_than(record, MAX_RECORD_DEPTH):
        raise PredictorError(TOO_DEEP)
    values = by_plain_name(record)
    source = next((name for name in SOURCE_KEYS if name in values), None)
    if template:
        prompt: str | list[dict[str, Any]] = template.filled(record)
    elif source == "messages":
        prompt = _messages(_from_cell("messages", values[source], "["))
    elif source:
        prompt = _prompt(source, values[source], values.get("tgt"))
    elif record.keys() >= {"custom_id", "body"}:
        if not isinstance(record["custom_id"], str) or not isinstance(record["body"], dict):
            raise PredictorError(
                "a batch's request needs a string as custom_id, and an object as body; give both"
            )
        return Example(line, record, "", is_request=True)
    else:
        raise PredictorError(
            f'no "src" among the keys {list(record)!r:.120}; put the prompt under "src", "prompt" or '
            '"messages", or give --prompt_template'
        )
    if not all(map(is_unicode, json_pieces(prompt))):
        raise PredictorError("the prompt holds half of a surrogate pair, such as a cut emoji; remove it")
    settings = _settings(_from_cell("settings", values.get("settings"), "{"))
    if source == "messages" and not template and (tools := _from_cell("tools", values.get("tools"), "[")):
        settings = _settings({"tools": tools}) | settings
    references = reference_texts(record.get("reference"))  # a "Reference" is more often an order's number
    return Example(line, record, prompt, _seed(values.get("seed")), references, settings, template)


def _from_cell(key: str, value: object, opening: str) -> object:
    """A table holds a structure as its JSON."""
    if not (isinstance(value, str) and value.lstrip().startswith(opening)):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError) as error:
        raise PredictorError(f'"{key}" is not valid JSON ({error}); mend it') from None


def _settings(given: object) -> dict[str, Any]:
    """Anything but an object is users' data."""
    if not isinstance(given, dict):
        return {}
    refuse_unknown(given, [*REQUEST_OPTIONS, "reference"], "request setting", _AT_LOAD)
    return {
        name: reference_texts(value) if name == "reference" else REQUEST_OPTIONS[name].checked(name, value)
        for name, value in given.items()
        if value is not None
    }


def _messages(value: object) -> list[dict[str, Any]]:
    if not isinstance(value, list):
        raise PredictorError('"messages" must be a list of role/content messages')
    return as_messages(value)


def _prompt(key: str, src: object, tgt: object) -> str | list[dict[str, Any]]:
    if isinstance(src, str):
        return src
    if isinstance(src, list) and src:
        if all(isinstance(turn, str) for turn in src):
            return src[0] if len(src) == 1 else _conversation(src, tgt)
        if all(isinstance(message, dict) for message in src):
            return as_messages(src)
    raise PredictorError(f'"{key}" must be a string, a list of turns, or a list of role/content messages')


def _conversation(questions: list[str], answers: object) -> list[dict[str, str]]:
    # With one answer too few there is no telling whether the last belongs to the last question, and so
    # must be kept from the model.
    if (
        not isinstance(answers, list)
        or len(answers) != len(questions)
        or not all(isinstance(answer, str) for answer in answers[:-1])
    ):
        count = len(questions)
        raise PredictorError(
            f'"src" has {count} turns, so "tgt" must be a list of {count} strings; the last may be ""'
        )
    messages = []
    for question, answer in zip(questions, answers, strict=True):
        messages += [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    return messages[:-1]


def is_integer(value: object) -> bool:
    """Spreadsheets and data frames turn 7 into 7.0 or "7"."""
    if isinstance(value, str):
        return re.fullmatch(r"\s*-?\d+\s*", value) is not None
    return type(value) is int or (isinstance(value, float) and (value.is_integer() or math.isinf(value)))


def _seed(value: Any) -> int | None:
    """As on the server, -1 asks for no seed and other 64-bit values wrap. Anything else is users' data."""
    if not is_integer(value):
        return None
    try:
        seed = _WRITTEN_SEEDS.normalise(int(value))
    except (ValueError, OverflowError):
        raise PredictorError('"seed" must be an integer of at most 64 bits; change or remove it') from None
    return None if seed == -1 else seed % (SEEDS.most + 1)
