"""Chat templates: finding one, and rendering it in Jinja's sandbox."""

import json
import os
import re
import secrets
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, TypeAlias

from jinja2 import nodes

from predictor.checkpoints import files
from predictor.errors import PredictorError, one_line
from predictor.text.prompt import Messages
from predictor.text.template_limits import Budget, OverLimit
from predictor.text.template_sandbox import Sandbox

_LONGEST_SOURCE = 2**17  # characters; the longest in use have about 20,000
_NONE: Mapping[str, Any] = {}
_MEND = "or set chat_template to another file or to none"
# Marks of a template that was copied together with what it stood in.
_WRAPPINGS = {
    "a Markdown code fence": re.compile(r"(?ms)\A(```|~~~).*\1\Z|^(```|~~~) ?(jinja|j2|django)"),
    "the quotes of a JSON or Python string": re.compile(
        r"""(?s)\A(["']).*\1,?\Z|\A["']?(tokenizer\.)?chat_template["']? ?[:=]"""
    ),
}
# A short conversation to try each role in. The digits pass unchanged through whatever is done to text.
_TRIALS = {
    tried: [{"role": role, "content": f"7351902{number}"} for number, role in enumerate(roles)]
    for tried, roles in [
        ("user", ["user"]),
        ("assistant", ["user", "assistant", "user"]),
        ("system", ["system", "user"]),
    ]
}


class ChatTemplate:
    """One Jinja template over `messages`, as transformers has them."""

    def __init__(self, source: str, origin: Path) -> None:
        self.source, self.origin = source, origin
        for wrapping, pattern in _WRAPPINGS.items():
            if pattern.search(source[:_LONGEST_SOURCE].strip()):
                raise PredictorError(
                    f"the chat template in {origin} was pasted with {wrapping}; keep only the Jinja text, "
                    'or save it as JSON: {"chat_template": "..."}'
                )
        self._template = _Compiled(source, origin)
        self._roles_in_parts: set[str] | None = None
        if "\n" not in source.strip() and any("\\n" in text for text in self._template.bare_texts):
            raise PredictorError(
                f"the chat template in {origin} has \\n where a line break is meant, as in a JSON string; "
                'write line breaks, or save it as JSON: {"chat_template": "..."}'
            )

    def render(
        self,
        messages: Messages,
        special_tokens: Mapping[str, str],
        variables: Mapping[str, Any] = _NONE,
        continues: bool = False,
    ) -> str:
        """The conversation, followed by the opening of the assistant's answer.

        If the answer `continues` the last message, the text ends where that does.
        """
        if self._roles_in_parts is None:
            self._roles_in_parts = self._find_roles_in_parts(special_tokens)
        if not continues:
            return self._render(_in_parts(messages, self._roles_in_parts), special_tokens, variables)
        end = f"9{secrets.randbelow(10**18):018}"
        marked = [*messages[:-1], messages[-1] | {"content": messages[-1]["content"] + end}]
        variables = {**variables, "add_generation_prompt": False}
        text, found, _ = self.render(marked, special_tokens, variables).partition(end)
        if not found:
            raise PredictorError(
                "the chat template leaves out the last message, so it can't be continued; remove it"
            )
        return text

    def _render(
        self, messages: Messages, special_tokens: Mapping[str, str], variables: Mapping[str, Any] = _NONE
    ) -> str:
        usual = {"messages": messages, "add_generation_prompt": True, "tools": None, "documents": None}
        return self._template.render({**special_tokens, **usual, **variables}, _budget(messages, variables))

    def _find_roles_in_parts(self, special_tokens: Mapping[str, str]) -> set[str]:
        """A multimodal model's template may write a role's text only if its content is a list of parts."""

        def shows(role: str, in_parts: set[str]) -> bool:
            text = next(message["content"] for message in _TRIALS[role] if message["role"] == role)
            try:
                return text in self._render(_in_parts(_TRIALS[role], in_parts), special_tokens)
            except PredictorError as error:
                if isinstance(error.__cause__, OverLimit):
                    raise
                return False

        found: set[str] = set()
        for role in _TRIALS:
            if not shows(role, found) and shows(role, found | {role}):
                found.add(role)
        return found


