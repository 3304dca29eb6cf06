"""The Python face of custom_ops/drafting: the index, memory and calibration behind `auto`."""

import ctypes
import functools
import heapq
import itertools
import weakref
from array import array
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from predictor.drafters.base import Step
from predictor.drafters.guessing.prior import PRIOR
from predictor.errors import PredictorError
from predictor.ops import loading
from predictor.state.draft import NO_DRAFT, Draft
from predictor.state.request import Request
from predictor.text.references import shared_index

LIBRARY = Path(loading.__file__).with_name("drafting.so")
SOURCES = (
    "prompt",
    "reference",
    "output",
    "earlier_answers",
    "target_guesses",
)  # after these comes another source
BOUNDARY = -1
NODE_FIELDS = 7
MOST_SEPARATE_REFERENCES = 16  # a look-up visits every index, so further references are indexed together
GUESSES = np.dtype(
    [("key", "<u4"), ("uses", "<u4"), ("guesses", [("token", "<i4"), ("probability", "<f4")], 7)]
)

_SIGNATURES = {  # the result, then the arguments: pointer, int, float, string or nothing
    "feature_names": "s",
    "memory_new": "pii",
    "memory_free": "-p",
    "memory_export": "ippp",
    "memory_import": "-ppipi",
    "references_new": "ppi",
    "references_free": "-p",
    "guesser_new": "ppppipi",
    "guesser_free": "-p",
    "guesser_remember_answer": "-p",
    "guesser_observe": "-ppiipiii",
    "guesser_inform": "-pipiii",
    "guesser_grow": "ipiffip",
}


@functools.cache
def library() -> Any:
    try:
        loaded = ctypes.PyDLL(str(LIBRARY))  # it raises through the GIL, and its calls are short
    except OSError as error:
        raise PredictorError(
            f"speculate_method auto needs the compiled library, which does not load ({error}); "
            f"use inference_with_reference, or {loading.how_to_rebuild()}"
        ) from error
    types: dict[str, Any] = {
        "p": ctypes.c_void_p,
        "i": ctypes.c_int,
        "f": ctypes.c_float,
        "s": ctypes.c_char_p,
        "-": None,
    }
    for name, signature in _SIGNATURES.items():
        function = getattr(loaded, name)
        function.restype, *function.argtypes = (types[letter] for letter in signature)
    return loaded


def feature_names() -> list[str]:
    return str(library().feature_names().decode()).split()


def new_calibration(certainty: float = 20.0, has_head: bool = False) -> NDArray[np.float32]:
    """[without and with a draft model or head, weights and squared gradients, features]

    A higher `certainty` makes the first steps away from the prior smaller.
    """
    weights = np.array([PRIOR[name] for name in feature_names()], np.float32).T[[0, 1 + has_head]]
    return np.ascontiguousarray(np.stack([weights, np.full_like(weights, certainty)], axis=1))


class Memory:
    """Earlier answers, and the target's top guesses after each short context."""

    def __init__(self, entries: int, answer_tokens: int) -> None:
        self.entries, self.answer_tokens = entries, answer_tokens
        self.handle = library().memory_new(entries, answer_tokens)
        weakref.finalize(self, library().memory_free, self.handle).atexit = False

    def export(self) -> tuple[NDArray[np.int32], NDArray[Any]]:
        """The answers' tokens with BOUNDARY between answers, and the GUESSES records in use."""
        answers, table = np.empty(self.answer_tokens, np.int32), np.empty(self.entries, GUESSES)
        length = library().memory_export(self.handle, answers.ctypes.data, table.ctypes.data)
        return answers[:length], table[table["uses"] > 0]

    def restore(self, answers: NDArray[np.int32], records: NDArray[Any]) -> None:
        answers, records = np.ascontiguousarray(answers, np.int32), np.ascontiguousarray(records, GUESSES)
        library().memory_import(
            self.handle, answers.ctypes.data, len(answers), records.ctypes.data, len(records)
        )


