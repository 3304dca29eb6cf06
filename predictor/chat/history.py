"""Past tool calls and their results, as templates want them, or as text for a template that lacks them."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

from predictor.chat.dialect import DESCRIBED, CallFormat, Dialect
from predictor.errors import PredictorError
from predictor.text.prompt import Messages

_DESCRIPTION = """\
You can answer from your own knowledge, or call these functions:
<tools>{tools}</tools>

A call looks like this:
<tool_call>[{{"name": "function_name", "arguments": {{"argument": "value"}}}}]</tool_call>
Call a function only if it fits the question. For any other question, and once you have a result, reply in \
plain words."""


def normalised(messages: Messages) -> Messages:
    """Arguments become mappings, results get their function's name, and thoughts their usual key."""
    names: dict[str | None, str] = {}
    result = []
    for number, given in enumerate(messages, 1):
        message = {key: value for key, value in given.items() if key != "tool_calls"}
        if isinstance(message.get("reasoning"), str):
            message.setdefault("reasoning_content", message["reasoning"])
        if calls := given.get("tool_calls"):
            if not isinstance(calls, list | tuple):
                raise PredictorError(f"message {number} has tool_calls that are no list; give one")
            message["tool_calls"] = [_call(call, number) for call in calls]
            names |= {call.get("id"): call["function"]["name"] for call in message["tool_calls"]}
        if isinstance(call_id := message.get("tool_call_id"), str) and call_id in names:
            message.setdefault("name", names[call_id])
        result.append(message)
    return result


def _call(call: object, number: int) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise PredictorError(f"message {number} has a tool call without a function's name; give one")
    arguments = function.get("arguments") or {}
    try:
        arguments = json.loads(arguments if isinstance(arguments, str) else json.dumps(arguments))
    except (ValueError, TypeError, RecursionError):
        arguments = None
    if not isinstance(arguments, dict):
        raise PredictorError(
            f"message {number} has a tool call whose arguments are not a JSON object; mend or remove it"
        )
    assert isinstance(call, Mapping)
    known = {"id": call["id"]} if isinstance(call.get("id"), str) else {}
    return known | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def arranged(
    dialect: Dialect, messages: Messages, variables: Mapping[str, Any]
) -> tuple[Messages, Mapping[str, Any]]:
    """For `Framing.arrange`."""
    result: Messages = []
    follows_result = False
    for message in messages:
        is_result = message["role"] == "tool" and not dialect.shows_results
        if is_result:
            # One user's message holds them all, as some templates want the roles to alternate.
            earlier = result.pop()["content"] + "\n" if follows_result else ""
            text = f"{earlier}The result of {message.get('name', 'the call')} is:\n{message['content']}"
            message = {"role": "user", "content": text}
        elif "tool_calls" in message and not dialect.shows_calls:
            text = message["content"] + _written(message["tool_calls"], dialect.calls)
            message = {key: value for key, value in message.items() if key != "tool_calls"} | {
                "content": text
            }
        elif dialect.calls.needs_short_ids:
            message = _with_short_ids(message)
        result.append(message)
        follows_result = is_result
    if variables.get("tools") and dialect.calls is DESCRIBED:
        result = _with_description(result, variables["tools"], dialect.shows_system)
        variables = {**variables, "tools": None}
    return result, variables


def _written(calls: Sequence[Mapping[str, Any]], format: CallFormat) -> str:
    functions = [call["function"] for call in calls]
    each = [one["name"] + format.middle + _json(one["arguments"]) for one in functions]
    between = format.between or f"{format.after}\n{format.before}"
    return format.openers[0] + format.before + between.join(each) + format.after


def _with_description(messages: Messages, tools: Sequence[object], has_system_role: bool) -> Messages:
    text = _DESCRIPTION.format(tools=_json(tools))
    if messages[0]["role"] == "system":
        text, messages = f"{messages[0]['content']}\n\n{text}", messages[1:]
    if has_system_role or not messages:
        return [{"role": "system", "content": text}, *messages]
    return [messages[0] | {"content": f"{text}\n\n{messages[0]['content']}"}, *messages[1:]]


def _with_short_ids(message: dict[str, Any]) -> dict[str, Any]:
    """Mistral's templates insist on nine letters or digits."""

    def short(call_id: object) -> str:
        return hashlib.sha256(ascii(call_id).encode()).hexdigest()[:9]

    if "tool_calls" in message:
        return message | {
            "tool_calls": [call | {"id": short(call.get("id"))} for call in message["tool_calls"]]
        }
    return (
        message | {"tool_call_id": short(message.get("tool_call_id"))}
        if message["role"] == "tool"
        else message
    )


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