def _in_parts(messages: Messages, roles: Collection[str]) -> Messages:
    """A role that was not tried, such as a tool's, goes as the user's."""
    return [
        {**message, "content": [{"type": "text", "text": message["content"]}]}
        if (message["role"] if message["role"] in _TRIALS else "user") in roles
        else message
        for message in messages
    ]


class FragmentTemplate:
    """PaddleNLP's form: `system`, a `conversation` pair for each past turn, then `query`."""

    def __init__(self, fragments: Mapping[str, Any], origin: Path) -> None:
        system = fragments.get("system") or ""
        pair = fragments.get("conversation") or []
        query = fragments.get("query") or "{{ query }}"
        if not isinstance(pair, list) or not all(isinstance(part, str) for part in [system, query, *pair]):
            raise PredictorError(
                f"the chat template in {origin} is malformed; "
                "system and query must be strings, and conversation a list of strings"
            )
        self.source, self.origin = json.dumps([system, pair, query]), origin
        _refuse_long(self.source, origin)
        parts = [_Compiled(part, origin, keep_trailing_newline=True) for part in [system, query, *pair]]
        self._system, self._query, *self._pair = parts
        self._takes_system = any("system" in part.names for part in parts)

    def render(
        self,
        messages: Messages,
        special_tokens: Mapping[str, str],
        variables: Mapping[str, Any] = _NONE,
        continues: bool = False,
    ) -> str:
        """As in PaddleNLP, fragments do not see `special_tokens`."""
        if continues and messages[-1]["role"] == "assistant" and messages[1:]:
            return self.render(messages[:-1], special_tokens, variables) + str(messages[-1]["content"])
        if continues:
            raise PredictorError("the chat template can continue only an answer; end with the assistant's")
        budget = _budget(messages, variables)
        variables = {**variables, "is_training": False}
        if messages[0]["role"] == "system":
            if not self._takes_system:
                raise PredictorError("the chat template has no place for a system message; leave it out")
            variables["system"], messages = messages[0]["content"], messages[1:]
        past_turns = len(messages) // 2
        if [message["role"] for message in messages] != ["user", "assistant"] * past_turns + ["user"]:
            raise PredictorError(
                "the chat template needs user and assistant in turn, with user first and last; "
                "reorder the messages"
            )
        if past_turns and not self._pair:
            raise PredictorError("the chat template has no conversation fragments; give a single message")
        texts = [message["content"] for message in messages]
        variables["length"] = past_turns + 1
        parts = [self._system.render(variables, budget)]
        for index in range(past_turns):
            variables |= {"is_first": index == 0, "is_last": False}
            turn = {**variables, "index": index, "user": texts[2 * index], "bot": texts[2 * index + 1]}
            parts += [fragment.render(turn, budget) for fragment in self._pair]
        parts.append(self._query.render({**variables, "index": past_turns, "query": texts[-1]}, budget))
        return "".join(parts)


Template: TypeAlias = ChatTemplate | FragmentTemplate


def try_out(template: Template, special_tokens: Mapping[str, str]) -> list[str]:
    """Renders a few conversations, and returns all that follows each message's text in them.

    Refuses a template that runs away or drops the prompt. One may well refuse a role, so other faults
    are left for the prompt that meets them.
    """
    sequels, has_rendered, shows_user = [], False, False
    for messages in _TRIALS.values():
        try:
            text = template.render(messages, special_tokens)
        except PredictorError as error:
            if isinstance(error.__cause__, OverLimit):
                raise
            continue
        has_rendered = True
        shows_user |= any(m["content"] in text for m in messages if m["role"] == "user")
        sequels += [text.partition(message["content"])[2] for message in messages]
    if has_rendered and not shows_user:
        raise PredictorError(
            f"the chat template in {template.origin} leaves out the user's text; "
            f"have it write the content of each of `messages`, {_MEND}"
        )
    return sequels


