"""One step's questions to a head, and its answers."""

import time
from collections.abc import Collection, Hashable, Sequence

from predictor.drafters.head.guesses import Chooser, Guess, guess_of
from predictor.drafters.head.passes import Logits, Output, Passes, Path, Place, Tokens
from predictor.ops.operands import Tensor
from predictor.state.request import Request


class Drafting:
    """It waits for each pass, so the next can go where the head is surest."""

    def __init__(self, passes: Passes, chooser: Chooser | None, drawing: Collection[Request]) -> None:
        """For those that are `drawing`, the head's first choice is a draw."""
        self.seconds: list[float] = []  # of each pass
        self._passes, self._chooser, self._drawing = passes, chooser, drawing
        self._guesses: dict[tuple[Request, Hashable], Guess] = {}

    def known(self, place: Place) -> Guess | None:
        return self._guesses.get(self._key(place))

    def begin(self, requests: Sequence[Request]) -> None:
        started = time.perf_counter()
        self._take([(request, ()) for request in requests], self._passes.begin(requests))
        self.seconds.append(time.perf_counter() - started)

    def ask(self, places: Sequence[Place]) -> None:
        """One pass, for those that are not known and that the head admits. A request's lie together."""
        started = time.perf_counter()
        if new := self._admitted(places):
            self._take(new, self._passes.extend(new))
            self.seconds.append(time.perf_counter() - started)

    def _key(self, place: Place) -> tuple[Request, Hashable]:
        request, path = place
        return place if request in self._drawing else (request, self._passes.key(path))

    def _admitted(self, places: Sequence[Place]) -> list[Place]:
        distinct: dict[tuple[Request, Hashable], Place] = {}
        for place in places:
            distinct.setdefault(self._key(place), place)
        return [own for key, own in distinct.items() if key not in self._guesses and self._passes.admits(own)]

    def _take(self, places: Sequence[Place], output: Output) -> None:
        if not isinstance(output, Logits):
            self._note(places, [*map(guess_of, output)])
            return
        assert self._chooser is not None
        rows = [row for row, (request, _) in enumerate(places) if request in self._drawing]
        if len(rows) < len(places):
            self._note(places, self._chooser.best(self._chooser.top(output), output.confidences))
        if drawing := [places[row] for row in rows]:
            self._note(drawing, self._chooser.draw(output, rows, drawing))

    def _note(self, places: Sequence[Place], guesses: Sequence[Guess]) -> None:
        self._guesses.update(zip(map(self._key, places), guesses, strict=True))


class BlindDrafting(Drafting):
    """Queues all its passes on the device, and waits once. Until `fetch`, the token of rank r is called ~r,
    and is taken to be as likely as such tokens usually are.
    """

    RUNNERS_UP = (0.4, 0.15)  # the shares of a first choice's misses that go to the next two

    def __init__(self, passes: Passes, chooser: Chooser, hit_rates: dict[Request, float]) -> None:
        super().__init__(passes, chooser, ())
        self._own_chooser, self._hit_rates = chooser, hit_rates
        self._queued: list[tuple[Sequence[Place], Tensor, Tensor | None]] = []
        self._started, self._is_fetched = time.perf_counter(), False

    def ask(self, places: Sequence[Place]) -> None:
        """Their parents are in the last pass. After `fetch`, it answers no more."""
        if self._is_fetched or not (new := self._admitted(places)):
            return
        last, top, _ = self._queued[-1]
        rows, width = (
            {self._key(place): row for row, place in enumerate(last)},
            2 * self._own_chooser.top_count,
        )
        items = [rows[self._key((request, path[:-1]))] * width + ~path[-1] for request, path in new]
        self._take(new, self._passes.extend(new, Tokens(top, items)))

    def fetch(self) -> None:
        blind, self._guesses, self._is_fetched = dict[tuple[Request, Hashable], Guess](), {}, True
        for places, top, confidences in self._queued:
            blind.update(zip(map(self._key, places), self._own_chooser.best(top, confidences), strict=True))
        for request, ranks in (place for places, *_ in self._queued for place in places):
            path: Path = ()
            for depth, rank in enumerate(ranks):
                choices = blind[self._key((request, ranks[:depth]))].choices
                path += (choices[~rank][0] if choices[~rank:] else rank,)
            self._note([(request, path)], [blind[self._key((request, ranks))]])
        count = len(self._queued) if self._passes.is_stepwise else 1
        self.seconds = [(time.perf_counter() - self._started) / count] * count

    def _take(self, places: Sequence[Place], output: Output) -> None:
        assert isinstance(output, Logits)
        self._queued.append((places, self._own_chooser.top(output), output.confidences))
        self._note(places, [self._usual_guess(self._hit_rates[request]) for request, _ in places])

    def _usual_guess(self, hit_rate: float) -> Guess:
        chances = [hit_rate, *(min(share * (1 - hit_rate), hit_rate) for share in self.RUNNERS_UP)]
        return Guess([(~rank, chance) for rank, chance in enumerate(chances[: self._own_chooser.top_count])])
