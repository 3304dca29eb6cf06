"""What `predictor` runs when it is given no prompt."""

from __future__ import annotations

import secrets
import textwrap
from collections.abc import Mapping
from typing import TYPE_CHECKING

from predictor.arguments import VERIFY_SETTINGS
from predictor.cli.console import murmur, say
from predictor.options.layering import SAMPLING_SETTINGS

if TYPE_CHECKING:
    from predictor import Generation, Predictor, PredictorArgument

# An edit repeats most of its input, so drafts copied from the prompt are mostly right.
EXAMPLE_PROMPT = '''\
Fix the typo in this code. Reply with the whole code.

```python
def summarise(scores):
    """Return the lowest, the highest and the mean score."""
    if not scores:
        raise ValueError("there are no scores")
    lowest = min(scores)
    highest = max(scroes)
    mean = sum(scores) / len(scores)
    return {"lowest": lowest, "highest": highest, "mean": mean}


print(summarise([72, 85, 90, 64]))
```'''


def example_defaults(given: Mapping[str, object]) -> dict[str, object]:
    """Settings that show speculation at work, without making void any that the user gave."""
    defaults: dict[str, object] = {}
    if not {*SAMPLING_SETTINGS, *VERIFY_SETTINGS} & given.keys():
        defaults["decode_strategy"] = "greedy_search"
    else:  # so that plain decoding makes the same draws
        defaults["seed"] = secrets.randbits(63)
    if given.get("speculate_method") == "inference_with_reference":
        defaults["speculate_max_ngram_size"] = 3
        defaults["speculate_max_draft_token_num"] = 10
    return defaults


def show_question(colors_drafts: bool) -> None:
    say("Running the built-in example, a code edit; give your own with --prompt or --data_file")
    say("")
    say("Prompt:")
    murmur(textwrap.indent(EXAMPLE_PROMPT, "  ") + "\n\n")
    say("Answer, with the tokens that were drafted in green:" if colors_drafts else "Answer:")


def show_gain(predictor: Predictor, arguments: PredictorArgument, drafted: Generation) -> None:
    """Answers the example again without drafts, and compares the two."""
    is_recorded = arguments.trace or arguments.verbose  # which would record the second answer too
    if not drafted.stats.drafted or is_recorded or arguments.decode_strategy == "block_confidence":
        return
    say("")
    say("Answering again without speculation, to compare:")
    (plain,) = predictor.generate([EXAMPLE_PROMPT], speculate_max_draft_token_num=0)
    for line in comparison(plain, drafted):
        say(line)


def comparison(plain: Generation, drafted: Generation) -> list[str]:
    """Speeds leave out the prompt's pass, which speculation does not shorten."""
    if not (plain.stats.decode_s and drafted.stats.decode_s):
        return [f"Plain decoding gave nothing to time: {plain.error or 'its answer is one token long'}"]
    slow, fast = ((len(one.token_ids) - 1) / one.stats.decode_s for one in (plain, drafted))
    text = "the same text" if plain.token_ids == drafted.token_ids else "a different text"
    return [
        f"  plain decoding  {plain.stats.steps:4} passes of the model {slow:7.1f} tokens/s",
        f"  speculation     {drafted.stats.steps:4} passes of the model {fast:7.1f} tokens/s",
        f"Speculation gave {text}, {fast / slow:.1f} times as fast after the first token.",
    ]
