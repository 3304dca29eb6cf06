"""What a verify strategy is."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from predictor.arguments import GenerationSettings
from predictor.errors import PredictorError
from predictor.options.built_in import built_in_entry
from predictor.options.declaration import Option, did_you_mean
from predictor.options.kinds import Kind
from predictor.runtime.model_info import ModelInfo
from predictor.runtime.row import Row
from predictor.state.draft import ROOT, Draft
from predictor.state.request import Request


class Verdict(NamedTuple):
    """A verifier's answer."""

    path: Sequence[int]
    """The accepted nodes, from the first level down. On a chain, `range(count)`."""
    token: int
    """The bonus token, emitted after them."""


@dataclass(frozen=True, kw_only=True)
class Explanation:
    """What a verifier can say of a verdict."""

    reasons: Mapping[int, str] = field(default_factory=dict)
    """By node, a few fixed words on why it stood or fell. Traces show them, and `predictor bench` counts
    each.
    """
    chances: Sequence[float] | None = None
    """For each token of the verdict, the bonus token too: the chance that the rule would emit it there, given
    the draft and the tokens before it. They give the distance from plain decoding. A lossless rule needs
    none.
    """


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
    sees_empty_drafts: bool = False
    """Whether it also decides the steps for which the drafter has no guess, and an answer's first token."""

    def on_model_loaded(self, model: ModelInfo) -> None:  # noqa: B027
        """Called before it is given any request."""

    @abstractmethod
    def verify(self, draft: Draft, rows: Sequence[Row], request: Request) -> Verdict:
        """`rows[0]` follows the committed text, and `rows[i + 1]` follows node i.

        So on a chain, `rows[i]` is the distribution for `draft.tokens[i]`. Unless it `sees_empty_drafts`, a
        step without a draft uses the request's sampler.
        """

    def matches_plain(self, settings: GenerationSettings) -> bool:
        """Whether the text is that of plain decoding, whatever is drafted.

        Only then may drafts be sized by timing, by batch mates or by the room in the cache.
        """
        return False

    def explain_verdict(
        self, draft: Draft, rows: Sequence[Row], request: Request, verdict: Verdict
    ) -> Explanation:
        """Called right after `verify`, and only for a trace or a benchmark."""
        return Explanation()


def follow(draft: Draft, rows: Sequence[Row], wanted: Callable[[Row], int]) -> Verdict:
    """Walks down the draft while it holds the token wanted at each row, then closes with the draw."""
    path, node = [], ROOT
    while (child := draft.child(node, wanted(rows[node + 1]))) is not None:
        path.append(node := child)
    return Verdict(path, rows[node + 1].drawn)


def explained_path(
    draft: Draft,
    verdict: Verdict,
    stood: str | Callable[[int], str],
    fell: str,
    chance: Callable[[int, int], float] | None = None,
) -> Explanation:
    """With a reason for each accepted node, and one for the guesses after the last.

    `chance(node, token)` is that of emitting the token after the node.
    """
    nodes = [ROOT, *verdict.path]
    reasons = {node: stood if isinstance(stood, str) else stood(node) for node in verdict.path}
    reasons |= dict.fromkeys(draft.children(nodes[-1]).values(), fell)
    tokens = [*(draft.tokens[node] for node in verdict.path), verdict.token]
    return Explanation(reasons=reasons, chances=chance and list(map(chance, nodes, tokens)))


def window_caveat(window: int, longest_draft: int) -> str:
    return (
        ""
        if longest_draft > window
        else f"the window can't fire: it needs speculate_max_draft_token_num > {window}"
    )


class VerifierEntry(NamedTuple):
    """A file in this folder becomes a value of speculate_verify_strategy by naming one of these `ENTRY`."""

    create: Callable[[GenerationSettings], Verifier]
    options: tuple[str, ...] = ()  # that it reads, and a resumed run must therefore keep
    caveat: Callable[[GenerationSettings, int], str] | None = None  # for start-up, given the longest draft
    # A request's settings that were not given, from them and the drafter's usual length of a draft.
    fill_in: Callable[[GenerationSettings, int], dict[str, int]] | None = None
    keywords: Mapping[str, Kind] = {}  # that speculate_verify_options may hold

    @classmethod
    def of(cls, verifier: Callable[..., Verifier], **keywords: Kind) -> "VerifierEntry":
        """For a class whose constructor takes its options."""

        def create(settings: GenerationSettings) -> Verifier:
            return verifier(**entry.checked(verifier.__name__, settings.speculate_verify_options))

        entry = cls(create, keywords=keywords)
        return entry

    def checked(self, name: str, given: Mapping[str, Any]) -> dict[str, Any]:
        """speculate_verify_options for the verifier of this name. A value of None leaves the default."""
        if given and not self.keywords:
            own = f" (it has {' and '.join(self.options)})" if self.options else ""
            raise PredictorError(
                f"{name} takes no speculate_verify_options, but got {', '.join(map(repr, given)):.200}; "
                f"leave them out{own}"
            )
        for key in given.keys() - self.keywords.keys():
            hint = did_you_mean(key, self.keywords) or f"; it has {', '.join(self.keywords)}"
            raise PredictorError(f"{name} has no option {key!r:.80} in speculate_verify_options{hint}")
        declared = {key: Option(None, kind, "", "answer", "", {}) for key, kind in self.keywords.items()}
        return {key: declared[key].checked(key, value) for key, value in given.items() if value is not None}


def check_verify_options(settings: GenerationSettings, shared: GenerationSettings) -> None:
    """A request's. It can't give a plug-in others than the predictor did, as those may name files or code."""
    choice, options = settings.speculate_verify_strategy or "exact", settings.speculate_verify_options
    if entry := built_in_entry("verifiers", choice):
        entry.checked(choice, options)
    elif options and options != shared.speculate_verify_options:
        raise PredictorError(
            "a request can't change the speculate_verify_options of a plug-in; leave them out, or in Python "
            "give an instance as speculate_verify_strategy"
        )
