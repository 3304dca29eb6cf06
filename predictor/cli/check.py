"""`predictor check`: tests the installation, and the verifier's claims, on the user's own model."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from predictor.arguments import ModelArgument, PredictorArgument
from predictor.cli.console import say, show, unwind_on_sigterm
from predictor.cli.flags import parse_flags
from predictor.errors import PredictorError
from predictor.options.declaration import options_of

ABOUT = (
    "Tests the installation on a model: that extra rows change no bit, that speculation changes no text, and "
    "that the verifier keeps its claims. It takes the flags of `predictor`, and writes no file."
)
PROMPT = "Tell a short story about a cat."
ANSWER_TOKENS = 32
# A check takes the command line of a real run, but must leave that run's files as they are.
LEFT_OUT = (
    *("data_file", "prompt_template", "encoding", "output_file", "output_details", "resume", "benchmark"),
    *("trace", "verbose", "color", "draft_memory", "stop", "stop_token_ids"),
)


def run(words: Sequence[str]) -> int:
    given = parse_flags(words, "predictor check", ABOUT, PredictorArgument, ModelArgument)
    if left_out := [name for name in LEFT_OUT if given.values.get(name)]:
        say(f"The check leaves out {', '.join(left_out)}")
    names = options_of(PredictorArgument).keys() - LEFT_OUT
    values = {name: value for name, value in given.values.items() if name in names and value is not None}
    values.setdefault("max_length", max(ANSWER_TOKENS, values.get("min_length", 0)))

    from predictor.evaluation.checks import Checks  # not before now: this loads Paddle

    checks = Checks(values, values.get("prompt", PROMPT))
    unwind_on_sigterm()  # importing Paddle replaces the handler
    say(checks.predictor.describe())
    counts: Counter[str] = Counter()
    for name, finding in checks.run():
        counts[finding.status] += 1
        show(f"{finding.status:<4}  {name}: {finding.detail}\n")
    if counts["FAIL"]:
        raise PredictorError(f"{counts['FAIL']} of {counts.total()} checks failed; see the lines marked FAIL")
    say(f"{counts['ok']} checks passed, and {counts['skip']} had nothing to test")
    return 0
