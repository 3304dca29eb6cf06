"""Reads a request's JSON fields. Each complaint names the field as the client spelt it."""

import difflib
import json
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from predictor.arguments import (
    MAX_TOKENS,
    REQUEST_OPTIONS,
    GenerationSettings,
    PredictorArgument,
    fills_blocks,
    request_settings,
    with_model_defaults,
)
from predictor.errors import PredictorError
from predictor.options.declaration import options_of
from predictor.server.errors import ApiError, bad_field
from predictor.server.field_names import ALIASES, LACKING, SAMPLER_ORDERS
from predictor.server.texts import RawPrompt, Texts

MOST_FIELDS = 256
MOST_CHOICES = 128  # of one request: its prompts times n
MOST_BIASES = 16384
LONGEST_BIASED_TEXT = 256
LONGEST_SALT = 1024

_SETTING_OF = ALIASES | {name: name for name in REQUEST_OPTIONS}
_START_UP_ONLY = options_of(PredictorArgument).keys() - REQUEST_OPTIONS.keys() - {"prompt", "verbose", "mode"}
_TAKE_TEXT = ("stop", "decode_strategy", "speculate_verify_strategy", "confidence_measure")
_KNOWN = (
    *_SETTING_OF,
    *("messages", "prompt", "stream", "prediction", "logprobs", "top_logprobs", "n_probs"),
    *("cache_salt", "add_special_tokens", "do_sample"),
)
_RANDOM_SEEDS = (-1, 2**32 - 1)  # llama.cpp's


class Fields:
    """A field that is null counts as left out."""

    def __init__(self, body: bytes) -> None:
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
        self._values = {name: value for name, value in values.items() if value is not None}
        for name, value in self._values.items():
            if name in LACKING:
                if value not in LACKING[name]:
                    raise bad_field(name, "is not supported, and would change the answer; leave it out")
            elif name not in _KNOWN and (complaint := _complaint_about_unknown(name[:80])):
                raise bad_field(name[:80], complaint)

    def get(self, name: str) -> Any:
        return self._values.get(name)

    def switch(self, name: str) -> bool:
        value = self._values.get(name, False)
        if not isinstance(value, bool):
            raise bad_field(name, "must be true or false")
        return value

    def integer(self, name: str, default: int, least: int, most: int) -> int:
        value = _whole(self._values.get(name, default))
        if type(value) is not int or not least <= value <= most:
            raise bad_field(name, f"must be an integer from {least} to {most}")
        return value

    def salt(self) -> str | None:
        salt = self._values.get("cache_salt")
        if salt is not None and not (isinstance(salt, str) and 1 <= len(salt) <= LONGEST_SALT):
            raise bad_field("cache_salt", f"must be a string of 1 to {LONGEST_SALT} characters")
        return salt

    def adds_special_tokens(self, default: bool) -> bool:
        """Under vLLM's name or llama.cpp's."""
        given = [name for name in ("add_special_tokens", "add_special") if name in self._values]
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
        spelt: dict[str, str] = {}
        for field, setting in _SETTING_OF.items():
            if field not in self._values or setting in own:
                continue
            value = _whole(self._values[field])
            if isinstance(value, str) and setting not in _TAKE_TEXT:
                raise bad_field(field, f"must be {REQUEST_OPTIONS[setting].kind.accepts}, not a string")
            value = _biases(value, texts) if setting == "logit_bias" else _translated(field, setting, value)
            if value is not None:
                own[setting], spelt[setting] = _checked(field, setting, value), field
        if "samplers" in self._values:
            own.setdefault("temperature_last", _puts_temperature_last(self._values["samplers"]))
        if "do_sample" in self._values:
            own.setdefault("decode_strategy", "sampling" if self.switch("do_sample") else "greedy_search")
        left = {name: value for name, value in defaults.items() if name not in texts.settings_of_model}
        shared = with_model_defaults(arguments, left)
        longest = own.get("max_length", shared.max_length)
        if own.get("min_length", 0) > longest:
            limit = spelt.get("max_length", "the server's max_length")
            raise bad_field(spelt["min_length"], f"is above {limit}, which is {longest}; lower it")
        settings = request_settings(shared, own)
        texts.require_known("logit_bias", settings.logit_bias)
        texts.require_known("stop_token_ids", settings.stop_token_ids)
        if fills_blocks(settings) and texts.refusal_of_blocks:
            raise ApiError(400, texts.refusal_of_blocks, "decode_strategy")
        return settings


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
    if name in _START_UP_ONLY:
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
    if setting == "stop":
        return [text for text in value if text != ""] if isinstance(value, list) else value or []
    if type(value) is not int:
        return value
    if setting == "seed":
        return None if value in _RANDOM_SEEDS else value % 2**63 if -(2**63) <= value < 2**64 else value
    special = {
        ("max_length", -1): None,
        ("max_length", -2): MAX_TOKENS,
        ("max_length", 0): 1 if field == "n_predict" else 0,
        ("penalty_window", -1): MAX_TOKENS,
        ("top_k", -1): 0,
    }
    return special.get((setting, value), value)


def _biases(value: object, texts: Texts) -> dict[int, Any]:
    """OpenAI's mapping or llama.cpp's pairs, where text stands for its tokens and false bans one."""
    pairs: Any = list(map(list, value.items())) if isinstance(value, dict) else value
    wrong = bad_field(
        "logit_bias", f"must map up to {MOST_BIASES} token ids to numbers, or be a list of such pairs"
    )
    if not isinstance(pairs, list) or len(pairs) > MOST_BIASES:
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
    """Samplers that we lack may be listed: without their own fields, which we refuse, they do nothing."""
    if isinstance(samplers, list):
        for is_last, order in SAMPLER_ORDERS.items():
            if [name for name in samplers if name in order] == order:
                return is_last
    orders = " or ".join(map(json.dumps, SAMPLER_ORDERS.values()))
    raise bad_field("samplers", f"must keep the order {orders}")


def _checked(field: str, setting: str, value: object) -> object:
    try:
        return REQUEST_OPTIONS[setting].checked(field, value)
    except PredictorError as error:
        raise ApiError(400, str(error), field) from None
