"""What the drafter needs of any kind of head."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from numpy.typing import NDArray

from predictor.drafters._source import Chunk
from predictor.drafters.head.record import Record
from predictor.ops.operands import Tensor
from predictor.runtime.hidden_states import HiddenStates
from predictor.state.request import Request

TOP_COUNT = 8
MOST_BRANCHES = 4  # places of one request that a pass is run for
Path = tuple[int, ...]  # tokens drafted after the committed text
Place = tuple[Request, Path]  # where a head is asked for the next token


class Tokens(NamedTuple):
    """The last token of each place's path, on the device: these items of a float32 tensor, flattened."""

    tensor: Tensor
    items: Sequence[int]


class Logits(NamedTuple):
    values: Tensor  # [places, the head's vocabulary]
    confidences: Tensor | None = None  # [places, 1]: the chance that the guess is accepted


Output = Logits | NDArray[Any]  # or else [places, entries, 3], as `Ops.sample` gives them


class Passes(ABC):
    """A step calls `begin` once, and then `extend` for each further round of places."""

    length: int  # of the longest path that it drafts
    rounds: int  # in which it is asked after nodes of a merged tree
    is_stepwise = False  # each position costs as much as the first
    row_seconds = 0.0  # of storing one of the target's rows

    def new_record(self) -> Record:
        return Record(tries=3, hit_rate=0.7, hoped=2.8)

    def lookahead(self) -> int:
        """As `Source.lookahead`."""
        return 0

    def key(self, path: Path) -> Hashable:
        """All of a path that the next logits depend on."""
        return path

    def read(self, chunks: Sequence[Chunk]) -> None:  # noqa: B027
        """As `Source.read`."""

    def rest(self, is_resting: bool, idle: Sequence[Request]) -> None:  # noqa: B027
        """Called in each step, with the requests that it does not draft for."""

    def waking_seconds(self, request: Request) -> float:
        return 0.0

    @abstractmethod
    def observe(self, request: Request, hidden: HiddenStates, is_isolated: bool) -> None:
        """`hidden` has the rows that gave the tokens of the request's last step."""

    def prepare(self, request: Request) -> bool:
        """Whether it can draft for the request now. If so, `begin` has the room that it needs."""
        return True

    @abstractmethod
    def begin(self, requests: Sequence[Request]) -> Output:
        """For the token after each one's committed text."""

    def admits(self, place: Place) -> bool:
        """Whether the next `extend` may have the place, for which it then has room."""
        return len(place[1]) < self.length

    @abstractmethod
    def extend(self, places: Sequence[Place], tokens: Tokens | None = None) -> Output:
        """With `tokens`, the paths' own need only tell the places apart."""
