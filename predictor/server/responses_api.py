"""OpenAI's /v1/responses, translated onto the chat path. Nothing is stored between requests."""

import json
import secrets
import time
from collections.abc import Iterator
from itertools import count

from predictor.server import route_fields as declared
from predictor.server.chat import Block, BlockExchange
from predictor.server.encoding import Json
from predictor.server.errors import ApiError, bad_field
from predictor.server.exchange import OPENAI_DEFAULTS
from predictor.server.field_names import ROLES
from predictor.server.fields import Fields
from predictor.server.translation import Translated, objects, text_of, tool_call, typed, unknown_type

_TEXTS = ("input_text", "output_text", "text")
_NEEDS_STORE = ("previous_response_id", "conversation", "prompt", "background")
_ID_PREFIXES = {"content": "msg", "reasoning": "rs", "call": "fc"}
_EVENT_NAMES = {"content": "output_text", "reasoning": "reasoning_text", "call": "function_call_arguments"}


def as_chat(body: Json) -> Translated:
    body, origins = dict(body), {"messages": "input"}
    for name in _NEEDS_STORE:
        if body.pop(name, None):
            raise bad_field(
                name, "is not supported, as nothing is stored; send the whole conversation as input"
            )
    if body.get("top_logprobs"):
        raise bad_field("top_logprobs", "is not supported here; use /v1/chat/completions")
    if body.get("truncation") not in (None, "disabled"):
        raise bad_field("truncation", "is not supported; give src_length")
    instructions = typed("instructions", body.pop("instructions", None), str, "")
    body["messages"] = _messages(body.pop("input", None), instructions)
    body["tools"] = [
        tool for _, tool in objects("tools", body.get("tools")) if tool.get("type") == "function"
    ]
    if effort := typed("reasoning", body.pop("reasoning", None), dict, {}).get("effort"):
        body["reasoning_effort"], origins["reasoning_effort"] = effort, "reasoning.effort"
    if format := typed("text", body.pop("text", None), dict, {}).get("format"):
        body["response_format"], origins["response_format"] = format, "text.format"
    return Translated({"continue_final_message": False} | body, origins)


def _messages(given: object, instructions: str) -> list[Json]:
    """An assistant's thoughts, text and calls are items of their own, and become one message."""
    if not isinstance(given, str | list) or given == []:
        raise bad_field("input", "must be a string, or a list of items")
    messages: list[Json] = [{"role": "system", "content": instructions}] if instructions else []

    def answer(is_further: bool) -> Json:
        if not (messages and messages[-1]["role"] == "assistant") or (is_further and messages[-1]["content"]):
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    for field, item in objects(
        "input", [{"role": "user", "content": given}] if isinstance(given, str) else given
    ):
        kind = item.get("type") or "message"
        if kind == "function_call":
            call = tool_call(field, item, "call_id", _arguments(f"{field}.arguments", item.get("arguments")))
            answer(is_further=False).setdefault("tool_calls", []).append(call)
        elif kind == "function_call_output":
            call_id = typed(f"{field}.call_id", item.get("call_id"), str)
            output = text_of(f"{field}.output", item.get("output"), _TEXTS)
            messages.append({"role": "tool", "tool_call_id": call_id, "content": output})
        elif kind == "reasoning":
            if thoughts := text_of(f"{field}.content", item.get("content"), ["reasoning_text"]):
                answer(is_further=True)["reasoning_content"] = thoughts
        elif kind != "message":
            raise unknown_type(field, item)
        elif (role := ROLES.get(typed(f"{field}.role", item.get("role"), str))) in (None, "tool"):
            raise bad_field(f"{field}.role", "must be system, developer, user or assistant")
        else:
            text = text_of(f"{field}.content", item.get("content"), _TEXTS)
            if role == "assistant":
                answer(is_further=True)["content"] = text
            elif role == "system" and [message["role"] for message in messages] == ["system"]:
                messages[0]["content"] += f"\n\n{text}"  # many templates take only one
            else:
                messages.append({"role": role, "content": text})
    return messages


def _arguments(field: str, given: object) -> Json:
    try:
        arguments = json.loads(typed(field, given, str) or "{}")
    except (ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, dict):
        raise bad_field(field, "must be the text of a JSON object")
    return arguments


