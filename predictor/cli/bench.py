"""`predictor bench`: speed against plain decoding, and what that speed costs in quality."""

from __future__ import annotations

import dataclasses
import json
import logging
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from predictor.arguments import ModelArgument, PredictorArgument, reference_files
from predictor.cli.best_config import config_output, config_text
from predictor.cli.console import progress_bar, say, show, unwind_on_sigterm
from predictor.cli.flags import Given, command_options, parse_flags
from predictor.cli.output_file import OutputFile
from predictor.data.examples import Example
from predictor.data.reading import read_prompts
from predictor.errors import PredictorError
from predictor.evaluation.sides import Side, plan_sides
from predictor.evaluation.sweeps import SHARED, Config, expand, parse_sweeps
from predictor.evaluation.tables import render
from predictor.files.writing import numbered
from predictor.installation import extra_command
from predictor.options.built_in import built_in_entry
from predictor.options.declaration import CheckedOptions, Group
from predictor.options.kinds import Location, Number, Strings, Text

if TYPE_CHECKING:
    from predictor.evaluation.accuracy import Metric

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
    sweep: tuple[str, ...] = BENCH.option(
        (), NAMES, "NAME=V1,V2: a side for each value of a flag or a verifier's option. Several make a grid."
    )
    metric: str | None = BENCH.option(
        None,
        Text(),
        "Scores each answer against its line's tgt: exact, contains, number, rouge_l or file.py:function.",
    )
    accuracy_margin: float = BENCH.option(
        0.05, Number(0, 1), "A lossy side is recommended only if a greater loss of accuracy is ruled out."
    )
    best_config: str | None = BENCH.option(
        None, Location("a path"), "Write the recommended setting to this YAML file, for --config."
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
    with_quality = bool(own.compare or own.sweep or own.metric is not None or own.best_config)
    compared = _compared_configs(given, own)
    sides = plan_sides(
        _configs(given, own, compared), noise_floor=bool(own.compare or own.sweep or own.metric)
    )
    metric = None if own.metric is None else _load_metric(own.metric)
    read = list(dict.fromkeys(path for one in (given, *compared.values()) for path in one.config_paths))
    read += [path for side in sides for path in _files_read(side)]
    read += [metric.path] if metric and metric.path else []
    inputs = {"data_file": data_file, **numbered("input", read)}
    output = OutputFile(own.output_file, inputs, resume=False)
    plot = None if output.is_stream else OutputFile(_plot_path(own.output_file), inputs, resume=False)
    others = {**inputs, "output_file": output.path, "the plot": plot.path if plot else None}
    best = config_output(own.best_config, others) if own.best_config else None
    examples = read_prompts(data_file, given.values.get("prompt_template"), given.values.get("encoding"))
    if metric:
        metric.check_targets(examples)

    result, interruption = _measure(sides, examples, with_quality, metric, own.accuracy_margin)
    _report(result, output, plot)
    if best:
        _write_best(next(side for side in sides if side.name == result["recommendation"]["side"]), best)
    if interruption:
        raise interruption
    for key, what in (("failures", "failed"), ("metric_failures", "could not be scored")):
        if failed := len(result[key]):
            raise PredictorError(f'{failed} of {len(examples)} prompts {what}; see "{key}" in {output.path}')
    return 0


def _one_flag_a_value(words: Sequence[str]) -> list[str]:
    """Rewrites `--compare A B` as `--compare A --compare B`, and `--methods` and `--sweep` alike."""
    rewritten: list[str] = []
    flag = ""
    for word in words:
        if word.startswith("-"):
            flag = word.partition("=")[0]
        elif flag in ("--compare", "--methods", "--sweep") and rewritten[-1] != flag:
            rewritten.append(flag)
        rewritten.append(word)
    return rewritten


def _configs(given: Given, own: BenchArgument, compared: Mapping[str, Given]) -> list[Config]:
    sweeps = parse_sweeps(own.sweep, given.flags)
    sweeps_method = any(sweep.name == "speculate_method" for sweep in sweeps)
    if own.methods and (sweeps_method or "speculate_method" in given.flags) and not own.compare:
        other = "--sweep speculate_method" if sweeps_method else "--speculate_method"
        raise PredictorError(f"both --methods and {other} are given; leave one out")
    if own.compare:
        configs = [Config(path, one.values) for path, one in compared.items()]
    elif sweeps_method:
        configs = [Config("", given.values)]
    else:
        methods = dict.fromkeys(own.methods or [given.build(PredictorArgument).speculate_method or "auto"])
        configs = [Config(method, given.values | {"speculate_method": method}) for method in methods]
    configs = expand(configs, sweeps)
    for name in PREDICT_ONLY:
        if any(config.values.get(name) for config in configs):
            raise PredictorError(f"bench does not take {name}; leave it out")
    if any(config.values.get("draft_memory") not in (None, "none") for config in configs):
        raise PredictorError(
            "bench does not take a draft_memory file, as each side starts empty; leave it out"
        )
    return _without_unused_draft_model(configs) if own.methods or sweeps_method else configs


def _without_unused_draft_model(configs: list[Config]) -> list[Config]:
    entries = [built_in_entry("drafters", config.values["speculate_method"]) for config in configs]
    takes = [bool(entry and entry.takes_draft_model) for entry in entries]
    if not any(takes):  # loading then refuses the flag
        return configs
    unset = {"draft_model_name_or_path": None, "draft_model_quant_type": ""}
    return [
        config if is_taken else config._replace(values={**config.values, **unset})
        for config, is_taken in zip(configs, takes, strict=True)
    ]


def _compared_configs(given: Given, own: BenchArgument) -> dict[str, Given]:
    if own.methods and own.compare:
        raise PredictorError("both --methods and --compare are given; set speculate_method in each config")
    options = command_options(PredictorArgument, ModelArgument)
    configs = {path: given.with_config(path, options) for path in own.compare}
    for path, one in configs.items():
        for name in SHARED:
            if one.values.get(name) != given.values.get(name):
                raise PredictorError(f"{path} sets {name}, which all configs share; give it as --{name}")
    if len({one.values.get("seed", 0) for one in configs.values()}) > 1:
        raise PredictorError("the configs have different seeds; give one for all with --seed")
    return configs


def _load_metric(name: str) -> Metric:
    from predictor.evaluation.accuracy import Metric  # not before now: this loads numpy

    return Metric(name)


def _files_read(side: Side) -> list[str]:
    arguments = side.arguments
    plugins = (
        arguments.speculate_method,
        arguments.speculate_verify_strategy,
        arguments.speculate_draft_policy,
    )
    sources = [os.path.expanduser(choice.rpartition(":")[0]) for choice in plugins if choice]
    named = arguments.model_name_or_path, arguments.lora_path, arguments.chat_template
    return [*reference_files(arguments).values(), *filter(os.path.isfile, filter(None, [*sources, *named]))]


def _plot_path(output_file: str) -> str:
    stem, suffix = os.path.splitext(output_file)
    return (stem if suffix == ".json" else output_file) + ".png"


def _measure(
    sides: Sequence[Side],
    examples: Sequence[Example],
    with_quality: bool,
    metric: Metric | None,
    margin: float,
) -> tuple[dict[str, Any], BaseException | None]:
    """The result, and what cut it short, if anything did once there were answers to keep."""
    from predictor.evaluation.figures import summarise  # not before now: these load numpy and Paddle
    from predictor.evaluation.recommendation import recommend
    from predictor.evaluation.trial import Trial

    trial = Trial(sides, examples, with_quality, metric)
    unwind_on_sigterm()  # importing Paddle replaces the handler
    described = trial.described()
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
        "metric": metric.name if metric else None,
        "metric_failures": trial.metric_failures,
    }
    return result | {"recommendation": recommend(result, margin)}, interruption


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


def _write_best(side: Side, output: OutputFile) -> None:
    with output.opened(None, []):
        output.write(config_text(side.arguments).encode("utf-8"))
    say(f"Wrote {output.path}, with the setting of {side.name}")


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
