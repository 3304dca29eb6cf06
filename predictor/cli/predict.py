"""`predictor [flags]`: answers a data file, one prompt, or the built-in example."""

from __future__ import annotations

import contextlib
import logging
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from predictor.arguments import ModelArgument, PredictorArgument, reference_files, written_files
from predictor.cli.console import GREEN, UNCOLORED, progress_bar, say, show
from predictor.cli.example import EXAMPLE_PROMPT, example_defaults
from predictor.cli.flags import Given, parse_flags
from predictor.cli.loading import load_predictor
from predictor.cli.output_file import OutputFile, output_paths
from predictor.cli.output_lines import output_line
from predictor.cli.piped import piped_text
from predictor.cli.resume import Record, refuse_changed_run, resumed_arguments
from predictor.cli.summary import Summary, unasked_cut
from predictor.cluster.arguments import RayDataArgument, refuse_single_process_options
from predictor.data_file import Example, read_data_file
from predictor.engine.identity import answer_identity, settings_identity
from predictor.errors import PredictorError
from predictor.files.writing import Paths, numbered, refuse_shared_files
from predictor.options.declaration import given_names

if TYPE_CHECKING:
    from predictor import Generation, Predictor

    Answers = Generator[tuple[int, Generation], None, None]  # each with its index, as they finish
    # What decides the answers, and a function that gives those of some indices.
    Answerer = tuple[dict[str, Any], Callable[[list[int]], Answers]]

ABOUT = (
    "Answers the prompts in --data_file, or streams the answer to --prompt and any piped text. With none of "
    "them, it runs a built-in example that shows speculative decoding at work. "
    "Other commands, each with its own --help: "
    "`predictor serve` answers over HTTP, `predictor bench` measures speed and compares strategies, "
    "`predictor check` tests the installation, `predictor trace` turns a trace into a web page, and "
    "`predictor train-head` trains a draft head. `predictor --version` prints the version."
)
_WAS_CUT = "the prompt lost its beginning to fit src_length"

logger = logging.getLogger("predictor")


def run(words: Sequence[str]) -> int:
    given = parse_flags(words, "predictor", ABOUT, PredictorArgument, ModelArgument, RayDataArgument)
    sources = {"prompt", "data_file"}
    chosen = sources & given.flags.keys() or sources & given.config.keys()  # a flag overrides either key
    if chosen == sources:
        raise PredictorError("both a prompt and a data_file are given; leave one out")
    return _answer_data_file(given) if chosen == {"data_file"} else _answer_prompt(given)


def _answer_data_file(given: Given) -> int:
    arguments, files = given.build(PredictorArgument), given.build(ModelArgument)
    assert files.data_file is not None
    if arguments.color:
        raise PredictorError("color is for the streamed answer to --prompt; leave it out, or use --trace")
    output = OutputFile(files.output_file, _inputs(given, arguments, files), arguments.resume)
    if output.resumes:
        arguments = resumed_arguments(output.path, given)
        # What can be told at once, before the wait for the model.
        refuse_changed_run(output.path, Record.of_run(settings_identity(arguments), arguments).identity)
    cluster = given.build(RayDataArgument)
    if cluster.ray_workers is not None:
        refuse_single_process_options(arguments, "ray_workers")
    inputs = _inputs(given, arguments, files)  # a resume record may have added references
    refuse_shared_files(written_files(arguments), inputs, output_paths(files.output_file))
    examples = read_data_file(files.data_file)

    if cluster.ray_workers is None:
        answerer = _in_this_process(examples, arguments, files)
    else:
        answerer = _on_workers(examples, arguments, cluster, output)
    with (
        answerer as (identity, answers_to),
        output.opened(Record.of_run(identity, arguments), examples) as finished,
    ):
        try:
            answers = answers_to(finished.missing(len(examples)))
            summary = _write_answers(answers, examples, finished.count, output, arguments)
        except KeyboardInterrupt:
            if not output.is_stream:
                say(f"Every finished answer is kept; add --resume to go on with {output.path}")
            raise
    _report(summary, arguments)
    if summary.failed:
        raise PredictorError(
            f'{summary.failed} of {len(examples)} prompts failed; see "error" in {output.path}'
        )
    return 0


@contextlib.contextmanager
def _in_this_process(
    examples: Sequence[Example], arguments: PredictorArgument, files: ModelArgument
) -> Iterator[Answerer]:
    from predictor.predictor import answers, pipeline_of  # not before now: this loads numpy

    pipeline = pipeline_of(load_predictor(arguments, files))

    def answers_to(indices: list[int]) -> Answers:
        return answers(
            pipeline, ((i, examples[i].prompt, pipeline.resolve(examples[i].settings)) for i in indices)
        )

    yield answer_identity(pipeline), answers_to


