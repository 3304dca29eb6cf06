"""What a verify strategy is."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

from predictor.arguments import GenerationSettings
from predictor.runtime.row import Row
from predictor.state.draft import ROOT, Draft
from predictor.state.request import Request


class Verdict(NamedTuple):
    """A verifier's answer."""

    path: Sequence[int]
    """The accepted nodes, from the first level down. On a chain, `range(count)`."""
    token: int
    """The bonus token, emitted after them."""


class Verifier(ABC):
    """Decides how much of a draft stands. Its constructor gets `speculate_verify_options` as keywords."""

    lossy: bool = True
    """Whether answers may follow another distribution than plain decoding's."""
    takes_trees: bool = False
    """If not, it is only given chains."""
    top_count: int = 5
    """How many top tokens each row lists, at least."""
    takes_random_drafts: bool = False
    """Whether a draft model should sample its guesses, and give `Draft.distributions`."""

    @abstractmethod
    def verify(self, draft: Draft, rows: Sequence[Row], request: Request) -> Verdict:
        """`rows[0]` follows the committed text, and `rows[i + 1]` follows node i.

        So on a chain, `rows[i]` is the distribution for `draft.tokens[i]`. The draft is never empty: a step
        without one uses the request's sampler.
        """

    def matches_plain(self, settings: GenerationSettings) -> bool:
        """Whether the text is that of plain decoding, whatever is drafted.

        Only then may drafts be sized by timing, by batch mates or by the room in the cache.
        """
        return False


def follow(draft: Draft, rows: Sequence[Row], wanted: Callable[[Row], int]) -> Verdict:
    """Walks down the draft while it holds the token wanted at each row, then closes with the draw."""
    path, node = [], ROOT
    while (child := draft.child(node, wanted(rows[node + 1]))) is not None:
        path.append(node := child)
    return Verdict(path, rows[node + 1].drawn)


class VerifierEntry(NamedTuple):
    """A file in this folder becomes a value of speculate_verify_strategy by naming one of these `ENTRY`."""

    create: Callable[[GenerationSettings], Verifier]
    options: tuple[str, ...] = ()  # that it reads, and a resumed run must therefore keep
    caveat: Callable[[GenerationSettings, int], str] | None = None  # for start-up, given the longest draft
    # A request's settings that were not given, from them and the drafter's usual length of a draft.
    fill_in: Callable[[GenerationSettings, int], dict[str, int]] | None = None
