"""Reads a request's JSON fields. Each complaint names the field as the client spelt it."""

import copy
import difflib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import Any, cast

from predictor.arguments import (
    REQUEST_OPTIONS,
    GenerationSettings,
    PredictorArgument,
    request_settings,
)
from predictor.errors import BadSetting, PredictorError
from predictor.options.kinds import Boolean, Integer, TokenBiases
from predictor.options.layering import CONSTRAINTS
from predictor.options.verifier_aliases import without_alias
from predictor.server import route_fields as declared
from predictor.server.encoding import Json
from predictor.server.errors import ApiError, bad_field
from predictor.server.field_names import (
    EMPTY,
    LACKING,
    OF_CHATS,
    OFF_IF_EMPTY,
    RARE_SAMPLERS,
    SAMPLER_ORDERS,
    SETTING_OF,
    SPECIAL_VALUES,
    START_UP_ONLY,
    WHOLE_ORDER,
    WRAPPED_SEEDS,
)
from predictor.server.route_fields import LONGEST_SALT, MOST_CHOICES, Field
from predictor.server.structures import Unwrapped, unwrapped
from predictor.server.texts import RawPrompt, Texts
from predictor.server.translation import Translate
from predictor.verifiers.base import check_verify_options

MOST_FIELDS = 256
BIASES = cast(TokenBiases, REQUEST_OPTIONS["logit_bias"].kind)
LONGEST_BIASED_TEXT = 256

_TAKE_TEXT = (
    "dry_sequence_breakers",
    "stop",
    "decode_strategy",
    "speculate_verify_strategy",
    "confidence_measure",
    *CONSTRAINTS,
    "system_prompt",
    "reasoning_effort",
    "tool_choice",
)
_KNOWN = (
    *SETTING_OF,
    *("messages", "prompt", "stream", "prediction", "logprobs", "top_logprobs", "n_probs"),
    *("cache_salt", "add_special_tokens", "do_sample", "response_format", "structured_outputs"),
)


class Fields:
    """A field that is null counts as left out."""

    def __init__(self, body: bytes, translate: Translate | None = None) -> None:
        self.spelt: dict[str, str] = {}
        """After `settings`: the field that gave each."""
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
        value = _whole(self._values.get(field.name, default))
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

    def settings(
        self, arguments: PredictorArgument, defaults: Mapping[str, Any], texts: Texts
    ) -> GenerationSettings:
        """From the fields, the user's flags, the model's own settings, and last the protocol's `defaults`."""
        own: dict[str, Any] = {}
        spelt = self.spelt
        listed = (
            Unwrapped(self.origin(name), setting, self._values[name])
            for name, setting in SETTING_OF.items()
            if name in self._values
        )
        wrapped = unwrapped(self._values, texts.markers, self.origin("response_format"))
        for field, setting, value in (*listed, *wrapped):
            if setting in OFF_IF_EMPTY and value in EMPTY:
                continue
            if setting in CONSTRAINTS and (other := next((spelt[n] for n in CONSTRAINTS if n in own), None)):
                raise bad_field(field, f"and {other} each constrain the answer; leave one out")
            if setting in own:
                continue
            value = _whole(value)
            if isinstance(value, str) and setting not in _TAKE_TEXT:
                raise bad_field(field, f"must be {REQUEST_OPTIONS[setting].kind.accepts}, not a string")
            value = _biases(value, texts) if setting == "logit_bias" else _translated(field, setting, value)
            if value is not None:
                own[setting], spelt[setting] = _checked(field, setting, value), field
        if "samplers" in self._values:
            own.setdefault("temperature_last", _puts_temperature_last(self._values["samplers"]))
        if self.has(declared.ADD_GENERATION_PROMPT):
            continues = not self.switch(declared.ADD_GENERATION_PROMPT)
            if own.setdefault("continue_final_message", continues) != continues:
                raise bad_field(
                    "add_generation_prompt", "must differ from continue_final_message; change one"
                )
        if self.has(declared.DO_SAMPLE):
            strategy = "sampling" if self.switch(declared.DO_SAMPLE) else "greedy_search"
            own.setdefault("decode_strategy", strategy)
        shared = texts.with_defaults(arguments, defaults)
        if "min_length" in own:
            _require_room_for_least(own["min_length"], own.get("max_length", shared.max_length), spelt)
        try:
            own = without_alias(own)
        except PredictorError as error:
            raise ApiError(400, str(error), "speculate_verify_strategy") from None
        with self.naming_settings():
            settings = request_settings(shared, own)
        if "samplers" in self._values:
            _require_whole_order(self._values["samplers"], settings)
        texts.require_known("logit_bias", settings.logit_bias)
        texts.require_known("stop_token_ids", settings.stop_token_ids)
        try:
            check_verify_options(settings, shared)
        except PredictorError as error:
            raise ApiError(400, str(error), "speculate_verify_options") from None
        if refusal := texts.refusals.get(settings.decode_strategy):
            raise ApiError(400, refusal, "decode_strategy")
        return settings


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


