"""How well a draft model has guessed."""

from predictor.runtime.row import Row


class Record:
    """How often the model's guess was the emitted token: overall, and by how sure it was."""

    BINS = 10
    DECAY = 0.97

    def __init__(self) -> None:
        self.hit_rate = 0.7
        self._graded = 3
        # Each bin starts as if the model's own probability had held for a few guesses.
        self._hits = [4 * (index + 0.5) / self.BINS for index in range(self.BINS)]
        self._tries = [4.0] * self.BINS

    def confidence(self, sureness: float) -> float:
        index = self._bin(sureness)
        return self._hits[index] / self._tries[index]

    def add(self, sureness: float, is_hit: bool) -> None:
        self._graded += 1
        self.hit_rate += (is_hit - self.hit_rate) * max(1 / self._graded, 1 - self.DECAY)
        index = self._bin(sureness)
        self._hits[index] = self._hits[index] * 0.99 + is_hit
        self._tries[index] = self._tries[index] * 0.99 + 1

    def _bin(self, sureness: float) -> int:
        return min(int(sureness * self.BINS), self.BINS - 1)


def sureness(row: Row) -> float:
    """The model's own probability of its top token. It says nothing about which token is drawn."""
    return row.raw_top_probs[0]
