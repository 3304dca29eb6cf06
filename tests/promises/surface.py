"""Lists the public surface, a line for each promise: python -m tests.promises.surface"""

import contextlib
import dataclasses
import inspect
import re
import sys
from pathlib import Path
from unittest import mock

import predictor
from predictor.arguments import REQUEST_OPTIONS
from predictor.cli import bench, chat, main, serve
from predictor.cli.flags import command_options
from predictor.options.declaration import CheckedOptions, options_of
from predictor.options.text_files import SUFFIX
from predictor.server.app import create_app
from predictor.server.arguments import ServerArgument
from predictor.server.field_names import ALIASES

PROTOCOLS = ("__len__", "__next__")
VARIABLE = re.compile(r'"((?:PREDICTOR|SPECULATE|INFER_WITH_REFERENCE)_[A-Z_]+)"')
REFUSED = {"chat": chat.REFUSED, "serve": serve.REFUSED, "bench": bench.PREDICT_ONLY}


def signature(function):
    """Names, kinds and defaults. Annotations are spelt differently from one Python to the next."""
    whole = inspect.signature(function)
    parameters = [p.replace(annotation=p.empty) for p in whole.parameters.values() if p.name != "self"]
    return str(inspect.Signature(parameters))


def members(name, cls):
    fields = {field.name for field in dataclasses.fields(cls)} if dataclasses.is_dataclass(cls) else set()
    ours = [base for base in cls.__mro__ if base.__module__.startswith("predictor")]
    declared = {member for base in ours for member in (*vars(base), *inspect.get_annotations(base))}
    declared -= (
        {field.name for field in dataclasses.fields(cls) if "private" in field.metadata} if fields else set()
    )
    if issubclass(cls, CheckedOptions):
        declared -= fields  # these are listed with their defaults, as flags
    for member in sorted(member for member in declared if not member.startswith("_") or member in PROTOCOLS):
        value = inspect.getattr_static(cls, member, None)
        if ":meta private:" in (inspect.getdoc(value) or ""):  # as in the API reference
            continue
        if inspect.isfunction(value):
            yield f"{name}.{member}{signature(value)}"
        else:
            yield f"{name}.{member}" + (f" = {value!r}" if isinstance(value, int | float) else "")


def python_lines():
    constructed_by_users = {"Draft", "Explanation", "Predictor", "Terms", "Verdict"}
    for name in predictor.__all__:
        value = getattr(predictor, name)
        yield name + (signature(value) if inspect.isfunction(value) or name in constructed_by_users else "")
        if inspect.isclass(value):
            yield from members(name, value)


def option_lines(place, options):
    for name, option in options.items():
        yield f"{place}{name} = {option.default!r}"
        yield from (f"{place}{name} takes {value!r}" for value in getattr(option.kind, "names", ()))
        if hasattr(option.kind, "least"):
            yield f"{place}{name} takes {option.kind.least} to {option.kind.most}"


def options_of_command(run):
    with (
        mock.patch.object(sys.modules[run.__module__], "parse_flags", side_effect=SystemExit) as parse,
        contextlib.suppress(SystemExit),
    ):
        run([])
    return command_options(*parse.call_args.args[3:])


def surface():
    lines = [f"python {line}" for line in python_lines()]
    shared = options_of(predictor.PredictorArgument, predictor.ModelArgument)
    for cls in (predictor.PredictorArgument, predictor.ModelArgument):
        lines += option_lines(f"option {cls.__name__}.", options_of(cls))
    lines += [f"request {name}" for name in REQUEST_OPTIONS]
    for command, run in main.COMMANDS.items():
        options = options_of_command(run)
        if shared.keys() <= options.keys():
            refused = ", ".join(sorted(REFUSED.get(command, ())))
            lines.append(f"command {command} takes every option" + (f" but {refused}" if refused else ""))
            options = {name: option for name, option in options.items() if option != shared.get(name)}
            for name in REFUSED.get(command, ()):  # it is refused from a file too
                options.pop(name + SUFFIX, None)
        lines += option_lines(f"command {command} --", options)
    lines += [f"exit {name} = {code}" for name, code in vars(main).items() if name.startswith("EXIT_")]
    source = "".join(
        path.read_text(encoding="utf-8") for path in Path(predictor.__file__).parent.rglob("*.py")
    )
    lines += [f"variable {name}" for name in sorted(set(VARIABLE.findall(source)))]
    app = create_app(predictor.PredictorArgument(), ServerArgument(), lambda: None)
    lines += [f"route {method} {route.path}" for route in app.routes for method in sorted(route.methods)]
    return lines + [f"field {alias} sets {name}" for alias, name in ALIASES.items()]


if __name__ == "__main__":
    print("\n".join(surface()))