class Response(BlockExchange):
    defaults = OPENAI_DEFAULTS
    takes = (*declared.RESPONSE_FIELDS, declared.STREAM, declared.CACHE_SALT, declared.PREDICTION)
    translate = staticmethod(as_chat)

    def read_options(self, fields: Fields) -> None:
        super().read_options(fields)
        self._id, self._created, self._numbers = secrets.token_hex(16), int(time.time()), count()

    def whole(self) -> Json:
        settings, ending = self.settings, self.ending
        is_cut = ending is not None and ending.cause == "limit"
        choice = settings.tool_choice
        return {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": self._created,
            "model": self.model_name,
            "status": "incomplete" if is_cut else "completed" if ending else "in_progress",
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": [self._item(block) for block in self.blocks],
            "parallel_tool_calls": settings.parallel_tool_calls,
            "tool_choice": choice if isinstance(choice, str) else {"type": "function", **choice},
            "tools": [{"type": "function", **tool["function"]} for tool in settings.tools],
            "temperature": settings.temperature,
            "top_p": settings.top_p,
            "store": False,
            "usage": ending
            and {
                "input_tokens": ending.stats.prompt_tokens,
                "input_tokens_details": {"cached_tokens": ending.reused},
                "output_tokens": ending.token_count,
                "output_tokens_details": {"reasoning_tokens": ending.reasoning_tokens},
                "total_tokens": ending.stats.prompt_tokens + ending.token_count,
            },
        }

    def opening(self) -> Iterator[Json]:
        for name in ("created", "in_progress"):
            yield self._event(name, response=self.whole())

    def block_opening(self, block: Block) -> Iterator[Json]:
        item: Json = (
            self._item(block) | {"status": "in_progress"} | ({} if block.kind == "call" else {"content": []})
        )
        yield self._event("output_item.added", output_index=block.index, item=item)
        if block.kind != "call":
            yield self._event("content_part.added", **self._place(block), part=_part(block))

    def delta(self, block: Block, text: str) -> Json:
        return self._text_event(block, "delta", delta=text)

    def block_closing(self, block: Block) -> Iterator[Json]:
        if block.kind == "call":
            yield self._text_event(block, "done", name=block.first.text, arguments=block.text)
        else:
            yield self._text_event(block, "done", text=block.text)
            yield self._event("content_part.done", **self._place(block), part=_part(block))
        yield self._event("output_item.done", output_index=block.index, item=self._item(block))

    def closing(self) -> Iterator[Json]:
        whole = self.whole()
        yield self._event(whole["status"], response=whole)

    def error_event(self, error: ApiError) -> Json:
        own = error.body["error"]
        told = {"type": "error", "sequence_number": next(self._numbers), "code": own["type"]}
        return told | {"message": own["message"], "param": own["param"], "error": own}

    def _item(self, block: Block) -> Json:
        is_cut = self.ending and self.ending.cause == "limit" and block is self.blocks[-1]
        item: Json = {"id": self._place(block)["item_id"], "status": "incomplete" if is_cut else "completed"}
        if block.kind == "call":
            call = {"call_id": block.first.call_id, "name": block.first.text, "arguments": block.text}
            return item | {"type": "function_call", **call}
        own: Json = {"type": "message", "role": "assistant"}
        return (
            item
            | (own if block.kind == "content" else {"type": "reasoning", "summary": []})
            | {"content": [_part(block)]}
        )

    def _place(self, block: Block) -> Json:
        place = {
            "item_id": f"{_ID_PREFIXES[block.kind]}_{self._id}{block.index}",
            "output_index": block.index,
        }
        return place if block.kind == "call" else place | {"content_index": 0}

    def _text_event(self, block: Block, stage: str, **values: object) -> Json:
        event = self._event(f"{_EVENT_NAMES[block.kind]}.{stage}", **self._place(block), **values)
        return event | {"logprobs": []} if block.kind == "content" else event

    def _event(self, name: str, /, **values: object) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **values}


def _part(block: Block) -> Json:
    part = {"type": _EVENT_NAMES[block.kind], "text": block.text}
    return part | {"annotations": []} if block.kind == "content" else part