def _whole(value: Any) -> Any:
    """JSON has one kind of number, so 5.0 is 5."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _translated(field: str, setting: str, value: Any) -> Any:
    """The protocols' special values, as ours. None leaves the setting alone."""
    if setting in ("stop", "dry_sequence_breakers"):
        return [text for text in value if text != ""] if isinstance(value, list) else value or []
    if type(value) is not int:
        return value
    if value in SPECIAL_VALUES.get(field, ()):
        return SPECIAL_VALUES[field][value]
    return value % 2**63 if setting == "seed" and value in WRAPPED_SEEDS else value


def _biases(value: object, texts: Texts) -> dict[int, Any]:
    """OpenAI's mapping or llama.cpp's pairs, where text stands for its tokens and false bans one."""
    pairs: Any = list(map(list, value.items())) if isinstance(value, dict) else value
    wrong = bad_field(
        "logit_bias", f"must map up to {BIASES.most} token ids to numbers, or be a list of such pairs"
    )
    if not isinstance(pairs, list) or len(pairs) > BIASES.most:
        raise wrong
    biases = {}
    for pair in pairs:
        if not (isinstance(pair, list) and len(pair) == 2 and type(pair[0]) in (int, str)):
            raise wrong
        token, bias = pair
        if isinstance(token, str) and len(token) > LONGEST_BIASED_TEXT:
            raise bad_field("logit_bias", f"has a text of over {LONGEST_BIASED_TEXT} characters; shorten it")
        if isinstance(value, dict) and token.removeprefix("-").isdecimal():
            token = int(token)
        for each in texts.encode("logit_bias", [token]):
            biases[each] = -1e9 if bias is False else bias
    return biases


def _puts_temperature_last(samplers: object) -> bool:
    """Other samplers may be listed: without their own fields they do nothing."""
    if isinstance(samplers, list):
        for is_last, order in SAMPLER_ORDERS.items():
            if [name for name in samplers if name in order] == order:
                return is_last
    orders = " or ".join(map(json.dumps, SAMPLER_ORDERS.values()))
    raise bad_field("samplers", f"must keep the order {orders}")


def _require_whole_order(samplers: list[object], settings: GenerationSettings) -> None:
    """In llama.cpp, one that is not listed does nothing, and one that is moved does something else."""
    on = [name for name, is_on in RARE_SAMPLERS.items() if is_on(settings)]
    wanted = [name for name in WHOLE_ORDER if name in on or name not in RARE_SAMPLERS]
    if on and [name for name in samplers if name in wanted] != wanted:
        raise bad_field("samplers", f"must keep the order {json.dumps(wanted)}, as {on[0]} is on")


def _require_room_for_least(least: int, longest: int, spelt: Mapping[str, str]) -> None:
    try:
        GenerationSettings(min_length=least, max_length=longest)
    except PredictorError:
        limit = spelt.get("max_length", "the server's max_length")
        raise bad_field(spelt["min_length"], f"is above {limit}, which is {longest}; lower it") from None


def _checked(field: str, setting: str, value: object) -> object:
    try:
        return REQUEST_OPTIONS[setting].checked(field, value)
    except PredictorError as error:
        raise ApiError(400, str(error), field) from None
