"""How well a draft head has guessed."""


class Record:
    """How the head's first choices have fared. It starts as if a few had hit as often as it foretold."""

    DECAY = 0.995
    NODES_A_HIT = 4

    def __init__(self, tries: float, hit_rate: float, hoped: float = 0.0) -> None:
        """Of those tries, the `hoped` are halved by each wild guess: a useless head soon shows, and a good
        one can be unlucky.
        """
        self._tries, self._hoped, self._hoped_rate = tries, hoped, hit_rate
        self._hits = self._foretold = tries * hit_rate
        self.allowance = 1
        """The nodes that its real hits have earned it. A head can be sure and wrong."""

    @property
    def hit_rate(self) -> float:
        return self._hits / self._tries

    @property
    def trust(self) -> float:
        """What the head's own probabilities must be multiplied by."""
        return self._hits / self._foretold

    def gain(self, length: int, least_chance: float) -> float:
        """The tokens expected of a chain, less what verifying it costs."""
        return sum(max(self.hit_rate**depth - least_chance, 0.0) for depth in range(1, length + 1))

    def add(self, probability: float, is_hit: bool, is_wild: bool) -> None:
        """A guess `is_wild` if the token was not among its choices at all."""
        lost = self._hoped / 2 if is_wild else 0.0
        self._hoped, lost_hits = (self._hoped - lost) * self.DECAY, lost * self._hoped_rate
        self.allowance += self.NODES_A_HIT * is_hit
        self._tries = (self._tries - lost) * self.DECAY + 1
        self._hits = (self._hits - lost_hits) * self.DECAY + is_hit
        self._foretold = (self._foretold - lost_hits) * self.DECAY + max(probability, 1e-3)
