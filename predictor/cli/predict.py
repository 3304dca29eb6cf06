"""`predictor [flags]`: answers a data file, one prompt, or the built-in example."""

from __future__ import annotations

import contextlib
import logging
import os
import sys
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from predictor.arguments import ModelArgument, PredictorArgument, reference_files, written_files
from predictor.cli.data_job import answer_data_file
from predictor.cli.example import EXAMPLE_PROMPT, example_defaults, show_gain, show_question
from predictor.cli.flags import Given, parse_flags
from predictor.cli.loading import input_paths, load_predictor
from predictor.cli.output_lines import output_line
from predictor.cli.output_table import output_for
from predictor.cli.piped import piped_text
from predictor.cli.showing import AnswerShower
from predictor.cli.summary import WAS_CUT, Summary, unasked_cut
from predictor.cluster.arguments import RayDataArgument
from predictor.errors import PredictorError
from predictor.files.writing import refuse_shared_files
from predictor.options.declaration import given_names

if TYPE_CHECKING:
    from predictor import Generation, Predictor

ABOUT = (
    "Answers the prompts in --data_file, or streams the answer to --prompt and any piped text. With none of "
    "them, it runs a built-in example that shows speculative decoding at work. "
    "Other commands, each with its own --help: "
    "`predictor chat` is a conversation in the terminal, "
    "`predictor serve` answers over HTTP, `predictor bench` measures speed and compares strategies, "
    "`predictor check` tests the installation, `predictor trace` turns a trace into a web page, and "
    "`predictor train-head` trains a draft head. `predictor --version` prints the version."
)

logger = logging.getLogger("predictor")


def run(words: Sequence[str]) -> int:
    given = parse_flags(words, "predictor", ABOUT, PredictorArgument, ModelArgument, RayDataArgument)
    sources = {"prompt", "data_file"}
    chosen = sources & given.flags.keys() or sources & given.config.keys()  # a flag overrides either key
    if chosen == sources:
        raise PredictorError(
            "both a prompt and a data_file are given; leave one out, or give the prompt as --prompt_template"
        )
    return answer_data_file(given) if chosen == {"data_file"} else _answer_prompt(given)


def _answer_prompt(given: Given) -> int:
    started = time.monotonic()
    arguments, files = given.build(PredictorArgument), given.build(ModelArgument)
    if given.build(RayDataArgument).ray_workers is not None:
        raise PredictorError("ray_workers spreads a data file; give --data_file, or leave it out")
    if arguments.resume:
        raise PredictorError("--resume goes on with a data file; give --data_file, or leave it out")
    if name := "prompt_template" if arguments.prompt_template else "encoding" if files.encoding else None:
        raise PredictorError(f"{name} is for a data file; give --data_file, or leave it out")
    wants_file = "output_file" in given_names(files) or arguments.output_details
    inputs = input_paths(given, arguments, files)
    output = output_for(files.output_file, inputs, resume=False) if wants_file else None
    refuse_shared_files(written_files(arguments), inputs, output.paths if output else None)
    read = [
        *given.config_paths,
        *reference_files(arguments).values(),
        *filter(None, [arguments.chat_template]),
    ]
    piped = piped_text(started, read) if arguments.prompt is None else ""
    # A benchmark measures the flags as they stand, so it takes the example's prompt but not its settings.
    shows_example = arguments.prompt is None and not piped and not arguments.benchmark
    if shows_example:
        color = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
        arguments = given.build(PredictorArgument, color=color, **example_defaults(given.values))

    loading_began = time.perf_counter()
    predictor = load_predictor(arguments, files)
    load_seconds = time.perf_counter() - loading_began
    if arguments.prompt is None:
        prompt = piped or EXAMPLE_PROMPT
    else:  # only now, so that the wait for a silent input is spent on loading
        prompt = "\n\n".join(filter(None, [arguments.prompt, piped_text(started, read)]))
    if shows_example:
        show_question(arguments.color)
    summary = Summary(load_seconds=load_seconds)
    if arguments.benchmark:
        generations = predictor.generate([prompt] * arguments.batch_size)
    else:
        generations = [_stream(predictor, prompt, arguments)]
    for generation in generations:
        if generation.error is not None:
            raise PredictorError(generation.error)
        summary.add(generation)
        if cut := unasked_cut(generation, arguments):
            logger.warning(cut)
    if summary.prompts_cut:
        logger.warning(WAS_CUT)
    if output is not None:
        with output.opened(None, []):
            for generation in generations:
                output.write(output_line({"src": prompt}, generation, arguments.output_details))
    summary.report(arguments)
    if shows_example:
        show_gain(predictor, arguments, generations[0])
    return 0


def _stream(predictor: Predictor, prompt: str, arguments: PredictorArgument) -> Generation:
    with (
        contextlib.closing(predictor.stream_predict(prompt)) as stream,
        AnswerShower(arguments.color) as shower,
    ):
        stream.on_reasoning = shower.thoughts
        # Verbose lines would land in the middle of the text's lines, so then the text comes after them.
        for piece in list(stream) if arguments.verbose else stream:
            shower.text(piece)
        shower.calls(stream.result.tool_calls)
    return stream.result
