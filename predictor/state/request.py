"""A request, as drafters, verifiers and the sampler see it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from predictor.arguments import GenerationSettings
from predictor.state.draft import Draft


class Masking(Protocol):
    """What the sampler needs of a grammar: grammar/constraint.py."""

    def masks(self, output_length: int, draft: Draft, skipped: int) -> list[NDArray[np.int32] | None]: ...


@dataclass(eq=False)
class Request:
    """One prompt being answered. It is hashable, so it can key a plug-in's own state. Never change it."""

    tokens: list[int]
    """The prompt, then the answer so far."""
    prompt_length: int
    """How many of `tokens` are the prompt's."""
    settings: GenerationSettings
    """The predictor's settings, with this request's changes."""
    seed: int
    """What this request's noise is keyed by. An unseeded request gets a random one."""
    references: Sequence[Sequence[int]] = ()
    """Tokenized texts that the answer will probably resemble. The model never sees them."""
    scope: str | None = ""
    """Who may learn of its text. Nothing remembered from a request may serve one of another scope.

    A `Predictor` has one scope. On the server it is the API key with `cache_salt`, and None for a request
    that has neither: such requests can't be told apart, so each is alone.
    """
    masking: Masking | None = field(default=None, metadata={"private": True})
    """Its grammar, if it has one.

    :meta private:
    """
    mirostat_mu: float | None = field(default=None, metadata={"private": True})
    """Mirostat's state, once it has moved.

    :meta private:
    """

    @property
    def output_length(self) -> int:
        """How many tokens the answer has so far."""
        return len(self.tokens) - self.prompt_length
