"""`predictor [flags]`: answers a data file, one prompt, or the built-in example."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from predictor.arguments import ModelArgument, PredictorArgument, reference_files
from predictor.cli.console import GREEN, UNCOLORED, progress_bar, say, show
from predictor.cli.example import EXAMPLE_PROMPT, example_defaults
from predictor.cli.flags import Given, parse_flags
from predictor.cli.loading import load_predictor
from predictor.cli.output_file import DETAIL_KEYS, OutputFile, output_line
from predictor.cli.resume import record_path, run_identity
from predictor.cli.summary import Summary, unasked_cut
from predictor.cluster.arguments import RayDataArgument, refuse_single_process_options
from predictor.data_file import Example, read_data_file
from predictor.errors import PredictorError
from predictor.files.writing import refuse_shared_files
from predictor.options.declaration import given_names

if TYPE_CHECKING:
    from predictor import Generation, Predictor

    # What decides the answers, and a function that gives them in order from an index on.
    Answerer = tuple[dict[str, Any], Callable[[int], Generator[Generation, None, None]]]

ABOUT = (
    "Answers the prompts in --data_file, or streams the answer to --prompt. With neither, it runs a "
    "built-in example that shows speculative decoding at work. Other commands, each with its own --help: "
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
    cluster = given.build(RayDataArgument)
    if cluster.ray_workers is not None:
        refuse_single_process_options(arguments, "ray_workers")
    output = _output_file(given, arguments, files)
    _refuse_shared_files(given, arguments, files.data_file, files.output_file)
    examples = read_data_file(files.data_file)
    _warn_of_replaced_keys(examples, arguments.output_details)
    identity = run_identity(arguments, examples)
    output.refuse_changed_run(identity)  # what can be told at once, before the wait for the model

    if cluster.ray_workers is None:
        answerer = _in_this_process(examples, arguments, files)
    else:
        answerer = _on_workers(examples, arguments, cluster, output)
    with (
        answerer as (own_identity, answers_from),
        output.opened(identity | own_identity, examples) as finished,
    ):
        summary = Summary()
        try:
            generations = answers_from(finished.lines)
            _write_answers(generations, examples, finished.lines, output, arguments, summary)
        except KeyboardInterrupt:
            if not output.is_stream:
                say(f"Every finished line is in {output.path}; add --resume to go on from there")
            raise
    _report(summary, arguments)
    if failed := finished.failed + summary.failed:
        raise PredictorError(f'{failed} of {len(examples)} prompts failed; see "error" in {output.path}')
    return 0


@contextlib.contextmanager
def _in_this_process(
    examples: Sequence[Example], arguments: PredictorArgument, files: ModelArgument
) -> Iterator[Answerer]:
    # Not before now: these load numpy.
    from predictor.engine.identity import answer_identity
    from predictor.predictor import pipeline_of

    predictor = load_predictor(arguments, files)

    def answers_from(first: int) -> Generator[Generation, None, None]:
        return predictor.generate_each(
            [example.prompt for example in examples[first:]],
            [example.settings for example in examples[first:]],
            first_index=first,
        )

    yield answer_identity(pipeline_of(predictor)), answers_from


@contextlib.contextmanager
def _on_workers(
    examples: Sequence[Example], arguments: PredictorArgument, cluster: RayDataArgument, output: OutputFile
) -> Iterator[Answerer]:
    """Ray Data wants its input before it starts the workers, and so before the output can be opened."""
    from predictor.cluster.workers import answering

    assert cluster.ray_workers is not None
    planned = output.finished_lines(examples)
    with answering(examples, planned, arguments, cluster.ray_workers, cluster.ray_address, say) as pool:

        def answers_from(first: int) -> Generator[Generation, None, None]:
            if first != planned:
                raise PredictorError(f"{output.path} changed while the workers were starting; run this again")
            return pool.generations()

        yield pool.identity, answers_from


def _write_answers(
    generations: Generator[Generation, None, None],
    examples: Sequence[Example],
    first: int,
    output: OutputFile,
    arguments: PredictorArgument,
    summary: Summary,
) -> None:
    warned_of_cut = False
    with contextlib.closing(generations), progress_bar(len(examples), first) as bar:
        for example, generation in zip(examples[first:], generations, strict=True):
            output.write(output_line(example, generation, arguments.output_details))
            summary.add(generation)
            bar.update()
            if generation.error is not None:
                logger.warning("line %d: %s", example.line, generation.error)
            elif generation.prompt_was_cut and summary.prompts_cut == 1:
                logger.warning("line %d: %s; the summary counts any others", example.line, _WAS_CUT)
            if not warned_of_cut and (cut := unasked_cut(generation, arguments)):
                logger.warning("line %d: %s; the summary counts any others", example.line, cut)
                warned_of_cut = True


def _answer_prompt(given: Given) -> int:
    # A benchmark measures the flags as they stand, so it takes the example's prompt but not its settings.
    shows_example = "prompt" not in given.values and not given.values.get("benchmark")
    arguments = given.build(PredictorArgument, **(example_defaults(given.values) if shows_example else {}))
    files = given.build(ModelArgument)
    if given.build(RayDataArgument).ray_workers is not None:
        raise PredictorError("ray_workers spreads a data file; give --data_file, or leave it out")
    if arguments.resume:
        raise PredictorError("--resume goes on with a data file; give --data_file, or leave it out")
    wants_file = "output_file" in given_names(files) or arguments.output_details
    output = _output_file(given, arguments, files) if wants_file else None
    _refuse_shared_files(given, arguments, None, files.output_file if wants_file else None)
    prompt = EXAMPLE_PROMPT if arguments.prompt is None else arguments.prompt

    predictor = load_predictor(arguments, files)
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
        example = Example(1, {"src": prompt}, prompt)
        with output.opened(None, [example]):
            for generation in generations:
                output.write(output_line(example, generation, arguments.output_details))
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


def _refuse_shared_files(
    given: Given, arguments: PredictorArgument, data_file: str | None, output_file: str | None
) -> None:
    read = {"data_file": data_file, "config": given.config_path, **reference_files(arguments)}
    written = {
        "trace": arguments.trace,
        "draft_memory": None if arguments.draft_memory == "none" else arguments.draft_memory,
        "output_file": output_file,
        "output_file's resume record": output_file and record_path(output_file),
    }
    refuse_shared_files(written, read)


def _output_file(given: Given, arguments: PredictorArgument, files: ModelArgument) -> OutputFile:
    inputs = [*filter(None, (files.data_file, given.config_path)), *reference_files(arguments).values()]
    return OutputFile(files.output_file, inputs, arguments.resume)


def _warn_of_replaced_keys(examples: Sequence[Example], details: bool) -> None:
    written = ("output", *DETAIL_KEYS) if details else ("output",)
    replaced = [key for key in written if any(key in example.record for example in examples)]
    if replaced:
        logger.warning("the output lines replace the input's own %s; rename to keep", ", ".join(replaced))


def _report(summary: Summary, arguments: PredictorArgument) -> None:
    say(summary.line())
    if arguments.benchmark:
        show(summary.benchmark_line(arguments.batch_size) + "\n")
