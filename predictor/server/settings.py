"""From a request's fields to its settings. Each complaint names the field as the client spelt it."""

import json
from collections.abc import Mapping
from typing import Any, cast

from predictor.arguments import REQUEST_OPTIONS, GenerationSettings, PredictorArgument, request_settings
from predictor.errors import PredictorError
from predictor.options.kinds import TokenBiases
from predictor.options.layering import CONSTRAINTS
from predictor.options.verifier_aliases import without_alias
from predictor.server import route_fields as declared
from predictor.server.errors import ApiError, bad_field
from predictor.server.field_names import (
    EMPTY,
    OFF_IF_EMPTY,
    RARE_SAMPLERS,
    SAMPLER_ORDERS,
    SETTING_OF,
    SPECIAL_VALUES,
    WHOLE_ORDER,
    WRAPPED_SEEDS,
)
from predictor.server.fields import Fields, whole
from predictor.server.structures import Unwrapped, unwrapped
from predictor.server.texts import Texts
from predictor.verifiers.base import check_verify_options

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


def read_settings(
    fields: Fields, arguments: PredictorArgument, defaults: Mapping[str, Any], texts: Texts
) -> GenerationSettings:
    """From the fields, the user's flags, the model's own settings, and last the protocol's `defaults`."""
    own: dict[str, Any] = {}
    values, spelt = fields.values, fields.spelt
    listed = (
        Unwrapped(fields.origin(name), setting, values[name])
        for name, setting in SETTING_OF.items()
        if name in values
    )
    wrapped = unwrapped(values, texts.markers, fields.origin("response_format"))
    for field, setting, value in (*listed, *wrapped):
        if setting in OFF_IF_EMPTY and value in EMPTY:
            continue
        if setting in CONSTRAINTS and (other := next((spelt[n] for n in CONSTRAINTS if n in own), None)):
            raise bad_field(field, f"and {other} each constrain the answer; leave one out")
        if setting in own:
            continue
        value = whole(value)
        if isinstance(value, str) and setting not in _TAKE_TEXT:
            raise bad_field(field, f"must be {REQUEST_OPTIONS[setting].kind.accepts}, not a string")
        value = _biases(value, texts) if setting == "logit_bias" else _translated(field, setting, value)
        if value is not None:
            own[setting], spelt[setting] = _checked(field, setting, value), field
    if "samplers" in values:
        own.setdefault("temperature_last", _puts_temperature_last(values["samplers"]))
    if fields.has(declared.ADD_GENERATION_PROMPT):
        continues = not fields.switch(declared.ADD_GENERATION_PROMPT)
        if own.setdefault("continue_final_message", continues) != continues:
            raise bad_field("add_generation_prompt", "must differ from continue_final_message; change one")
    if fields.has(declared.DO_SAMPLE):
        strategy = "sampling" if fields.switch(declared.DO_SAMPLE) else "greedy_search"
        own.setdefault("decode_strategy", strategy)
    shared = texts.with_defaults(arguments, defaults)
    if "min_length" in own:
        _require_room_for_least(own["min_length"], own.get("max_length", shared.max_length), spelt)
    try:
        own = without_alias(own)
    except PredictorError as error:
        raise ApiError(400, str(error), "speculate_verify_strategy") from None
    with fields.naming_settings():
        settings = request_settings(shared, own)
    if "samplers" in values:
        _require_whole_order(values["samplers"], settings)
    texts.require_known("logit_bias", settings.logit_bias)
    texts.require_known("stop_token_ids", settings.stop_token_ids)
    try:
        check_verify_options(settings, shared)
    except PredictorError as error:
        raise ApiError(400, str(error), "speculate_verify_options") from None
    if refusal := texts.refusals.get(settings.decode_strategy):
        raise ApiError(400, refusal, "decode_strategy")
    return settings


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
