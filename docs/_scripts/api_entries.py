"""The public names as Markdown. It reads their source, since only that holds an attribute's docstring."""

import ast
import builtins
import collections.abc
import inspect
import re
import typing
from collections.abc import Iterator
from itertools import pairwise

import predictor
from predictor.options.declaration import CheckedOptions, options_of

CONSTRUCTED_BY_USERS = {"Draft", "Explanation", "Predictor", "Terms", "Verdict"}
# Our private types, as all that is promised of them; and those that the page explains in words.
PROMISED = {"Rows": "Sequence[Row]", "Settings": "Mapping[str, Any]"}
EXPLAINED = {"Prompt", "Distribution", "NDArray", "ArrayLike"}
PUBLIC = {*predictor.__all__, *dir(builtins), *collections.abc.__all__, *typing.__all__, *EXPLAINED}
LINE = 88


def annotation(node: ast.expr) -> str:
    text = re.sub(r"'([A-Z]\w*)'", r"\1", ast.unparse(node))
    text = re.sub(r"NDArray\[.*?\]", "NDArray", text)
    text = re.sub(r"\w+", lambda word: PROMISED.get(word[0], word[0]), text)
    if private := {name.id for name in ast.walk(ast.parse(text)) if isinstance(name, ast.Name)} - PUBLIC:
        raise ValueError(f"the public type {text} names {', '.join(private)}, which is private")
    return text


def explanation(name: str, docstring: str | None) -> str:
    if not docstring:
        raise ValueError(f"{name} is public, so it needs a docstring")
    return inspect.cleandoc(docstring).strip()


def parameter(name: str, kind: ast.expr | None, default: ast.expr | None) -> str:
    text = f"{name}: {annotation(kind)}" if kind else name
    if isinstance(default, ast.Call):  # a dataclass's field()
        return f"{text} = ..."
    return f"{text} = {ast.unparse(default)}" if default else text


def parameters(function: ast.FunctionDef) -> list[str]:
    given = function.args
    positional = given.posonlyargs + given.args
    defaults = [None] * (len(positional) - len(given.defaults)) + given.defaults + given.kw_defaults
    pairs = zip(positional + given.kwonlyargs, defaults, strict=True)
    words = [parameter(one.arg, one.annotation, default) for one, default in pairs]
    if given.kwonlyargs:
        words.insert(len(positional), "*")
    if given.posonlyargs:
        words.insert(len(given.posonlyargs), "/")
    if given.kwarg:
        words.append(parameter(f"**{given.kwarg.arg}", given.kwarg.annotation, None))
    return [word for word in words if word != "self"]


def call(name: str, words: list[str], result: ast.expr | None = None) -> str:
    ending = f" -> {annotation(result)}" if result else ""
    text = f"{name}({', '.join(words)}){ending}"
    if len(text) > LINE:
        text = f"{name}(\n" + "".join(f"    {word},\n" for word in words) + f"){ending}"
    return text


def code(*calls: str) -> str:
    return "\n".join(["```py", *calls, "```"])


def signatures(name: str, body: list[ast.stmt]) -> str:
    """A function's overloads, if it has any."""
    found = [node for node in body if isinstance(node, ast.FunctionDef) and node.name == name]
    return code(*(call(name, parameters(node), node.returns) for node in found[:-1] or found))


def source_of(value: type) -> typing.Any:
    return ast.parse(inspect.getsource(value)).body[0]


def members(cls: type) -> Iterator[tuple[str, typing.Any, str]]:
    """Each one's name, statement and text. Options are left to the page of flags."""
    options = options_of(cls) if issubclass(cls, CheckedOptions) else {}
    for node, after in pairwise([*source_of(cls).body, None]):
        match node:
            case ast.FunctionDef(name=name) if "overload" not in map(ast.unparse, node.decorator_list):
                docstring = ast.get_docstring(node)
            case ast.AnnAssign(target=ast.Name(id=name)) | ast.Assign(targets=[ast.Name(id=name)]):
                docstring = ast.literal_eval(after.value) if isinstance(after, ast.Expr) else None
            case _:
                continue
        if not (name.startswith("_") or name in options or ":meta private:" in (docstring or "")):
            yield name, node, explanation(f"{cls.__name__}.{name}", docstring)


def heading(cls: type) -> list[str]:
    """How the class is made, and what it is."""
    name, node = cls.__name__, source_of(cls)
    parts = [explanation(name, ast.get_docstring(node))]
    if bases := [base for base in cls.__mro__[1:-1] if base.__name__ in PUBLIC and base is not tuple]:
        parts[0] += f" It extends `{bases[0].__name__}`."
    if issubclass(cls, CheckedOptions):
        return [code(call(name, ["**options"])), *parts]
    if name not in CONSTRUCTED_BY_USERS:
        return parts
    if init := next((one for one in node.body if getattr(one, "name", "") == "__init__"), None):
        return [code(call(name, parameters(init))), *parts]
    star = ["*"] * ("kw_only=True" in "".join(map(ast.unparse, node.decorator_list)))
    fields = [parameter(field, one.annotation, one.value) for field, one, _ in members(cls)]
    return [code(call(name, star + fields)), *parts]


def class_entry(cls: type) -> list[str]:
    attributes, methods = [], []
    for name, node, text in members(cls):
        decorators = " ".join(map(ast.unparse, getattr(node, "decorator_list", ())))
        if isinstance(node, ast.FunctionDef) and "property" not in decorators:
            duty = "**A subclass must define it.** " * ("abstractmethod" in decorators)
            methods += [f"#### {cls.__name__}.{name}", signatures(name, source_of(cls).body), duty + text]
        else:
            kind = getattr(node, "annotation", None) or getattr(node, "returns", None)
            default = getattr(node, "value", None) if inspect.isabstract(cls) or not kind else None
            attributes.append(f"- `{parameter(name, kind, default)}`: {' '.join(text.split())}")
    return [*heading(cls), *filter(None, ["\n".join(attributes)]), *methods]


def api(*names: str) -> str:
    parts = []
    for name in names:
        parts.append(f"### {name}")
        if inspect.isclass(value := getattr(predictor, name)):
            parts += class_entry(value)
        else:
            parts += [signatures(name, [source_of(value)]), explanation(name, value.__doc__)]
    return "\n\n".join(parts) + "\n"
