"""Reads a YAML file of options."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import yaml

from predictor.errors import PredictorError
from predictor.files.reading import read_text
from predictor.options.declaration import Option, did_you_mean
from predictor.options.escapes import as_meant

MAX_CONFIG_MIB = 1
MAX_CONFIG_DEPTH = 32


class _Loader(yaml.SafeLoader):
    """Reads 1e-5 as the number that JSON takes it for; YAML 1.1 would make it a string."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        mapping = super().construct_mapping(node, deep)
        if len(mapping) < len(node.value):
            raise ValueError("a key of this mapping is set twice; remove one")
        return mapping


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+$"), list("-+0123456789")
)


def read_config(path: str, options: Mapping[str, Option]) -> dict[str, object]:
    """The checked values that the file sets. A null sets nothing."""
    text = read_text(path, "config file", MAX_CONFIG_MIB)
    try:
        _refuse_unbounded_structure(path, text)
        root = yaml.compose(text, _Loader)
        if root is None or _is_null(root):
            return {}
        if not isinstance(root, yaml.MappingNode):
            raise PredictorError(f"{path} is not a YAML mapping; write one `name: value` on each line")
        return _checked_values(path, root, options)
    except yaml.MarkedYAMLError as error:
        cause = " ".join(filter(None, (error.context, error.problem)))
        hint = "; replace its no-break spaces with plain ones" if "\xa0" in text else ""
        raise PredictorError(f"{_place(path, error.problem_mark)}: not valid YAML ({cause}){hint}") from None
    except yaml.YAMLError as error:
        raise PredictorError(f"{path} is not valid YAML ({str(error).splitlines()[0]})") from None


def _place(path: str, mark: Any) -> str:
    return f"{path}, line {mark.line + 1}"


def _refuse_unbounded_structure(path: str, text: str) -> None:
    """Deep nesting overflows the parser's stack, and a few aliases can stand for gigabytes."""
    depth = 0
    for event in yaml.parse(text, _Loader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        where = _place(path, event.start_mark)
        if depth > MAX_CONFIG_DEPTH:
            raise PredictorError(f"{where}: nested over {MAX_CONFIG_DEPTH} levels deep; flatten it")
        if isinstance(event, yaml.AliasEvent):
            raise PredictorError(f"{where}: YAML aliases are not supported; write the value out")


def _checked_values(path: str, root: yaml.MappingNode, options: Mapping[str, Option]) -> dict[str, object]:
    values: dict[str, object] = {}
    seen: set[str] = set()
    for key, node in root.value:
        where = _place(path, key.start_mark)
        name = key.value.lstrip("-").replace("-", "_") if isinstance(key, yaml.ScalarNode) else ""
        if name == "config":
            raise PredictorError(f"{where}: a config cannot name another; copy that one's keys here")
        if name not in options:
            hint = did_you_mean(name, options) or "; `predictor --help` lists the names"
            raise PredictorError(f"{where}: unknown key {name!r:.80}{hint}")
        if name in seen:
            raise PredictorError(f"{where}: {name} is set twice; remove one")
        seen.add(name)
        if _is_null(node) and not node.value:
            raise PredictorError(f"{where}: {name} has no value; give one, or remove the line")
        try:
            if not _is_null(node):
                values[name] = options[name].checked(name, _value_of(name, node))
        except ValueError as error:  # also PyYAML's, for a date or number that only looks like one
            raise PredictorError(f"{where}: {error}") from None
    return values


def _is_null(node: yaml.Node) -> bool:
    return bool(node.tag == "tag:yaml.org,2002:null")


def _value_of(name: str, node: yaml.Node) -> object:
    """Scalars stay as typed, like a flag's value: YAML would turn `stop: no` into False and 010 into 8."""
    if isinstance(node, yaml.ScalarNode):
        return node.value if node.style == '"' else as_meant(name, node.value)  # YAML has read the escapes
    if isinstance(node, yaml.SequenceNode):
        return [_value_of(name, item) for item in node.value]
    try:
        return _Loader("").construct_document(node)
    except (LookupError, AttributeError, OverflowError):  # PyYAML trusts a tag, as in `!!bool maybe`
        raise ValueError("a value is not of the type that its tag names; remove the tag") from None
