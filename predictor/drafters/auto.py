"""Drafts one tree from every source: the request's own text, the memory, and any draft model or head."""

import logging
from collections import OrderedDict
from collections.abc import Sequence

from predictor.drafters._entry import DrafterEntry, Setup
from predictor.drafters._source import BatchSource, Chunk, Source
from predictor.drafters.base import Order, Step
from predictor.drafters.draft_head import DraftHead, load_head, refuse_quantized_head
from predictor.drafters.draft_model import DraftModel
from predictor.drafters.guessing.guesser import Guesser, Memory, new_calibration
from predictor.drafters.guessing.memory_file import MemoryFile
from predictor.drafters.guessing.tree import GrowingTree
from predictor.state.draft import Draft
from predictor.state.request import Request

SHARED_MEMORY = {"entries": 1 << 18, "answer_tokens": 1 << 17}
SCOPE_MEMORY = {"entries": 1 << 16, "answer_tokens": 1 << 16}  # for each of a server's scopes
MOST_SCOPES = 32  # whose memories are kept; the least recently used goes
OWN_MEMORY = {"entries": 1 << 14, "answer_tokens": 16}


class Auto(BatchSource):
    name = "auto"
    top_count = 6

    def __init__(
        self, usual_limit: int, sources: Sequence[Source], remembers: bool, file: MemoryFile | None
    ) -> None:
        """`sources` add their guesses to its own copies."""
        self.sources = sources
        self._usual_limit = usual_limit
        self._has_head = any(isinstance(source, DraftHead) for source in sources)
        self._memory = Memory(**SHARED_MEMORY) if remembers else None
        self._scopes: OrderedDict[str, Memory] = OrderedDict()
        self._file = file
        self._has_news = False
        if file and self._memory:
            file.load_into(self._memory)
        # A guess is right less often when sampling, so greedy and sampled requests are calibrated apart.
        self.calibrations = {
            is_greedy: new_calibration(has_head=self._has_head) for is_greedy in (False, True)
        }
        self._guessers: dict[Request, Guesser] = {}

    def start(self, request: Request, is_isolated: bool) -> None:
        memory = self._memory_of(None if is_isolated else request.scope)
        shared = self.calibrations[request.settings.greedy]
        calibration = new_calibration(has_head=self._has_head) if is_isolated else shared
        self._guessers[request] = Guesser(request, memory, calibration)
        self._has_news |= memory is self._memory
        for source in self.sources:
            source.start(request, is_isolated)

    def read(self, chunks: Sequence[Chunk]) -> None:
        for source in self.sources:
            source.read(chunks)

    def lookahead(self, request: Request) -> int:
        return max((source.lookahead(request) for source in self.sources), default=0)

    def _memory_of(self, scope: str | None) -> Memory:
        if scope is None or self._memory is None:
            return Memory(**OWN_MEMORY)
        if not scope:
            return self._memory
        if scope not in self._scopes:
            self._scopes[scope] = Memory(**SCOPE_MEMORY)
        self._scopes.move_to_end(scope)
        if len(self._scopes) > MOST_SCOPES:
            self._scopes.popitem(last=False)
        return self._scopes[scope]

    def propose_batch(self, orders: Sequence[Order]) -> list[Draft]:
        trees = [GrowingTree(order, self._guessers[order.request], self._usual_limit) for order in orders]
        for source in self.sources:
            source.add_guesses(trees)
        return [tree.draft for tree in trees]

    def observe(self, request: Request, step: Step) -> None:
        self._guessers[request].observe(step)
        for source in self.sources:
            source.observe(request, step)

    def release(self, request: Request) -> None:
        self._guessers.pop(request).remember_answer()
        for source in self.sources:
            source.release(request)

    def save(self) -> None:
        if self._file and self._memory and self._has_news:
            self._has_news = bool(self._guessers)
            try:
                self._file.save(self._memory)
            except OSError as error:  # the answers matter more than the memory
                logging.getLogger("predictor").warning("draft_memory was not saved: %s", error)


def _create(setup: Setup) -> Auto:
    memory, file = setup.arguments.draft_memory, None
    if memory not in (None, "none"):
        file = MemoryFile(str(memory), setup.tokenizer, setup.runner.model.config.vocab_size)
    sources: list[Source] = []
    if setup.arguments.draft_model_name_or_path or setup.head:
        sources.append(
            DraftModel(setup, is_alone=False) if setup.draft_runner else load_head(setup, is_alone=False)
        )
    return Auto(setup.usual_limit(63), sources, remembers=memory != "none", file=file)


ENTRY = DrafterEntry(
    _create,
    policy="cost",
    refuse_misfits=refuse_quantized_head,
    takes_draft_model=True,
    takes_head=True,
    keeps_memory=True,
)
