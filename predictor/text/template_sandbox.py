"""Jinja as transformers sets it up for chat templates, with every operation held to a budget."""

import json
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import datetime
from functools import partial, wraps
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes, pass_context
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from predictor.text.template_limits import FORESEEN, Budget

# These serve web pages and bytes, and can take any time.
_DROPPED_FILTERS = ("pprint", "striptags", "urlize", "wordwrap")
_DROPPED_METHODS = ("encode", "to_bytes", "translate", "striptags", "fromkeys")
_MADE, _CONCAT = "(made)", "(concat)"  # filters that no template can spell
_SIZED = (dict, list, tuple)
_LONGEST_DATE_PATTERN = 256


class Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(["+", "*", "**", "%"])

    def __init__(self, keep_trailing_newline: bool) -> None:
        self._running = threading.local()  # holds the budget of the rendering in this thread
        super().__init__(
            trim_blocks=True,
            lstrip_blocks=True,
            keep_trailing_newline=keep_trailing_newline,
            extensions=[loopcontrols, _GenerationBlock],
            # With these two, compiling works out no expression.
            optimized=False,
            finalize=pass_context(lambda context, value: self._budget.made(str(value))),
        )
        filters: dict[str, Any] = {**self.filters, "tojson": self._to_json}
        self.filters = {
            name: self._limited(name, function)
            for name, function in filters.items()
            if name not in _DROPPED_FILTERS
        }
        self.filters[_MADE] = lambda value: self._budget.made(value)
        self.filters[_CONCAT] = lambda parts: self.concat(map(str, parts))
        del self.globals["lipsum"]
        self.globals.update(raise_exception=_raise_exception, strftime_now=_now, namespace=_Namespace)

    def build(self, tree: nodes.Template) -> Template:
        return self.from_string(_Checks().visit(tree).set_environment(self))

    def render(self, template: Template, variables: Mapping[str, Any], budget: Budget) -> str:
        self._running.budget = budget
        try:
            return template.render(variables)
        finally:
            del self._running.budget

    @property
    def _budget(self) -> Budget:
        budget: Budget = self._running.budget
        return budget

    def concat(self, pieces: Iterable[str]) -> str:
        return self._budget.join(pieces)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        is_dropped = attr in _DROPPED_METHODS and callable(value)
        return not is_dropped and super().is_safe_attribute(obj, attr, value)

    def getitem(self, obj: Any, argument: Any) -> Any:
        self._budget.tick()  # a filter may look up a long path in each of many items
        return self._taken_from(obj, super().getitem(obj, argument))

    def getattr(self, obj: Any, attribute: str) -> Any:
        return self._taken_from(obj, super().getattr(obj, attribute))

    def _taken_from(self, owner: object, value: Any) -> Any:
        """The size of a namespace or a loop leaves out what it holds, so that counts at each use."""
        if not isinstance(owner, _SIZED):
            self._budget.spend(self._budget.size(value))
        return value

    def call_test(self, *args: Any, **kwargs: Any) -> Any:
        self._budget.tick()
        return super().call_test(*args, **kwargs)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        budget = self._budget
        budget.foresee_operator(operator, left, right)
        return budget.made(self.binop_table[operator](left, right))

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        budget = self._budget
        budget.tick()
        method = getattr(function, "__wrapped__", function)  # Jinja wraps str.format
        owner, name = getattr(method, "__self__", None), getattr(method, "__name__", None)
        if isinstance(owner, str) and name == "join" and args:
            args = (list(args[0]), *args[1:])
            budget.foresee(name, args[0], [owner])
        elif isinstance(owner, str) and name in FORESEEN:
            given = [value for key, value in kwargs.items() if key not in ("_loop_vars", "_block_vars")]
            budget.foresee(name, owner, [*args, *given])
        return budget.made(super().call(context, function, *args, **kwargs), isinstance(owner, str))

    def _limited(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        first = int(hasattr(function, "jinja_pass_arg"))  # then Jinja puts an argument of its own first

        @wraps(function)
        def limited(*given: Any, **kwargs: Any) -> Any:
            budget, args = self._budget, list(given)
            if name in ("join", "sum"):
                args[first] = budget.made(list(args[first]))
            if name in FORESEEN:
                budget.foresee(name, args[first], [*args[first + 1 :], *kwargs.values()])
            result = function(*args, **kwargs)
            if isinstance(result, Iterator) and name in ("batch", "slice"):
                return map(budget.made, result)
            return budget.made(result, isinstance(args[first], str))

        return limited

    def _to_json(
        self,
        value: object,
        ensure_ascii: bool = False,
        indent: int | None = None,
        separators: tuple[str, str] | None = None,
        sort_keys: bool = False,
    ) -> str:
        """Jinja's own filter escapes HTML and sorts keys, which no model was trained on."""
        encoder = partial(json.JSONEncoder, ensure_ascii=ensure_ascii, sort_keys=sort_keys)
        return self.concat(encoder(indent=indent, separators=separators).iterencode(value))


class _Checks(NodeTransformer):
    """Sends through the budget what Jinja would otherwise compile to bare Python."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node)
        if isinstance(node, nodes.Concat):
            return _filtered(nodes.List(node.nodes), _CONCAT)
        if isinstance(node, nodes.For):
            node.body.insert(0, nodes.ExprStmt(_filtered(nodes.Const(None), _MADE), lineno=node.lineno))
            node.test = node.test and _filtered(node.test, _MADE)
        is_slice = isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Slice)
        is_tuple = isinstance(node, nodes.Tuple) and node.ctx == "load"
        if is_slice or is_tuple or isinstance(node, nodes.List | nodes.Dict | nodes.Compare | nodes.Test):
            return _filtered(node, _MADE)
        return node


def _filtered(node: nodes.Node, name: str) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno or 1)


class _Namespace(Namespace):
    def __repr__(self) -> str:
        return "<Namespace>"  # it can change, so the size of its contents is not known


class _GenerationBlock(Extension):
    """{% generation %} marks the assistant's text for training. Here it only renders its body."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares this as an instance attribute)

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _raise_exception(message: object) -> NoReturn:
    raise TemplateError(str(message))


def _now(pattern: str) -> str:
    if len(pattern) > _LONGEST_DATE_PATTERN:
        raise TemplateError(f"strftime_now takes at most {_LONGEST_DATE_PATTERN} characters")
    return datetime.now().strftime(pattern)
