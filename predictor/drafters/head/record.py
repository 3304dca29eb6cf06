"""How well a draft head has guessed."""


class Record:
    """How the head's best guesses at the next token have fared. It starts as if a few had been fair."""

    DECAY = 0.995

    def __init__(self) -> None:
        self._tries, self._hits, self._foretold = 20.0, 6.0, 6.0

    @property
    def hit_rate(self) -> float:
        return self._hits / self._tries

    @property
    def trust(self) -> float:
        """What the head's own probabilities must be multiplied by."""
        return self._hits / self._foretold

    def add(self, probability: float, is_hit: bool) -> None:
        self._tries = self._tries * self.DECAY + 1
        self._hits = self._hits * self.DECAY + is_hit
        self._foretold = self._foretold * self.DECAY + max(probability, 1e-3)