@contextlib.contextmanager
def _on_workers(
    examples: Sequence[Example], arguments: PredictorArgument, cluster: RayDataArgument, output: OutputFile
) -> Iterator[Answerer]:
    """Ray Data wants its input before it starts the workers, and so before the output can be opened."""
    from predictor.cluster.workers import answering

    assert cluster.ray_workers is not None
    planned = output.finished(examples, arguments.output_details).missing(len(examples))
    with answering(examples, planned, arguments, cluster.ray_workers, cluster.ray_address, say) as pool:

        def answers_to(indices: list[int]) -> Answers:
            if indices != planned:
                raise PredictorError(f"{output.path} changed while the workers were starting; run this again")
            return pool.answers()

        yield pool.identity, answers_to


def _write_answers(
    answers: Answers, examples: Sequence[Example], done: int, output: OutputFile, arguments: PredictorArgument
) -> Summary:
    summary, warned_of_cut = Summary(), False
    with contextlib.closing(answers), progress_bar(len(examples), done) as bar:
        for index, generation in answers:
            example = examples[index]
            output.put(index, output_line(example.record, generation, arguments.output_details))
            summary.add(generation)
            bar.update()
            if generation.error is not None:
                logger.warning("line %d: %s", example.line, generation.error)
            elif generation.prompt_was_cut and summary.prompts_cut == 1:
                logger.warning("line %d: %s; the summary counts any others", example.line, _WAS_CUT)
            if not warned_of_cut and (cut := unasked_cut(generation, arguments)):
                logger.warning("line %d: %s; the summary counts any others", example.line, cut)
                warned_of_cut = True
    return summary


def _answer_prompt(given: Given) -> int:
    started = time.monotonic()
    arguments, files = given.build(PredictorArgument), given.build(ModelArgument)
    if given.build(RayDataArgument).ray_workers is not None:
        raise PredictorError("ray_workers spreads a data file; give --data_file, or leave it out")
    if arguments.resume:
        raise PredictorError("--resume goes on with a data file; give --data_file, or leave it out")
    wants_file = "output_file" in given_names(files) or arguments.output_details
    inputs = _inputs(given, arguments, files)
    output = OutputFile(files.output_file, inputs, resume=False) if wants_file else None
    refuse_shared_files(written_files(arguments), inputs, output_paths(files.output_file) if output else None)
    read = [
        *given.config_paths,
        *reference_files(arguments).values(),
        *filter(None, [arguments.chat_template]),
    ]
    piped = piped_text(started, read) if arguments.prompt is None else ""
    # A benchmark measures the flags as they stand, so it takes the example's prompt but not its settings.
    shows_example = arguments.prompt is None and not piped and not arguments.benchmark
    if shows_example:
        arguments = given.build(PredictorArgument, **example_defaults(given.values))

    predictor = load_predictor(arguments, files)
    if arguments.prompt is None:
        prompt = piped or EXAMPLE_PROMPT
    else:  # only now, so that the wait for a silent input is spent on loading
        prompt = "\n\n".join(filter(None, [arguments.prompt, piped_text(started, read)]))
    if shows_example:
        say("Running the built-in example, a code edit; give your own with --prompt or --data_file")
    summary = Summary()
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
        logger.warning(_WAS_CUT)
    if output is not None:
        with output.opened(None, []):
            for generation in generations:
                output.write(output_line({"src": prompt}, generation, arguments.output_details))
    _report(summary, arguments)
    return 0


def _stream(predictor: Predictor, prompt: str, arguments: PredictorArgument) -> Generation:
    with contextlib.closing(predictor.stream_predict(prompt)) as stream:
        try:
            # Verbose lines would land in the middle of the text's lines, so then the text comes after them.
            for piece in list(stream) if arguments.verbose else stream:
                show(piece, (GREEN if piece.drafted else UNCOLORED) if arguments.color else None)
        finally:
            show("\n")
    return stream.result


def _inputs(given: Given, arguments: PredictorArgument, files: ModelArgument) -> Paths:
    configs = numbered("config", given.config_paths)
    return {"data_file": files.data_file, **reference_files(arguments), **configs}


def _report(summary: Summary, arguments: PredictorArgument) -> None:
    say(summary.line())
    if arguments.benchmark:
        show(summary.benchmark_line(arguments.batch_size) + "\n")
