"""`predictor trace FILE`: turns a trace into one web page."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Sequence

from predictor.cli.console import say
from predictor.cli.flags import parse_flags
from predictor.cli.output_file import OutputFile
from predictor.errors import PredictorError
from predictor.options.declaration import CheckedOptions, Group
from predictor.options.kinds import Location

ABOUT = "`predictor trace FILE` turns what --trace wrote into one HTML page, which needs no network."
WRITE_BYTES = 1 << 16
FILES = Group("Input and output", "files")


@dataclasses.dataclass(kw_only=True)
class TraceArgument(CheckedOptions):
    trace: str | None = FILES.option(None, Location("a path"), "The trace, if it is not the first word.")
    output_file: str = FILES.option("trace.html", Location("a path"), "Where the page goes.")


def run(words: Sequence[str]) -> int:
    if words and not words[0].startswith("-"):
        words = [f"--trace={words[0]}", *words[1:]]
    arguments = parse_flags(words, "predictor trace", ABOUT, TraceArgument).build(TraceArgument)
    if arguments.trace is None:
        raise PredictorError("no trace is given; run `predictor trace FILE` on a file that --trace wrote")
    output = OutputFile(arguments.output_file, {"trace": arguments.trace}, resume=False)

    from predictor.evaluation.trace_file import read_trace  # not before now: these load numpy
    from predictor.evaluation.trace_page import render_page

    answers = read_trace(arguments.trace)
    with output.opened(None, []):
        pending = bytearray()
        for piece in render_page(os.path.basename(arguments.trace), answers):
            pending += piece.encode("utf-8", "backslashreplace")
            if len(pending) >= WRITE_BYTES:
                output.write(bytes(pending))
                pending.clear()
        output.write(bytes(pending))
    say(f"Wrote {output.path}")
    return 0
