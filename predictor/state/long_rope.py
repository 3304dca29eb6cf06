"""Which of LongRoPE's two lists of frequencies turns a text. All of a text's keys are of one kind."""

import sys
from typing import NamedTuple


class LongRope(NamedTuple):
    """Without LongRoPE, every text is short."""

    short_length: int = sys.maxsize  # of the longest short text

    def is_long(self, length: int) -> bool:
        return length > self.short_length

    def reach(self, length: int) -> int:
        """How many positions after a text of this length are of its kind, and so may share its pass."""
        return sys.maxsize if self.is_long(length) else self.short_length - length

    def beside(self, target: "LongRope", context: int) -> "LongRope":
        """For a draft model, whose keys share the target's blocks and so can change kind only with those.

        If that would be too late for it, all its texts are long: short frequencies fail on a long text, while
        long ones only do a little worse on a short text.
        """
        if context <= self.short_length:
            return LongRope()
        return target if target.short_length <= self.short_length else LongRope(0)
