"""How far a run is from plain decoding, from the chances that the engine reports as it goes."""

import math
from collections import Counter
from dataclasses import dataclass, field

from predictor.engine.explaining import Account


@dataclass
class Distance:
    """Sums over an answer's tokens, each emitted with chance r where plain decoding's is p.

    A token is a draw from r, so the mean of max(0, 1 - p / r) estimates the total variation between r and p,
    and that of log(r / p) their KL divergence. A sum is None once a term of it is unknown or infinite.
    """

    undrawable: int | None = 0
    total_variation: float | None = 0.0
    kl: float | None = 0.0
    counts: Counter[str] = field(default_factory=Counter)

    def add(self, account: Account, emitted: int) -> None:
        self.counts.update(account.reasons.values())
        if account.plain_chances is None or self.undrawable is None:
            self.undrawable = self.total_variation = self.kl = None
            return
        plain = account.plain_chances[:emitted]
        self.undrawable += plain.count(0)
        if account.chances is None or self.total_variation is None:
            self.total_variation = self.kl = None
            return
        for p, r in zip(plain, account.chances, strict=False):
            if r > p:
                self.total_variation += 1 - p / r
            if r != p and self.kl is not None:
                self.kl = self.kl + math.log(r / p) if p and r else None
