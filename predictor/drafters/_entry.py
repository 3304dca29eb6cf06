"""How a built-in drafter is declared, and what it is made from."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import NamedTuple

from predictor.arguments import GenerationSettings, PredictorArgument
from predictor.drafters.base import Drafter
from predictor.drafters.head.published import PublishedHead
from predictor.runtime.runner import ModelRunner
from predictor.text.tokenizer import Tokenizer

UNCUT_LENGTH = 5  # of a draft, when neither the request nor the policy sizes it


@dataclass(kw_only=True)
class Setup:
    arguments: PredictorArgument
    runner: ModelRunner  # the target's
    draft_runner: ModelRunner | None  # the draft model's, on the same cache
    head: PublishedHead | None = None
    tokenizer: Tokenizer
    end_tokens: Collection[int]
    policy_cuts: bool
    verifier_takes_random_drafts: bool

    def usual_limit(self, most: int, uncut: int = UNCUT_LENGTH) -> int:
        """The most nodes for a request that sets no speculate_max_draft_token_num."""
        return most if self.policy_cuts else uncut


class DrafterEntry(NamedTuple):
    """A file in this folder becomes a value of speculate_method by naming one of these `ENTRY`."""

    create: Callable[[Setup], Drafter | None]
    # Used unless the user names another.
    policy: str = "fixed"
    verifier: Callable[[GenerationSettings], str] = lambda _: "exact"
    refuse_misfits: Callable[[PredictorArgument], None] = lambda _: None  # before the target loads
    usual_length: int | None = None  # of its drafts, if the policy does not decide it
    takes_draft_model: bool = False  # or a head, by draft_model_name_or_path
    takes_head: bool = False  # unless it is given another, a model's own
    needs_head: bool = False
    keeps_memory: bool = False
    gives_margins: bool = True
