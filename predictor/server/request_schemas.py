"""The schemas of requests' bodies, derived from the declarations that their readers use."""

from collections.abc import Iterable, Mapping
from typing import Any

from predictor.arguments import MAX_TOKENS, REQUEST_OPTIONS
from predictor.options.kinds import Integer
from predictor.server.encoding import Json
from predictor.server.field_names import (
    LACKING,
    OF_CHATS,
    SETTING_OF,
    SPECIAL_VALUES,
    START_UP_ONLY,
    WRAPPED_SEEDS,
)
from predictor.server.fields import MOST_FIELDS
from predictor.server.json_schema import (
    NULL,
    STRING,
    array,
    described,
    either,
    exactly,
    named,
    record,
    schema_of,
)
from predictor.server.route_fields import MESSAGES, Field
from predictor.server.settings import BIASES, LONGEST_BIASED_TEXT

_NESTED = "speculative"
_OWN_HELP = {  # where the flag's would be wrong for a request
    "seed": "Makes sampling repeatable. Each further choice derives its seed from this.",
    "temperature": "Divides the logits, before the filters unless temperature_last is set. 0 is greedy.",
}


def body(
    takes: Iterable[Field[Any]], defaults: Mapping[str, Any] | None = None, is_translated: bool = False
) -> Json:
    """With a protocol's `defaults`, it has the settings too. A translated one has its own refusals."""
    required: Json = {}
    optional: Json = {}
    for field in takes:
        (required if field.is_required else optional)[field.name] = _field(field)
    if defaults is not None:
        optional |= {name: one for name, one in _settings(defaults).items() if name not in optional}
    if MESSAGES.name in optional:  # they are only tokenized
        optional |= {name: one for name, one in _settings({}).items() if name in OF_CHATS}
    schema = record(required, optional) | {"maxProperties": MOST_FIELDS}
    if not is_translated:
        schema["allOf"] = [named("Unsupported")]
    return described(
        schema,
        "Null counts as left out. Any other field has no effect, unless its name is a near miss of one of "
        "these or begins with speculat: then it is refused.",
    )


def unsupported() -> Json:
    lacking = {name: exactly(None, *harmless) for name, harmless in LACKING.items()}
    return described(
        record({}, dict.fromkeys(sorted(START_UP_ONLY), NULL) | lacking),
        "Flags that are fixed when the server starts, and features that it lacks. Each is refused, except at "
        "a value that turns it off.",
    )


def _field(field: Field[Any]) -> Json:
    schema = field.takes if isinstance(field.takes, dict) else schema_of(field.takes)
    if field.off:
        schema = either(schema, exactly(*field.off))
    return described(schema if field.is_required or schema == NULL else either(schema, NULL), field.help)


def _settings(defaults: Mapping[str, Any]) -> Json:
    fields = {
        field: described(either(_values(field, setting), NULL), _help(field, setting, defaults))
        for field, setting in SETTING_OF.items()
    }
    prefix = f"{_NESTED}."
    nested = {name.removeprefix(prefix): one for name, one in fields.items() if name.startswith(prefix)}
    group = record({}, nested) | {"additionalProperties": NULL}
    return fields | {_NESTED: described(either(group, NULL), f"The fields named {prefix}NAME, nested.")}


def _values(field: str, setting: str) -> Json:
    if setting == "logit_bias":
        return _biases()
    if setting == "seed":
        return schema_of(Integer(WRAPPED_SEEDS[0], WRAPPED_SEEDS[-1]))
    schema = schema_of(REQUEST_OPTIONS[setting].kind)
    return either(schema, exactly(*SPECIAL_VALUES[field])) if SPECIAL_VALUES[field] else schema


def _biases() -> Json:
    text, bias = STRING | {"maxLength": LONGEST_BIASED_TEXT}, either(schema_of(BIASES.biases), exactly(False))
    pair = {"type": "array", "prefixItems": [either(schema_of(BIASES.tokens), text), bias]}
    return either(
        {"type": "object", "propertyNames": text, "additionalProperties": bias, "maxProperties": BIASES.most},
        array(pair | {"minItems": 2, "maxItems": 2}, maxItems=BIASES.most),
    )


def _help(field: str, setting: str, defaults: Mapping[str, Any]) -> str:
    """The default is not a keyword, since a client that sent it would override the flags and the model."""
    option = REQUEST_OPTIONS[setting]
    words = [] if field == setting else [f"Another name for {setting}."]
    words.append(_OWN_HELP.get(setting, option.help).replace(" The flag may be repeated.", ""))
    if setting in OF_CHATS:
        words.append("It needs messages.")
    if setting == "logit_bias":
        words.append("Text stands for its tokens, and false bans them.")
    for special, value in SPECIAL_VALUES[field].items():
        words.append(f"{special} counts as {'left out' if value is None else _spelt(value)}.")
    if (default := defaults.get(setting, option.default)) not in (None, (), {}):
        words.append(f"Unless a flag or the model sets it: {_spelt(default)}.")
    return " ".join(words)


def _spelt(value: object) -> str:
    return "no limit" if value == MAX_TOKENS else str(value).lower()
