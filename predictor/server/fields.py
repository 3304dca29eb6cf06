"""Reads a request's JSON fields. Each complaint names the field as the client spelt it."""

import copy
import difflib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import Any

from predictor.errors import BadSetting
from predictor.options.kinds import Boolean, Integer
from predictor.server import route_fields as declared
from predictor.server.encoding import Json
from predictor.server.errors import ApiError, bad_field
from predictor.server.field_names import LACKING, OF_CHATS, SETTING_OF, START_UP_ONLY
from predictor.server.route_fields import LONGEST_SALT, MOST_CHOICES, Field
from predictor.server.texts import RawPrompt
from predictor.server.translation import Translate

MOST_FIELDS = 256

_KNOWN = (
    *SETTING_OF,
    *("messages", "prompt", "stream", "prediction", "logprobs", "top_logprobs", "n_probs"),
    *("cache_salt", "add_special_tokens", "do_sample", "response_format", "structured_outputs"),
)


class Fields:
    """A field that is null counts as left out."""

    def __init__(self, body: bytes, translate: Translate | None = None) -> None:
        self.spelt: dict[str, str] = {}
        """After `read_settings`: the field that gave each."""
        try:
            values = json.loads(body)
        except (ValueError, RecursionError) as error:
            cause = "it is nested too deeply" if isinstance(error, RecursionError) else str(error)
            raise ApiError(400, f"the body is not valid JSON: {cause:.200}") from None
        if not isinstance(values, dict):
            raise ApiError(400, "the body must be a JSON object")
        if isinstance(nested := values.get("speculative"), dict):
            del values["speculative"]
            values = {f"speculative.{name}": value for name, value in nested.items()} | values
        if len(values) > MOST_FIELDS:
            raise ApiError(400, f"the body has {len(values)} fields, and the limit is {MOST_FIELDS}")
        values = _without_nulls(values)
        self._origins: Mapping[str, str]
        translated, self._origins = translate(values) if translate else (values, {})
        self._values = _without_nulls(translated)
        for name, value in self._values.items():
            if name in LACKING:
                if value not in LACKING[name]:
                    raise bad_field(name, "is not supported, and would change the answer; leave it out")
            elif name not in _KNOWN and (complaint := _complaint_about_unknown(name[:80])):
                raise bad_field(name[:80], complaint)

    @property
    def values(self) -> Mapping[str, Any]:
        return self._values

    def get(self, name: str) -> Any:
        return self._values.get(name)

    def origin(self, name: str) -> str:
        """The field as the client spelt it, before any translation."""
        return self._origins.get(name, name)

    def set(self, name: str, value: object) -> None:
        self._values[name] = value

    def has(self, field: Field[Any]) -> bool:
        return field.name in self._values

    def switch(self, field: Field[Boolean]) -> bool:
        return bool(self._scalar(field, bool, False))

    def integer(self, field: Field[Integer], default: int = 0) -> int:
        return self._scalar(field, int, default)

    def _scalar(self, field: Field[Boolean] | Field[Integer], json_type: type, default: int) -> int:
        """A kind would also take the value as text, as in a flag."""
        value = whole(self._values.get(field.name, default))
        if type(value) is json_type:
            with suppress(ValueError):
                return field.takes.normalise(value)
        raise bad_field(field.name, f"must be {field.takes.accepts}")

    @contextmanager
    def naming_settings(self) -> Iterator[None]:
        """Turns a complaint about a setting into one about the field that gave it."""
        try:
            yield
        except BadSetting as error:
            field = self.spelt.get(error.setting, error.setting)
            raise ApiError(400, str(error).replace(error.setting, field, 1), field) from None

    def refuse_chat_settings(self) -> None:
        for name, harmless in OF_CHATS.items():
            if self.get(name) not in (None, *harmless):
                raise bad_field(name, "needs messages; give those, or leave it out")

    def of_chat(self) -> "Fields":
        """Just those that decide how a conversation becomes a prompt."""
        own = copy.copy(self)
        own._values = _without_nulls({name: self.get(name) for name in OF_CHATS})
        return own

    def salt(self) -> str | None:
        salt = self._values.get("cache_salt")
        if salt is not None and not (isinstance(salt, str) and 1 <= len(salt) <= LONGEST_SALT):
            raise bad_field("cache_salt", f"must be a string of 1 to {LONGEST_SALT} characters")
        return salt

    def adds_special_tokens(self, default: bool) -> bool:
        """Under vLLM's name or llama.cpp's."""
        given = [field for field in (declared.ADD_SPECIAL_TOKENS, declared.ADD_SPECIAL) if self.has(field)]
        return self.switch(given[0]) if given else default

    def raw_prompts(self) -> list[RawPrompt]:
        """A prompt is text, or a list of token ids among which may be text. Any other list holds several."""
        value = self.get("prompt")
        is_several = isinstance(value, list) and value and not any(type(item) is int for item in value)
        if is_several and len(value) > MOST_CHOICES:
            raise bad_field("prompt", f"holds {len(value)} prompts, and the limit is {MOST_CHOICES}")
        return [pieces_of("prompt", prompt) for prompt in (value if is_several else [value])]

    def prediction(self) -> str:
        value = self.get("prediction")
        if value is None:
            return ""
        if not isinstance(value, dict) or value.get("type") != "content":
            raise bad_field("prediction", 'must be {"type": "content", "content": ...}')
        return "".join(text_parts("prediction.content", value.get("content")))


def _without_nulls(values: Json) -> Json:
    return {name: value for name, value in values.items() if value is not None}


def text_parts(field: str, content: object) -> list[str]:
    """A string, or a list of text parts."""
    if isinstance(content, str):
        return [content]
    if not isinstance(content, list):
        raise bad_field(field, "must be a string or a list of text parts")
    for index, part in enumerate(content):
        if not (isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)):
            kind = part.get("type") if isinstance(part, dict) else None
            lack = f"; {kind!r:.40} is not supported" if kind not in (None, "text") else ""
            raise bad_field(f"{field}[{index}]", f'must be {{"type": "text", "text": ...}}{lack}')
    return [part["text"] for part in content]


def pieces_of(field: str, value: object) -> RawPrompt:
    pieces = [value] if isinstance(value, str) else value
    if not isinstance(pieces, list) or not set(map(type, pieces)) <= {str, int}:
        raise bad_field(field, "must be a string or a list of token ids")
    return pieces


@lru_cache(maxsize=1024)
def _complaint_about_unknown(name: str) -> str | None:
    """Clients send many fields meant for other servers, so only one surely meant for us is refused."""
    if name in START_UP_ONLY:
        mend = "send the text as prediction" if name == "reference" else "leave it out"
        return f"can be set only when the server starts; {mend}"
    if close := difflib.get_close_matches(name, _KNOWN, n=1, cutoff=0.9):
        return f"is not a field; did you mean {close[0]}?"
    return "is not supported; leave it out" if name.startswith("speculat") else None


def whole(value: Any) -> Any:
    """JSON has one kind of number, so 5.0 is 5."""
    return int(value) if isinstance(value, float) and value.is_integer() else value
