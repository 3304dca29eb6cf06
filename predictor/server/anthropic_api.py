"""Anthropic's /v1/messages and its count_tokens, translated onto the chat path."""

import json
import secrets
import sys
from collections.abc import Iterator
from typing import Any

from predictor.server import route_fields as declared
from predictor.server.chat import Block, BlockExchange
from predictor.server.conversation import conversation_tokens
from predictor.server.encoding import Json
from predictor.server.errors import ApiError, bad_field
from predictor.server.exchange import OPENAI_DEFAULTS
from predictor.server.fields import Fields
from predictor.server.texts import Texts
from predictor.server.translation import Translated, objects, text_of, tool_call, typed, unknown_type

_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
_DELTAS = {
    "content": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


def as_chat(body: Json) -> Translated:
    body, origins = dict(body), {}
    system = text_of("system", body.pop("system", ""), ["text"])
    turns = [message for turn in objects("messages", body.get("messages")) for message in _messages(*turn)]
    body["messages"] = [{"role": "system", "content": system}, *turns] if system and turns else turns
    body["tools"] = [
        {key: tool.get(key) for key in ("name", "description", "strict")}
        | {"parameters": _input_schema(f"{field}.input_schema", tool.get("input_schema"))}
        for field, tool in objects("tools", body.get("tools"))
        if tool.get("type") in (None, "custom")
    ]
    if choice := typed("tool_choice", body.pop("tool_choice", None), dict, {}):
        kind = typed("tool_choice.type", choice.get("type"), str)
        if kind not in (*_CHOICES, "tool"):
            raise unknown_type("tool_choice", choice)
        body["tool_choice"] = _CHOICES.get(kind, {"name": choice.get("name")})
        body["parallel_tool_calls"] = False if choice.get("disable_parallel_tool_use") else None
    output = typed("output_config", body.pop("output_config", None), dict, {})
    if format := output.get("format") or body.pop("output_format", None):
        body["response_format"] = format
        origins["response_format"] = "output_config.format" if output.get("format") else "output_format"
    if thinking := typed("thinking", body.pop("thinking", None), dict, {}):
        if thinking.get("type") not in ("enabled", "adaptive", "disabled"):
            raise unknown_type("thinking", thinking)
        body["reasoning_effort"] = (
            "none" if thinking["type"] == "disabled" else output.get("effort") or "medium"
        )
        origins["reasoning_effort"] = "output_config.effort"
    return Translated(body, origins)


def _input_schema(field: str, schema: Any) -> Any:
    if schema is not None and typed(field, schema, dict).get("type", "object") != "object":
        raise bad_field(field, "must have the type object; wrap it in one")
    return schema


def _messages(field: str, turn: Json) -> list[Json]:
    """A user's turn holds the tools' results, which come before its text."""
    role, content = turn.get("role"), turn.get("content")
    if role not in ("user", "assistant", "system"):
        raise bad_field(f"{field}.role", "must be user, assistant or system")
    if isinstance(content, str):
        return [{"role": role, "content": content}]
    texts, thoughts, calls, results = [], [], [], []
    for name, block in objects(f"{field}.content", typed(f"{field}.content", content, list)):
        kind = block.get("type")
        if kind == "text":
            texts.append(typed(f"{name}.text", block.get("text"), str))
        elif kind == "thinking" and role == "assistant":
            thoughts.append(typed(f"{name}.thinking", block.get("thinking"), str))
        elif kind == "tool_use" and role == "assistant":
            calls.append(tool_call(name, block, "id", typed(f"{name}.input", block.get("input"), dict)))
        elif kind == "tool_result":
            call_id = typed(f"{name}.tool_use_id", block.get("tool_use_id"), str)
            text = text_of(f"{name}.content", block.get("content"), ["text"])
            results.append({"role": "tool", "tool_call_id": call_id, "content": text})
        elif kind != "redacted_thinking":
            raise unknown_type(name, block)
    own = {"role": role, "content": "\n".join(texts), "reasoning_content": "".join(thoughts) or None}
    return [*results, own | {"tool_calls": calls}] if texts or not results else results


class Message(BlockExchange):
    defaults = OPENAI_DEFAULTS | {"reasoning_effort": "none"}
    takes = (*declared.MESSAGE_FIELDS, declared.STREAM, declared.CACHE_SALT, declared.PREDICTION)
    translate = staticmethod(as_chat)

    def read_options(self, fields: Fields) -> None:
        super().read_options(fields)
        self._id = f"msg_{secrets.token_hex(16)}"

    def whole(self) -> Json:
        head = {"id": self._id, "type": "message", "role": "assistant", "model": self.model_name}
        return head | {"content": list(map(_content, self.blocks)), **self._stop(), "usage": self._usage()}

    def opening(self) -> Iterator[Json]:
        yield {"type": "message_start", "message": self.whole()}

    def block_opening(self, block: Block) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": block.index, "content_block": _content(block)}

    def delta(self, block: Block, text: str) -> Json:
        kind, key = _DELTAS[block.kind]
        return {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, key: text}}

    def block_closing(self, block: Block) -> Iterator[Json]:
        yield {"type": "content_block_stop", "index": block.index}

    def closing(self) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": self._stop(), "usage": self._usage()}
        yield {"type": "message_stop"}

    def error_event(self, error: ApiError) -> Json:
        return error_body(error)

    def _stop(self) -> Json:
        if (ending := self.ending) is None:
            return {"stop_reason": None, "stop_sequence": None}
        has_calls = any(block.kind == "call" for block in self.blocks)
        reasons = {
            "limit": "max_tokens",
            "word": "stop_sequence",
            "eos": "tool_use" if has_calls else "end_turn",
        }
        return {"stop_reason": reasons[ending.cause], "stop_sequence": ending.stop_string}

    def _usage(self) -> Json:
        """Its input tokens are those that were not cached."""
        reused, written = (self.ending.reused, self.ending.token_count) if self.ending else (0, 0)
        read = len(self.prompts[0].token_ids) - reused
        return {"input_tokens": read, "cache_read_input_tokens": reused, "output_tokens": written}


def count_tokens(fields: Fields, texts: Texts) -> Json:
    return {"input_tokens": len(conversation_tokens(fields, texts, Message.defaults))}


def error_body(error: ApiError) -> Json:
    return {"type": "error", **error.body}


def _finite(number: str) -> float:
    """JSON has no infinity."""
    return max(-sys.float_info.max, min(float(number), sys.float_info.max))


def _content(block: Block) -> Json:
    if block.kind == "content":
        return {"type": "text", "text": block.text}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    try:
        arguments = json.loads(block.text, parse_float=_finite)
    except (ValueError, RecursionError):  # it has only begun, or was cut
        arguments = {}
    return {"type": "tool_use", "id": block.first.call_id, "name": block.first.text, "input": arguments}
