"""What a draft policy is."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from predictor.arguments import PredictorArgument
from predictor.drafters.base import Terms
from predictor.runtime.model_info import ModelInfo
from predictor.state.draft import Draft


@dataclass(kw_only=True)
class Pass:
    """A finished step in which every request was decoding."""

    requests: int
    """How many took part."""
    rows: int
    """One for each request, and one for each draft node."""
    seconds: float
    """All of the step but drafting."""
    drafting_seconds: float
    """The time spent on drafting."""
    tokens: int
    """How many were emitted."""


class DraftPolicy(ABC):
    """Picks how many leading nodes of each proposal are verified."""

    takes_trees: bool = True
    """If not, it is only given chains."""

    def on_model_loaded(self, model: ModelInfo) -> None:  # noqa: B027
        """Called before it is given any request."""

    @abstractmethod
    def size(self, draft: Draft) -> int:
        """The count for one draft, from that draft alone.

        Under `rejection` the answer keeps its distribution only if taking a node depends on nothing after it,
        and not on its token.
        """

    def size_batch(self, drafts: Sequence[Draft], other_rows: int, drafting_seconds: float) -> Sequence[int]:
        """The counts for those requests whose text can't depend on them, so anything may be weighed here.

        `other_rows` are in the pass whatever is chosen, and `drafting_seconds` went into this step's drafts.
        """
        return [self.size(draft) for draft in drafts]

    def terms(self, is_isolated: bool) -> Terms:
        """What drafters need not propose. For an isolated request, which `size` serves, they never vary."""
        return Terms()

    def observe(self, finished: Pass) -> None:  # noqa: B027
        """Called after each step without prompt tokens in it."""


class PolicyEntry(NamedTuple):
    """A file in this folder becomes a value of speculate_draft_policy by naming one of these `ENTRY`."""

    create: Callable[[PredictorArgument], DraftPolicy]
    options: tuple[str, ...] = ()  # that it reads, and a resumed run must therefore keep
    cuts: bool = True  # if not, drafters keep their proposals short
    reads_margins: bool = False
