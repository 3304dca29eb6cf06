"""Shows an answer as it streams: text and calls on standard output, and thoughts on standard error."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING

from predictor.cli.console import GREEN, UNCOLORED, murmur, show

if TYPE_CHECKING:
    from predictor import Piece, ToolCall


class AnswerShower:
    """As a context, it ends the answer's last line."""

    def __init__(self, colors_drafts: bool) -> None:
        self._colors_drafts = colors_drafts
        self._is_thinking = self._has_text = False

    def __enter__(self) -> AnswerShower:
        return self

    def __exit__(self, *_: object) -> None:
        self._end_thoughts()
        show("\n")

    def thoughts(self, text: str) -> None:
        self._is_thinking = True
        murmur(text)

    def text(self, piece: Piece) -> None:
        self._end_thoughts()
        self._has_text = True
        show(piece, (GREEN if piece.drafted else UNCOLORED) if self._colors_drafts else None)

    def calls(self, calls: Sequence[ToolCall]) -> None:
        """Each is a line of JSON."""
        self._end_thoughts()
        lines = [f'{{"name": {json.dumps(call.name)}, "arguments": {call.arguments}}}' for call in calls]
        show("\n".join([""] * self._has_text + lines))

    def _end_thoughts(self) -> None:
        if self._is_thinking:
            self._is_thinking = False
            murmur("\n\n")
