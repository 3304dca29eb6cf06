"""Backslash escapes in a typed stop string and the like, where a line end is awkward to write."""

import re

_ESCAPE = re.compile(r"""\\(x[0-7][0-9a-fA-F]|[nrt\\'"])""")
_CONTROLS = {"n": "\n", "r": "\r", "t": "\t"}


def as_meant(name: str, typed: str) -> str:
    """The option's value. The escapes are llama.cpp's, and as there, any other backslash stands."""
    return (
        _ESCAPE.sub(_character, typed)
        if name in ("stop", "dry_sequence_breakers", "prompt_template")
        else typed
    )


def _character(escape: re.Match[str]) -> str:
    code = escape[1]
    return chr(int(code[1:], 16)) if code[0] == "x" else _CONTROLS.get(code, code)
