"""Answers prompts on a pool of Ray Data workers. Order, retries and placement are Ray Data's.

Only prompts and their settings travel, pickled, so a record's other keys never pass through Arrow.
"""

from __future__ import annotations

import contextlib
import logging
import logging.handlers
import math
import pickle
import queue
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from predictor.arguments import PredictorArgument
from predictor.cluster.connection import connected
from predictor.cluster.placement import Placement, place
from predictor.data_file import Example
from predictor.engine.generation import Generation
from predictor.errors import PredictorError

MOST_SHARES = 4096  # each is an object that the driver makes before the run begins
MOST_RESTARTS = 3  # of one worker, so that a prompt that always kills it ends the run
_BATCHES_IN_A_SHARE = 4  # a batch empties at the end of each share

logger = logging.getLogger("predictor")


@dataclass
class Reply:
    """A worker's answers to one share. After a `fault`, the rest of them are missing."""

    description: str = ""
    identity: dict[str, Any] = field(default_factory=dict)
    generations: list[Generation] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    fault: str | None = None


class Worker:
    """Returns its errors: raised, they would be wrapped in tracebacks, and a failed load tried again."""

    def __init__(self, placement: Placement) -> None:
        from predictor.engine.identity import answer_identity
        from predictor.predictor import Predictor, pipeline_of

        self._warnings: queue.SimpleQueue[logging.LogRecord] = queue.SimpleQueue()
        logger.addHandler(logging.handlers.QueueHandler(self._warnings))
        self._load_error = None
        try:
            self._predictor = Predictor(placement.settle())
            self._identity = answer_identity(pipeline_of(self._predictor))
        except PredictorError as error:
            self._load_error = str(error)

    def __call__(self, row: Mapping[str, bytes]) -> dict[str, bytes]:
        reply = Reply(fault=self._load_error)
        if reply.fault is None:
            reply.description, reply.identity = self._predictor.describe(), self._identity
            first, prompts, settings = pickle.loads(row["share"])
            try:
                for generation in self._predictor.generate_each(prompts, settings, first_index=first):
                    reply.generations.append(generation)
            except PredictorError as error:
                reply.fault = str(error)
        while not self._warnings.empty():
            reply.warnings.append(self._warnings.get().getMessage())
        return {"reply": pickle.dumps(reply)}


class Pool:
    """The replies of running workers, in order. The first is to an empty share, and tells of the model."""

    def __init__(self, replies: Iterator[Reply], announce: Callable[[str], None]) -> None:
        self._replies = replies
        self._announce = announce
        self._told: set[str] = set()
        first = next(replies)
        self._tell(first)
        if first.fault is not None:
            raise PredictorError(first.fault)
        self.identity = first.identity

    def generations(self) -> Generator[Generation, None, None]:
        for reply in self._replies:
            self._tell(reply)
            for name, value in reply.identity.items():
                if value != self.identity.get(name):
                    raise PredictorError(
                        f"the workers differ: {name} is {self.identity.get(name)!r:.200} on one and "
                        f"{value!r:.200} on another; give every node the same files and environment"
                    )
            yield from reply.generations
            if reply.fault is not None:
                raise PredictorError(reply.fault)

    def _tell(self, reply: Reply) -> None:
        """Workers that are alike say the same things, and the user hears them once."""
        for line in (*reply.warnings, reply.description):
            if line and line not in self._told:
                self._told.add(line)
                (self._announce if line == reply.description else logger.warning)(line)


def shares(first: int, end: int, workers: int, batch_size: int) -> list[range]:
    """Runs of indices that go to a worker together. Small ones are written sooner, and cost less to redo."""
    count = end - first
    size = 1 if batch_size == 1 else min(_BATCHES_IN_A_SHARE * batch_size, math.ceil(count / workers))
    size = max(size, math.ceil(count / MOST_SHARES), 1)
    return [range(start, min(start + size, end)) for start in range(first, end, size)]


@contextlib.contextmanager
def answering(
    examples: Sequence[Example],
    first: int,
    arguments: PredictorArgument,
    workers: int,
    address: str | None,
    announce: Callable[[str], None],
) -> Iterator[Pool]:
    """Sets workers to answer the examples from index `first` on. `announce` gets their start-up line."""
    parts = shares(first, len(examples), workers, arguments.batch_size)
    workers = min(workers, len(parts)) or 1
    rows = [{"share": _packed(examples, part)} for part in (range(0), *parts)]
    with connected(address, workers, "ray.data"):
        replies = _replies(rows, place(arguments, workers, address is None), workers)
        with contextlib.closing(replies):
            yield Pool(replies, announce)


def _packed(examples: Sequence[Example], part: range) -> bytes:
    own = examples[part.start : part.stop]
    return pickle.dumps((part.start, [each.prompt for each in own], [each.settings for each in own]))


def _replies(
    rows: list[dict[str, bytes]], placement: Placement, workers: int
) -> Generator[Reply, None, None]:
    import ray.data

    context = ray.data.DataContext.get_current()
    context.execution_options.preserve_order = True
    context.enable_progress_bars = context.print_on_execution_start = False
    context.execution_no_progress_timeout_s = -1  # a download or a long answer is not a stall
    context.max_consecutive_actor_init_deaths = MOST_RESTARTS
    answered = ray.data.from_items(rows, override_num_blocks=len(rows)).map(
        Worker,
        fn_constructor_args=(placement,),
        compute=ray.data.ActorPoolStrategy(size=workers, max_tasks_in_flight_per_actor=1),
        max_restarts=MOST_RESTARTS,
        max_task_retries=-1,  # each try at a lost node counts, until Ray is sure that it is lost
        **placement.resources,
    )
    blocks: Iterable[Any] = answered.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0)
    for block in blocks:
        yield from map(pickle.loads, block["reply"].to_pylist())
