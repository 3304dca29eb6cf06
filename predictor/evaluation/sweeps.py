"""Multiplies a benchmark's configs by the values that `--sweep` lists."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from predictor.arguments import ModelArgument, PredictorArgument
from predictor.errors import PredictorError
from predictor.options.built_in import built_in_entry, built_in_names
from predictor.options.declaration import did_you_mean, options_of
from predictor.options.escapes import as_meant
from predictor.options.layering import layered

MOST_CONFIGS = 128
SHARED = ("data_file", "encoding", "prompt_template", "output_file")  # by all sides
STRATEGY, OPTIONS = "speculate_verify_strategy", "speculate_verify_options"

_FLAGS = options_of(PredictorArgument)
_PIECE = re.compile(r'"(?:\\.|[^"\\])*"|.', re.DOTALL)


class Sweep(NamedTuple):
    name: str
    values: tuple[str, ...]  # as typed


class Config(NamedTuple):
    source: str  # the file or method that it comes from
    values: Mapping[str, Any]
    swept: Mapping[str, str] = {}  # as typed, in the order of the sweeps

    @property
    def name(self) -> str:
        return " ".join([self.source, *(f"{name}={value}" for name, value in self.swept.items())]).lstrip()


def parse_sweeps(typed: Sequence[str], flags: Mapping[str, Any]) -> list[Sweep]:
    """`flags` are those that were given one value."""
    sweeps: dict[str, Sweep] = {}
    for text in typed:
        name, equals, listed = text.partition("=")
        name = name.strip().lstrip("-").replace("-", "_")
        if not (name.isidentifier() and equals and listed):
            raise PredictorError(f"--sweep {text!r:.80} is not NAME=V1,V2; write it as in strength=0,1,2")
        if name in ("config", *SHARED, *options_of(ModelArgument)):
            mend = "use --compare" if name == "config" else "run bench once for each value"
            raise PredictorError(f"{name} can't be swept; {mend}")
        if name in sweeps:
            raise PredictorError(f"{name} is swept twice; list all its values in one --sweep")
        if name in flags:
            raise PredictorError(f"both --{name} and --sweep {name} are given; leave one out")
        values = _split(listed)
        if len(set(values)) < len(values):
            raise PredictorError(f"--sweep {name} lists a value twice; remove one")
        sweeps[name] = Sweep(name, values)
    return list(sweeps.values())


def _split(listed: str) -> tuple[str, ...]:
    """At commas, but for those within JSON's brackets or quotes."""
    values, depth = [""], 0
    for piece in _PIECE.findall(listed):
        depth += (piece in ("[", "{")) - (piece in ("]", "}"))
        if piece == "," and depth <= 0:
            values.append("")
        else:
            values[-1] += piece
    return tuple(value.strip() for value in values)


def expand(configs: Sequence[Config], sweeps: Sequence[Sweep]) -> list[Config]:
    """The grid. A verifier's option multiplies only the configs whose verifier has it."""
    grid = list(configs)
    # Whether an option applies depends on the verifier, which another sweep may set.
    for sweep in sorted(sweeps, key=lambda one: (_is_verifiers(one.name), one.name != STRATEGY)):
        if not any(_takes(config, sweep.name) for config in grid):
            raise PredictorError(_unknown(sweep.name, grid))
        if sum(len(sweep.values) if _takes(config, sweep.name) else 1 for config in grid) > MOST_CONFIGS:
            raise PredictorError(f"the sweeps make over {MOST_CONFIGS} sides; list fewer values")
        grid = [varied for config in grid for varied in _varied(config, sweep)]
    return [
        config._replace(swept={name: config.swept[name] for name, _ in sweeps if name in config.swept})
        for config in grid
    ]


def _is_verifiers(name: str) -> bool:
    entries = (built_in_entry("verifiers", verifier) for verifier in built_in_names("verifiers"))
    return name not in _FLAGS or any(name in entry.options for entry in entries)


def _takes(config: Config, name: str) -> bool:
    if not _is_verifiers(name):
        return True
    if (choice := config.values.get(STRATEGY)) is None:
        return name in _FLAGS  # such a flag may itself pick the verifier
    entry = built_in_entry("verifiers", choice)
    return entry is None or name in entry.keywords or name in entry.options


def _unknown(name: str, grid: Sequence[Config]) -> str:
    entries = {verifier: built_in_entry("verifiers", verifier) for verifier in built_in_names("verifiers")}
    owners = {
        key: verifier for verifier, entry in entries.items() for key in (*entry.keywords, *entry.options)
    }
    used = " or ".join(dict.fromkeys(str(config.values.get(STRATEGY) or "exact") for config in grid))
    if name in owners:
        return f"--sweep {name} is not an option of {used}; give --{STRATEGY} {owners[name]}"
    hint = did_you_mean(name, [*owners, *_FLAGS]) or "; `predictor --help` lists the flags"
    return f"--sweep {name:.80} is neither a flag of the model nor an option of {used}{hint}"


def _varied(config: Config, sweep: Sweep) -> list[Config]:
    if not _takes(config, sweep.name):
        return [config]
    return [
        Config(config.source, _with(config.values, sweep.name, typed), {**config.swept, sweep.name: typed})
        for typed in sweep.values
    ]


def _with(values: Mapping[str, Any], name: str, typed: str) -> dict[str, Any]:
    if name in _FLAGS:
        return layered(values, {name: _FLAGS[name].checked(f"--sweep {name}", as_meant(name, typed))})
    entry = built_in_entry("verifiers", values[STRATEGY])
    option = entry.checked(values[STRATEGY], {name: typed}) if entry else {name: _json_or_text(typed)}
    return {**values, OPTIONS: {**values.get(OPTIONS, {}), **option}}


def _json_or_text(typed: str) -> Any:
    try:
        value = json.loads(typed)
        json.dumps(value, allow_nan=False)  # the result file must be able to hold it
    except (ValueError, RecursionError):
        return typed
    return value
