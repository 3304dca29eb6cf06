"""The passes of a head that `train-head` made. It has no cache, and reads one row of the target's."""

from collections.abc import Hashable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

from numpy.typing import NDArray

from predictor.drafters.head.network import HeadNetwork
from predictor.drafters.head.passes import Passes, Path, Place, Tokens
from predictor.drafters.head.record import Record
from predictor.ops.operands import Tensor
from predictor.runtime.hidden_states import HiddenStates
from predictor.state.request import Request


class TrainedPasses(Passes):
    rounds = 2

    def __init__(self, network: HeadNetwork) -> None:
        self.length, self._network = network.length, network
        self._hidden: WeakKeyDictionary[Request, HiddenStates] = WeakKeyDictionary()
        self._states: Tensor = None  # of its last pass
        self._rows: dict[Request, int] = {}

    def new_record(self) -> Record:
        return Record(tries=20, hit_rate=0.3)

    def key(self, path: Path) -> Hashable:
        return len(path), path[-1:]

    def observe(self, request: Request, hidden: HiddenStates, is_isolated: bool) -> None:
        self._hidden[request] = hidden.part(len(hidden.rows) - 1, 1)

    def begin(self, requests: Sequence[Request]) -> NDArray[Any]:
        hidden = [self._hidden[request] for request in requests]
        self._states = self._network.states(hidden, [request.tokens[-1] for request in requests])
        self._rows = {request: row for row, request in enumerate(requests)}
        return self.extend([(request, ()) for request in requests])

    def extend(self, places: Sequence[Place], tokens: Tokens | None = None) -> NDArray[Any]:
        rows = [(self._rows[request], len(path), (path or request.tokens)[-1]) for request, path in places]
        return self._network.guesses(self._states, rows)
