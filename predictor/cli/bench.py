"""`predictor bench`: speed against plain decoding, and with `--compare`, quality too."""

from __future__ import annotations

import dataclasses
import json
import logging
import os
from collections.abc import Mapping, Sequence
from typing import Any

from predictor.arguments import ModelArgument, PredictorArgument, reference_files
from predictor.cli.console import progress_bar, say, show, unwind_on_sigterm
from predictor.cli.flags import Given, parse_flags
from predictor.cli.output_file import OutputFile
from predictor.data_file import Example, read_data_file
from predictor.errors import PredictorError
from predictor.evaluation.sides import Side, plan_sides
from predictor.evaluation.tables import render
from predictor.files.writing import numbered
from predictor.installation import extra_command
from predictor.options.built_in import built_in_entry
from predictor.options.config_file import read_config
from predictor.options.declaration import CheckedOptions, Group, options_of
from predictor.options.kinds import Location, Strings
from predictor.options.layering import layered

ABOUT = "Measures speculative against plain decoding on the prompts in --data_file."
FORMAT, VERSION = "predictor-bench", 1
BENCH = Group("Benchmark", "files")
NAMES = Strings(most=32, longest=4096)
PREDICT_ONLY = ("prompt", "resume", "output_details", "trace", "verbose", "color")

logger = logging.getLogger("predictor")


@dataclasses.dataclass(kw_only=True)
class BenchArgument(CheckedOptions):
    methods: tuple[str, ...] = BENCH.option(
        (), NAMES, "Values of speculate_method, each run beside plain decoding."
    )
    compare: tuple[str, ...] = BENCH.option(
        (), NAMES, "YAML configs, compared on speed and quality. Flags override every one of them."
    )
    output_file: str = BENCH.option(
        "bench.json", Location("a path"), "Where the JSON goes. The plot goes beside it, as a .png."
    )


def run(words: Sequence[str]) -> int:
    classes = (BenchArgument, PredictorArgument, ModelArgument, BenchArgument)  # the last output_file counts
    given = parse_flags(_one_flag_a_value(words), "predictor bench", ABOUT, *classes)
    own, data_file = given.build(BenchArgument), given.build(ModelArgument).data_file
    if data_file is None:
        raise PredictorError("bench needs prompts; give --data_file")
    configs = _compared_configs(given, own) if own.compare else _method_configs(given, own)
    for name in PREDICT_ONLY:
        if any(values.get(name) for values in configs.values()):
            raise PredictorError(f"bench does not take {name}; leave it out")
    if any(values.get("draft_memory") not in (None, "none") for values in configs.values()):
        raise PredictorError(
            "bench does not take a draft_memory file, as each side starts empty; leave it out"
        )
    sides = plan_sides(configs, noise_floor=bool(own.compare))
    references = [path for side in sides for path in reference_files(side.arguments).values()]
    inputs = {"data_file": data_file, **numbered("input", [*own.compare, *given.config_paths, *references])}
    output = OutputFile(own.output_file, inputs, resume=False)
    plot = None if output.is_stream else OutputFile(_plot_path(own.output_file), inputs, resume=False)
    examples = read_data_file(data_file)

    result, interruption = _measure(sides, examples, with_quality=bool(own.compare))
    _report(result, output, plot)
    if interruption:
        raise interruption
    if failed := len(result["failures"]):
        raise PredictorError(f'{failed} of {len(examples)} prompts failed; see "failures" in {output.path}')
    return 0


def _one_flag_a_value(words: Sequence[str]) -> list[str]:
    """Rewrites `--compare A B` as `--compare A --compare B`, and `--methods` alike."""
    rewritten: list[str] = []
    flag = ""
    for word in words:
        if word.startswith("-"):
            flag = word.partition("=")[0]
        elif flag in ("--compare", "--methods") and rewritten[-1] != flag:
            rewritten.append(flag)
        rewritten.append(word)
    return rewritten


