"""What an answer is made of, which its grammar and its parser must agree on."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from predictor.chat.dialect import CallFormat
from predictor.grammar.definition import Grammar

GAP = "\n\n"  # between thoughts and text that is not free, whose own line ends must stay


@dataclass(frozen=True)
class Shape:
    """Thoughts, then text, then calls, any of which it may lack. Markers are as in `Dialect.spelt`."""

    stand_ins: Mapping[int, str] = field(default_factory=dict)  # by token
    thinking: tuple[str, str] | None = None  # the opener, which is empty if the prompt has it, and the closer
    wraps_response: bool = False
    calls: CallFormat | None = None
    has_free_text: bool = True  # otherwise it is calls alone, or else the text of a user's grammar alone
    # Each function's arguments that are written bare, as in tagged.py, with whether they may be null.
    functions: Mapping[str, Mapping[str, bool]] = field(default_factory=dict)
    grammar: Grammar = ()

    @property
    def is_parsed(self) -> bool:
        """Whether its text may be less than its tokens spell."""
        return bool(self.thinking or self.calls)