def load_template(model_folder: Path, choice: str | None) -> Template | None:
    """`choice` is the chat_template option: None for the model's own, "none", or a file or folder."""
    if choice is None:
        return _from_folder(model_folder)
    if choice.lower() == "none":
        return None
    path = Path(os.path.expanduser(choice))
    if not choice or not os.path.exists(path):
        raise PredictorError(
            f"chat_template {choice!r:.200} is not a file or folder; give the path of one, or none"
        )
    template = _from_folder(path) if path.is_dir() else _from_file(path)
    if template is None:
        raise PredictorError(
            f"{path} holds no chat template; give Jinja text, or JSON with chat_template "
            "or with system, conversation and query"
        )
    return template


def _from_folder(folder: Path) -> Template | None:
    names = [files.JINJA_TEMPLATE, files.TOKENIZER_CONFIG, files.JSON_TEMPLATE]
    if _has_fragments(files.read_optional_json(folder / files.JSON_TEMPLATE)):
        names.insert(0, names.pop())  # PaddleNLP lets this file override the others
    for name in names:
        if os.path.lexists(folder / name) and (template := _from_file(folder / name)):
            return template
    return None


def _has_fragments(settings: Mapping[str, Any]) -> bool:
    return any(settings.get(key) for key in ("system", "conversation", "query"))


def _from_file(path: Path) -> Template | None:
    text = files.read_text(path)
    # Jinja opens with {{, {% or {#, never with a brace and a quote.
    if path.suffix.lower() != ".json" and not "".join(text[:200].split()).startswith('{"'):
        return ChatTemplate(text, path) if text.strip() else None
    settings = files.read_json(path)
    source = settings.get("chat_template")
    if not source:
        return FragmentTemplate(settings, path) if _has_fragments(settings) else None
    if isinstance(source, dict) and _has_fragments(source):
        return FragmentTemplate(source, path)
    if isinstance(source, list):
        named = (entry for entry in source if isinstance(entry, dict) and entry.get("name") == "default")
        source = next(named, {}).get("template")
    elif isinstance(source, dict):
        source = source.get("default")
    if not isinstance(source, str):
        raise PredictorError(
            f"chat_template in {path} is neither text nor a list with one named default; "
            "give a template's file as chat_template, or none"
        )
    return ChatTemplate(source, path)


class _Compiled:
    def __init__(self, source: str, origin: Path, keep_trailing_newline: bool = False) -> None:
        _refuse_long(source, origin)
        self._origin, self._sandbox = origin, Sandbox(keep_trailing_newline)
        try:
            tree = self._sandbox.parse(source)
            self.names = {node.name for node in tree.find_all(nodes.Name)}
            self.bare_texts = [node.data for node in tree.find_all(nodes.TemplateData)]
            self._template = self._sandbox.build(tree)
        except Exception as error:  # it is compiled as Python
            raise PredictorError(
                f"the chat template in {origin} is not valid Jinja ({one_line(error)}); mend it, {_MEND}"
            ) from error

    def render(self, variables: Mapping[str, Any], budget: Budget) -> str:
        try:
            return self._sandbox.render(self._template, variables, budget)
        except OverLimit as error:
            raise PredictorError(
                f"the chat template in {self._origin} is over its limits: {error}; mend it, {_MEND}"
            ) from error
        except Exception as error:  # a template's expressions can raise anything
            raise PredictorError(
                f"the chat template failed on this prompt ({one_line(error)}); "
                "change the messages, or set chat_template"
            ) from error


def _budget(messages: Messages, variables: Mapping[str, Any]) -> Budget:
    try:
        return Budget([messages, dict(variables)], len(messages) + len(variables.get("tools") or ()))
    except RecursionError:
        raise PredictorError("a message is nested too deeply; give plain fields") from None


def _refuse_long(source: str, origin: Path) -> None:
    if len(source) > _LONGEST_SOURCE:
        raise PredictorError(
            f"the chat template in {origin} has over {_LONGEST_SOURCE} characters; shorten it, {_MEND}"
        )
