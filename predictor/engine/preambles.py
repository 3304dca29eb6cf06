"""Finds what the prompts of a file or a call begin alike with, which is all that is worth keeping of them."""

import operator
import weakref
from collections import deque
from collections.abc import Sequence
from itertools import compress, count
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from predictor.engine.job import Job

RECENT = 16  # prompts that a new one is compared with


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    differences = compress(count(), map(operator.ne, first, second))
    return next(differences, min(len(first), len(second)))


class Preambles:
    def __init__(self) -> None:
        # A job that has ended holds its answer and its grammar's matcher, so only its prompt is kept.
        self._recent: deque[tuple[Sequence[int], weakref.ref[Job]]] = deque(maxlen=RECENT)

    def note(self, job: "Job") -> None:
        # The first can't know what will follow, and a lone one is little to keep.
        job.preamble = 0 if self._recent else job.request.prompt_length
        # Once it does know, a recurrent state must be kept where the two part, and not at its end.
        if len(self._recent) == 1 and (first := self._recent[0][1]()):
            first.preamble = 0
        for prompt, other in self._recent:
            length = shared_length(job.prompt.token_ids, prompt)
            for one in filter(None, (job, other())):
                one.preamble = max(one.preamble or 0, length)
        self._recent.append((job.prompt.token_ids, weakref.ref(job)))