class ReferenceIndex:
    """The index of some consecutive references. Guessers only read it."""

    def __init__(self, texts: Sequence[Sequence[int]]) -> None:
        tokens = array("i", texts[0])
        for text in texts[1:]:
            tokens.extend((BOUNDARY, *text))
        self.handle = library().references_new(*tokens.buffer_info())
        weakref.finalize(self, library().references_free, self.handle).atexit = False


def _reference_indexes(texts: Sequence[Sequence[int]]) -> list[ReferenceIndex]:
    """One for each of the longest texts, and one for each run of others between those."""
    separate = set(heapq.nlargest(MOST_SEPARATE_REFERENCES, range(len(texts)), lambda i: len(texts[i])))
    indexes = []
    for _, numbers in itertools.groupby(range(len(texts)), lambda i: i if i in separate else None):
        run = [texts[number] for number in numbers]
        kind = (ReferenceIndex, len(run) > 1)
        indexes.append(shared_index(run, kind, functools.partial(ReferenceIndex, run)))
    return indexes


class Tree(NamedTuple):
    """A draft, and for the committed text and then each node, what another source could add there."""

    draft: Draft
    places: list[float]  # whole numbers, which name the places until the next step
    doubts: list[float]  # 1 - the confidence in the best next guess; 0 where one has been asked


class Guesser:
    """One request's index and tree."""

    def __init__(self, request: Request, memory: Memory, calibration: NDArray[np.float32]) -> None:
        self._library = library()
        indexes = _reference_indexes(request.references)
        self._owners = (memory, calibration, indexes)  # the library points into them
        references = array("Q", [index.handle for index in indexes])
        prompt = array("i", request.tokens[: request.prompt_length])
        self._handle = self._library.guesser_new(
            memory.handle, calibration.ctypes.data, *references.buffer_info(), *prompt.buffer_info()
        )
        weakref.finalize(self, self._library.guesser_free, self._handle).atexit = False
        self._nodes = array("d")
        self._informers: dict[float, str] = {}  # the source that last spoke at each place

    def observe(self, step: Step) -> None:
        draft, entries = step.draft, step.rows.entries
        numbers = array("i", (*step.tokens, *draft.tokens, *draft.parents))
        sizes = (len(step.tokens), len(draft))
        self._library.guesser_observe(
            self._handle,
            numbers.buffer_info()[0],
            *sizes,
            entries.tobytes(),
            *entries.shape[:2],
            step.rows.top_count,
        )

    def inform(
        self, place: float, source: str, entries: NDArray[Any], top_count: int, draw_is_shared: bool
    ) -> None:
        """Adds another source's row to the evidence at a place in the tree."""
        self._informers[place] = source
        row = (entries.tobytes(), len(entries), top_count)
        self._library.guesser_inform(self._handle, int(place), *row, draw_is_shared)

    def grow(
        self,
        limit: int,
        least_chance: float,
        least_confidence: float,
        is_chain: bool,
    ) -> Tree:
        if len(self._nodes) < (limit + 1) * NODE_FIELDS:
            self._nodes = array("d", bytes(8 * (limit + 1) * NODE_FIELDS))
        count = self._library.guesser_grow(
            self._handle, limit, least_chance, least_confidence, is_chain, self._nodes.buffer_info()[0]
        )
        fields = self._nodes[: (count + 1) * NODE_FIELDS].tolist()
        if not count:
            return Tree(NO_DRAFT, fields[5:6], fields[6:])
        tokens, parents, confidences, margins, sources = (
            fields[NODE_FIELDS + i :: NODE_FIELDS] for i in range(5)
        )
        places = fields[5::NODE_FIELDS]
        draft = Draft(
            map(int, tokens),
            map(int, parents),
            confidences=confidences,
            margins=margins,
            sources=[
                SOURCES[int(source)] if source < len(SOURCES) else self._informers[places[int(parent) + 1]]
                for source, parent in zip(sources, parents, strict=True)
            ],
        )
        return Tree(draft, places, fields[6::NODE_FIELDS])

    def remember_answer(self) -> None:
        self._library.guesser_remember_answer(self._handle)
