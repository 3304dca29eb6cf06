"""Decides when the steps' reports go to the HTTP process.

Waking it, and then a client, takes a core from the engine for about a millisecond, since each pass has
emptied the CPU's caches. That is a tenth of a small model's step, so quick steps share one waking.
"""

from collections.abc import Callable
from time import monotonic

from predictor.server.messages import Report, Update

SECONDS_BETWEEN_REPORTS = 0.05


class Outbox:
    """Holds a report back only if it just adds tokens to the answers that the last one added to."""

    def __init__(self) -> None:
        self._held: list[Update] = []
        self._growing: list[int] = []  # the keys of the unfinished answers that the last step added to
        self._due = 0.0

    def post(self, report: Report, send: Callable[[Report], None]) -> None:
        updates, status = report
        self._held += updates
        growing = [update.key for update in updates if not (update.ending or update.fault)]
        is_routine = growing == self._growing and 0 < len(growing) == len(updates) == len(status.slots)
        self._growing, now = growing, monotonic()
        if not is_routine or now >= self._due:
            send(Report(self._held, status))
            self._held, self._due = [], now + SECONDS_BETWEEN_REPORTS

    def discard(self) -> set[int]:
        """Drops what it holds, and gives the keys of the answers that now have a gap."""
        held, self._held = self._held, []
        return {update.key for update in held}
