"""Reads a request's messages, so that a template gets what the Python API would give it."""

from collections.abc import Mapping
from typing import Any

from predictor.server.encoding import Json
from predictor.server.errors import bad_field
from predictor.server.field_names import LACKING_IN_MESSAGES, ROLES
from predictor.server.fields import Fields, text_parts
from predictor.server.route_fields import MOST_MESSAGES
from predictor.server.settings import read_settings
from predictor.server.texts import Texts, refuse_long_text
from predictor.text.prompt import Messages, as_messages


def read_messages(fields: Fields, texts: Texts) -> Messages:
    given, field = fields.get("messages"), fields.origin("messages")
    if not isinstance(given, list) or not 1 <= len(given) <= MOST_MESSAGES:
        raise bad_field(field, f"must be a list of 1 to {MOST_MESSAGES} messages")
    if fields.adds_special_tokens(default=False) and texts.has_frame():
        raise bad_field("add_special_tokens", "is not supported with messages, whose template adds them")
    return as_messages([_message(f"messages[{index}]", message) for index, message in enumerate(given)])


def conversation_tokens(fields: Fields, texts: Texts, defaults: Mapping[str, Any]) -> list[int]:
    """Those that a chat with these fields would feed the model."""
    messages = read_messages(fields, texts)
    refuse_long_text("messages", sum(len(str(value)) for message in messages for value in message.values()))
    with fields.naming_settings():
        return texts.conversation_tokens(
            messages, read_settings(fields.of_chat(), texts.arguments, defaults, texts)
        )


def _message(field: str, message: object) -> Json:
    """As everywhere in a body, a null counts as left out."""
    if not isinstance(message, dict):
        raise bad_field(field, "must be an object with role and content")
    role = message.get("role")
    if not isinstance(role, str) or role not in ROLES:
        raise bad_field(f"{field}.role", f"must be one of {', '.join(ROLES)}")
    for name in LACKING_IN_MESSAGES:
        if message.get(name):
            raise bad_field(f"{field}.{name}", "is not supported; leave it out")
    kept = {
        name: value
        for name, value in message.items()
        if value is not None and name not in LACKING_IN_MESSAGES
    }
    for name in ("name", "tool_call_id", "reasoning_content"):
        if not isinstance(kept.get(name, ""), str):
            raise bad_field(f"{field}.{name}", "must be a string")
    if "content" in kept or role != "assistant":
        text_parts(f"{field}.content", kept.get("content"))
    return kept | {"role": ROLES[role]}
