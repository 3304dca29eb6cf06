"""Answers prompts on a pool of Ray Data workers. Retries and placement are Ray Data's.

Only prompts and their settings travel, pickled, so a record's other keys never pass through Arrow.
"""

from __future__ import annotations

import contextlib
import itertools
import logging
import logging.handlers
import math
import pickle
import queue
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from predictor.arguments import PredictorArgument
from predictor.cluster.connection import connected
from predictor.cluster.placement import Placement, place
from predictor.data.examples import Example
from predictor.engine.generation import Generation
from predictor.engine.identity import answer_identity
from predictor.errors import PredictorError

MOST_SHARES = 4096  # each is an object that the driver makes before the run begins
MOST_RESTARTS = 3  # of one worker, so that a prompt that always kills it ends the run
_BATCHES_IN_A_SHARE = 4  # a batch empties at the end of each share

logger = logging.getLogger("predictor")


@dataclass
class Reply:
    """Some answers of a worker, by index. A `fault` is why it could not load the model, or go on."""

    description: str = ""
    identity: dict[str, Any] = field(default_factory=dict)
    answers: dict[int, Generation] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    fault: str | None = None


class Worker:
    """Returns its errors: raised, they would be wrapped in tracebacks, and a failed load tried again."""

    def __init__(self, placement: Placement) -> None:
        from predictor.engine.pipeline import Pipeline

        self._warnings: queue.SimpleQueue[logging.LogRecord] = queue.SimpleQueue()
        logger.addHandler(logging.handlers.QueueHandler(self._warnings))
        try:
            self._pipeline = Pipeline(placement.settle())
            self._pipeline.share_preambles()
            self._blank = Reply(self._pipeline.describe(), answer_identity(self._pipeline))
        except PredictorError as error:
            self._blank = Reply(fault=str(error))

    def __call__(self, batch: Mapping[str, Sequence[bytes]]) -> Iterator[dict[str, list[bytes]]]:
        for share in batch["share"]:
            for reply in self._answer(pickle.loads(share)) if self._blank.fault is None else [self._blank]:
                warnings = [self._warnings.get().getMessage() for _ in range(self._warnings.qsize())]
                yield {"reply": [pickle.dumps(replace(reply, warnings=warnings))]}

    def _answer(self, share: Sequence[tuple[int, Any, Mapping[str, Any]]]) -> Iterator[Reply]:
        """A reply as each answer ends, of which the last holds them all.

        When Ray tries a share again it skips as many replies as it has had, though the order may now differ.
        """
        from predictor.predictor import answers

        pipeline, finished = self._pipeline, {}
        try:
            for index, generation in answers(pipeline, share):
                finished[index] = generation
                if len(finished) < len(share):
                    yield replace(self._blank, answers={index: generation})
        except PredictorError as error:
            yield replace(self._blank, answers=finished, fault=str(error))
        else:
            yield replace(self._blank, answers=finished)


class Pool:
    """The replies of running workers. An empty share goes first, so that one soon tells of the model."""

    def __init__(self, replies: Iterator[Reply], announce: Callable[[str], None]) -> None:
        self._announce = announce
        self._told: set[str] = set()
        first = next(replies)
        self._replies = itertools.chain([first], replies)
        self._tell(first)
        if first.fault is not None and not first.identity:
            raise PredictorError(first.fault)
        self.identity = first.identity

    def answers(self) -> Generator[tuple[int, Generation], None, None]:
        """Each once, as they finish."""
        seen: set[int] = set()
        for reply in self._replies:
            self._tell(reply)
            for name, value in reply.identity.items():
                if value != self.identity.get(name):
                    raise PredictorError(
                        f"the workers differ: {name} is {self.identity.get(name)!r:.200} on one and "
                        f"{value!r:.200} on another; give every node the same files and environment"
                    )
            yield from (answer for answer in reply.answers.items() if answer[0] not in seen)
            seen.update(reply.answers)
            if reply.fault is not None:
                raise PredictorError(reply.fault)

    def _tell(self, reply: Reply) -> None:
        """Workers that are alike say the same things, and the user hears them once."""
        for line in (*reply.warnings, reply.description):
            if line and line not in self._told:
                self._told.add(line)
                (self._announce if line == reply.description else logger.warning)(line)


def shares(indices: Sequence[int], workers: int, batch_size: int) -> list[Sequence[int]]:
    """The indices that go to a worker together. Small shares cost less to redo, and keep all workers busy."""
    count = len(indices)
    size = 1 if batch_size == 1 else min(_BATCHES_IN_A_SHARE * batch_size, math.ceil(count / workers))
    size = max(size, math.ceil(count / MOST_SHARES), 1)
    return [indices[start : start + size] for start in range(0, count, size)]


@contextlib.contextmanager
def answering(
    examples: Sequence[Example],
    indices: Sequence[int],
    arguments: PredictorArgument,
    workers: int,
    address: str | None,
    announce: Callable[[str], None],
) -> Iterator[Pool]:
    """Sets workers to answer the examples at `indices`. `announce` gets their start-up line."""
    parts = shares(indices, workers, arguments.batch_size)
    workers = min(workers, len(parts)) or 1
    rows = [{"share": _packed(examples, part)} for part in (range(0), *parts)]
    with connected(address, workers, "ray.data"):
        replies = _replies(rows, place(arguments, workers, address is None), workers)
        with contextlib.closing(replies):
            yield Pool(replies, announce)


def _packed(examples: Sequence[Example], part: Sequence[int]) -> bytes:
    return pickle.dumps([(index, examples[index].prompt, examples[index].settings) for index in part])


def _replies(
    rows: list[dict[str, bytes]], placement: Placement, workers: int
) -> Generator[Reply, None, None]:
    import ray.data

    context = ray.data.DataContext.get_current()
    context.execution_options.preserve_order = False
    context.target_max_block_size = 1  # so that no reply waits in a worker for others to fill its block
    context.enable_progress_bars = context.print_on_execution_start = False
    context.execution_no_progress_timeout_s = -1  # a download or a long answer is not a stall
    context.max_consecutive_actor_init_deaths = MOST_RESTARTS
    answered = ray.data.from_items(rows, override_num_blocks=len(rows)).map_batches(
        Worker,
        batch_size=None,
        fn_constructor_args=(placement,),
        compute=ray.data.ActorPoolStrategy(size=workers, max_tasks_in_flight_per_actor=1),
        max_restarts=MOST_RESTARTS,
        max_task_retries=-1,  # each try at a lost node counts, until Ray is sure that it is lost
        **placement.resources,
    )
    blocks: Iterable[Any] = answered.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0)
    for block in blocks:
        yield from map(pickle.loads, block["reply"].to_pylist())
