"""The result of one check."""

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    status: Literal["ok", "FAIL", "skip"]
    detail: str
