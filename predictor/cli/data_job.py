"""`predictor --data_file`: answers its records, in this process or on Ray's workers."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from predictor.arguments import ModelArgument, PredictorArgument, written_files
from predictor.cli.console import progress_bar, say
from predictor.cli.flags import Given
from predictor.cli.line_formats import BatchLines
from predictor.cli.loading import input_paths, load_predictor
from predictor.cli.output_file import OutputFile
from predictor.cli.output_lines import output_line
from predictor.cli.output_table import TableOutput, output_for
from predictor.cli.resume import Record, refuse_changed_run, resumed_arguments
from predictor.cli.summary import WAS_CUT, Summary, unasked_cut
from predictor.cluster.arguments import RayDataArgument, refuse_single_process_options
from predictor.data.examples import Example
from predictor.data.reading import read_data_file
from predictor.engine.identity import answer_identity, settings_identity
from predictor.errors import PredictorError
from predictor.files.writing import refuse_shared_files

if TYPE_CHECKING:
    from predictor import Generation
    from predictor.engine.pipeline import Pipeline

    # What decides the answers, and a function that gives those of some indices, as they finish.
    Answerer = tuple[dict[str, Any], Callable[[list[int]], Generator["Answer", None, None]]]

logger = logging.getLogger("predictor")


class Answer(NamedTuple):
    place: int  # of its record
    line: bytes
    choices: Sequence[Generation]


def answer_data_file(given: Given) -> int:
    arguments, files = given.build(PredictorArgument), given.build(ModelArgument)
    assert files.data_file is not None
    if arguments.color:
        raise PredictorError("color is for the streamed answer to --prompt; leave it out, or use --trace")
    output = output_for(files.output_file, input_paths(given, arguments, files), arguments.resume)
    if output.resumes:
        arguments = resumed_arguments(output.path, given)
        # What can be told at once, before the wait for the model.
        refuse_changed_run(output.path, Record.of_run(settings_identity(arguments), arguments).identity)
    cluster = given.build(RayDataArgument)
    if cluster.ray_workers is not None:
        refuse_single_process_options(arguments, "ray_workers")
    inputs = input_paths(given, arguments, files)  # a resume record may have added references
    refuse_shared_files(written_files(arguments), inputs, output.paths)
    examples = read_data_file(files.data_file, arguments.prompt_template, files.encoding)
    _refuse_expected_answers(examples, arguments, files.data_file)

    if examples[0].is_request:
        _refuse_unfit_for_batch(arguments, cluster, output)
        answerer = _as_batch(examples, arguments, files)
    elif cluster.ray_workers is None:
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
                say(f"Every finished answer is kept; add --resume to go on with {output.name}")
            raise
    summary.report(arguments)
    if summary.failed:
        raise PredictorError(
            f'{summary.failed} of {len(examples)} prompts failed; see "error" in {output.name}'
        )
    return 0


def _refuse_expected_answers(examples: Sequence[Example], arguments: PredictorArgument, path: str) -> None:
    """In a training set, the last of `messages` is the answer, and going on from it would give nonsense."""
    for example in examples if arguments.continue_final_message is None else ():
        is_open = "src" in example.record or "continue_final_message" in example.own_settings
        if not (is_open or isinstance(example.prompt, str)) and example.prompt[-1]["role"] == "assistant":
            raise PredictorError(
                f"{path}, line {example.line}: the last message is the assistant's; remove it, or give "
                "--continue_final_message to have the answer go on from it"
            )


def _refuse_unfit_for_batch(
    arguments: PredictorArgument, cluster: RayDataArgument, output: OutputFile
) -> None:
    for is_given, what, mend in (
        (cluster.ray_workers is not None, "ray_workers", "leave it out"),
        (arguments.output_details, "output_details", "ask for logprobs in a request's body"),
        (isinstance(output, TableOutput), "table as its output", "name the output .jsonl"),
    ):
        if is_given:
            raise PredictorError(f"an OpenAI batch takes no {what}; {mend}")


def _loaded(arguments: PredictorArgument, files: ModelArgument) -> Pipeline:
    from predictor.predictor import pipeline_of  # not before now: this loads numpy

    pipeline = pipeline_of(load_predictor(arguments, files))
    pipeline.share_preambles()
    return pipeline


@contextlib.contextmanager
def _in_this_process(
    examples: Sequence[Example], arguments: PredictorArgument, files: ModelArgument
) -> Iterator[Answerer]:
    from predictor.predictor import answers

    pipeline = _loaded(arguments, files)

    def answers_to(indices: list[int]) -> Generator[Answer, None, None]:
        requests = ((index, examples[index].prompt, examples[index].settings) for index in indices)
        return _as_lines(answers(pipeline, requests), examples, arguments)

    yield answer_identity(pipeline), answers_to


@contextlib.contextmanager
def _as_batch(
    examples: Sequence[Example], arguments: PredictorArgument, files: ModelArgument
) -> Iterator[Answerer]:
    from predictor.server.batch import Batch

    pipeline = _loaded(arguments, files)
    batch = Batch(pipeline)

    def answers_to(indices: list[int]) -> Generator[Answer, None, None]:
        with contextlib.closing(
            batch.replies((index, examples[index].record) for index in indices)
        ) as replies:
            for index, reply in replies:
                yield Answer(
                    index, BatchLines().line(examples[index], reply.status, reply.body), reply.choices
                )

    yield answer_identity(pipeline) | settings_identity(batch.arguments), answers_to


@contextlib.contextmanager
def _on_workers(
    examples: Sequence[Example], arguments: PredictorArgument, cluster: RayDataArgument, output: OutputFile
) -> Iterator[Answerer]:
    """Ray Data wants its input before it starts the workers, and so before the output can be opened."""
    from predictor.cluster.workers import answering

    assert cluster.ray_workers is not None
    planned = output.finished(examples, arguments.output_details).missing(len(examples))
    with answering(examples, planned, arguments, cluster.ray_workers, cluster.ray_address, say) as pool:

        def answers_to(indices: list[int]) -> Generator[Answer, None, None]:
            if indices != planned:
                raise PredictorError(f"{output.path} changed while the workers were starting; run this again")
            return _as_lines(pool.answers(), examples, arguments)

        yield pool.identity, answers_to


def _as_lines(
    results: Generator[tuple[int, Generation], None, None],
    examples: Sequence[Example],
    arguments: PredictorArgument,
) -> Generator[Answer, None, None]:
    with contextlib.closing(results):
        for index, result in results:
            yield Answer(
                index, output_line(examples[index].record, result, arguments.output_details), [result]
            )


def _write_answers(
    answers: Generator[Answer, None, None],
    examples: Sequence[Example],
    done: int,
    output: OutputFile,
    arguments: PredictorArgument,
) -> Summary:
    summary, warned_of_cut = Summary(), False
    with contextlib.closing(answers), progress_bar(len(examples), done) as bar:
        for index, line, choices in answers:
            example = examples[index]
            output.put(index, line)
            bar.update()
            for generation in choices:
                summary.add(generation)
                if generation.error is not None:
                    logger.warning("line %d: %s", example.line, generation.error)
                elif generation.prompt_was_cut and summary.prompts_cut == 1:
                    logger.warning("line %d: %s; the summary counts any others", example.line, WAS_CUT)
                has_own_limit = example.is_request or example.own_settings.keys() & {
                    "max_length",
                    "ignore_eos",
                }
                if not (warned_of_cut or has_own_limit) and (cut := unasked_cut(generation, arguments)):
                    logger.warning("line %d: %s; the summary counts any others", example.line, cut)
                    warned_of_cut = True
    return summary
