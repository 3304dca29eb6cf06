"""What `predictor` runs when it is given no prompt."""

from __future__ import annotations

from collections.abc import Mapping

from predictor.arguments import VERIFY_SETTINGS
from predictor.options.layering import SAMPLING_SETTINGS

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
    if given.get("speculate_method") == "inference_with_reference":
        defaults["speculate_max_ngram_size"] = 3
        defaults["speculate_max_draft_token_num"] = 10
    return defaults