def _method_configs(given: Given, own: BenchArgument) -> dict[str, dict[str, Any]]:
    if own.methods and "speculate_method" in given.flags:
        raise PredictorError("both --methods and --speculate_method are given; leave one out")
    methods = own.methods or (given.build(PredictorArgument).speculate_method or "auto",)
    configs = {method: given.values | {"speculate_method": method} for method in methods}
    if given.values.get("draft_model_name_or_path"):
        entries = {method: built_in_entry("drafters", method) for method in methods}
        others = [method for method, entry in entries.items() if not (entry and entry.takes_draft_model)]
        if len(others) < len(entries):  # else loading refuses the flag
            for method in others:
                configs[method] |= {"draft_model_name_or_path": None, "draft_model_quant_type": ""}
    return configs


def _compared_configs(given: Given, own: BenchArgument) -> dict[str, dict[str, Any]]:
    if own.methods:
        raise PredictorError("both --methods and --compare are given; set speculate_method in each config")
    options = options_of(PredictorArgument, ModelArgument)
    configs = {
        path: layered(layered(given.config, read_config(path, options)), given.flags) for path in own.compare
    }
    for path, values in configs.items():
        for name in ("data_file", "output_file"):
            if values.get(name) != given.values.get(name):
                raise PredictorError(f"{path} sets {name}, which all configs share; give it as --{name}")
    if len({values.get("seed", 0) for values in configs.values()}) > 1:
        raise PredictorError("the configs have different seeds; give one for all with --seed")
    return configs


def _plot_path(output_file: str) -> str:
    stem, suffix = os.path.splitext(output_file)
    return (stem if suffix == ".json" else output_file) + ".png"


def _measure(
    sides: Sequence[Side], examples: Sequence[Example], with_quality: bool
) -> tuple[dict[str, Any], BaseException | None]:
    """The result, and what cut it short, if anything did once there were answers to keep."""
    from predictor.evaluation.figures import summarise  # not before now: these load numpy and Paddle
    from predictor.evaluation.trial import Trial

    trial = Trial(sides, examples, with_quality)
    unwind_on_sigterm()  # importing Paddle replaces the handler
    described = [
        {
            "name": side.name,
            "baseline": side.baseline,
            "description": trial.predictors[side.name].describe(),
            "arguments": {name: getattr(side.arguments, name) for name in options_of(PredictorArgument)},
        }
        for side in sides
    ]
    for side in described:
        say(f"{side['name']}: {side['description']}")
    machine, interruption = None, None
    try:
        with progress_bar(len(examples), 0) as bar:
            for count in trial.run():
                bar.update(count)
        say("Measuring the cost of a pass and the memory bandwidth")
        machine = trial.machine()
    except (KeyboardInterrupt, PredictorError) as error:
        if not trial.answers:
            raise
        interruption = error
        say(f"Keeping the answers to {len(trial.answers) // len(sides)} of {len(examples)} prompts")
    result = {
        "format": FORMAT,
        "version": VERSION,
        "interrupted": interruption is not None,
        "sides": described,
        "summary": summarise(trial.answers, {side.name: side.baseline for side in sides}),
        "machine": machine,
        "answers": trial.answers,
        "failures": trial.failures,
    }
    return result, interruption


def _report(result: Mapping[str, Any], output: OutputFile, plot: OutputFile | None) -> None:
    with output.opened(None, []):
        text = json.dumps(result, ensure_ascii=False, allow_nan=False, default=repr)
        output.write(text.encode("utf-8", "backslashreplace") + b"\n")
    if plot is None:  # the JSON may be on standard output, and must be alone there
        for line in render(result).splitlines():
            say(line)
    else:
        show(render(result))
        say(f"Wrote {output.path}")
        _write_plot(result, plot)


def _write_plot(result: Mapping[str, Any], output: OutputFile) -> None:
    try:
        from predictor.evaluation.plot import plot_png
    except ImportError:
        logger.warning("no plot without matplotlib; run %s", extra_command("plot"))
        return
    picture = plot_png(result)
    with output.opened(None, []):
        output.write(picture)
    say(f"Wrote {output.path}")
