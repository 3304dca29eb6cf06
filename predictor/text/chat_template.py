"""Chat templates: finding one, and rendering it in Jinja's sandbox."""

import json
import os
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, meta, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from predictor.checkpoints import files
from predictor.errors import PredictorError
from predictor.text.prompt import Messages


class ChatTemplate:
    """One Jinja template over `messages`, as transformers has them."""

    def __init__(self, source: str, origin: Path) -> None:
        self.source = source
        self._template = _compile(source, origin)

    def render(self, messages: Messages, special_tokens: Mapping[str, str]) -> str:
        """The conversation, followed by the opening of the assistant's answer."""
        variables = {"messages": messages, "add_generation_prompt": True, "tools": None, "documents": None}
        return _render(self._template, {**special_tokens, **variables})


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
        self.source = json.dumps([system, pair, query])
        self._system = _compile(system, origin, keep_trailing_newline=True)
        self._pair = [_compile(part, origin, keep_trailing_newline=True) for part in pair]
        self._query = _compile(query, origin, keep_trailing_newline=True)
        self._takes_system = any(
            "system" in meta.find_undeclared_variables(self._system.environment.parse(part))
            for part in [system, query, *pair]
        )

    def render(self, messages: Messages, special_tokens: Mapping[str, str]) -> str:
        """As in PaddleNLP, fragments do not see `special_tokens`."""
        variables: dict[str, Any] = {"is_training": False}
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
        parts = [_render(self._system, variables)]
        for index in range(past_turns):
            variables |= {"is_first": index == 0, "is_last": False}
            turn = {**variables, "index": index, "user": texts[2 * index], "bot": texts[2 * index + 1]}
            parts += [_render(fragment, turn) for fragment in self._pair]
        parts.append(_render(self._query, {**variables, "index": past_turns, "query": texts[-1]}))
        return "".join(parts)


def load_template(model_folder: Path, choice: str | None) -> ChatTemplate | FragmentTemplate | None:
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


def _from_folder(folder: Path) -> ChatTemplate | FragmentTemplate | None:
    names = [files.JINJA_TEMPLATE, files.TOKENIZER_CONFIG, files.JSON_TEMPLATE]
    if _has_fragments(files.read_optional_json(folder / files.JSON_TEMPLATE)):
        names.insert(0, names.pop())  # PaddleNLP lets this file override the others
    for name in names:
        if os.path.lexists(folder / name) and (template := _from_file(folder / name)):
            return template
    return None


def _has_fragments(settings: Mapping[str, Any]) -> bool:
    return any(settings.get(key) for key in ("system", "conversation", "query"))


def _from_file(path: Path) -> ChatTemplate | FragmentTemplate | None:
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


class _GenerationBlock(Extension):
    """{% generation %} marks the assistant's text for training. Here it only renders its body."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares this as an instance attribute)

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _raise_exception(message: object) -> NoReturn:
    raise TemplateError(str(message))


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which no model was trained on."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _compile(source: str, origin: Path, keep_trailing_newline: bool = False) -> Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=keep_trailing_newline,
        extensions=[loopcontrols, _GenerationBlock],
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    try:
        return environment.from_string(source)
    except Exception as error:  # it is compiled as Python, and its constants are worked out
        raise PredictorError(
            f"the chat template in {origin} is not valid Jinja ({files.one_line(error)}); "
            "mend it, or set chat_template to another file or to none"
        ) from error


def _render(template: Template, variables: Mapping[str, Any]) -> str:
    try:
        return template.render(variables)
    except Exception as error:  # a template's expressions can raise anything
        raise PredictorError(
            f"the chat template failed on this prompt ({files.one_line(error)}); "
            "change the messages, or set chat_template"
        ) from error
