"""What can be told from an answer alone, or beside a reference text."""

import re
import unicodedata
from collections.abc import Sequence
from decimal import Decimal

import numpy as np

LOOP_TOKENS, LOOP_REPEATS = 32, 3
REPEATED_RUN = 4

# Thai, Lao, kana, Han and Hangul are compared by character, since spaces don't mark their words.
_BY_CHARACTER = re.compile(
    "([\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af\uf900-\ufaff\U00020000-\U0003ffff])"
)
# After a letter, a digit or a bracket, a dash is a hyphen or a subtraction, and a point ends a sentence.
_NUMBER = re.compile(
    r"(?:(?<![A-Za-z\d)\]-])([-\u2212])[$€£¥]?)?"
    r"(\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d+(?:\.\d+)?|(?<![\w.)])\.\d+)"
)


def last_number(text: str) -> Decimal | None:
    """Commas may separate thousands, and a point starts the decimals."""
    found = _NUMBER.findall(text)
    if not found:
        return None
    sign, digits = found[-1]
    return Decimal("-" * bool(sign) + digits.replace(",", ""))


def contains(answer: str, target: str) -> bool:
    """Ignores case and spacing. The target may not be part of a longer Latin word or run of digits."""
    answer, target = (" ".join(text.casefold().split()) for text in (answer, target))
    inside = "(?<=[a-z0-9])[a-z0-9]"
    return re.search(f"(?!{inside}){re.escape(target)}(?!{inside})", answer) is not None


def repeats(tokens: Sequence[int]) -> tuple[int, int]:
    """How many runs of REPEATED_RUN tokens came earlier in the answer too, and how many runs there are."""
    runs = [tuple(tokens[start : start + REPEATED_RUN]) for start in range(len(tokens) - REPEATED_RUN + 1)]
    return len(runs) - len(set(runs)), len(runs)


def is_loop(tokens: Sequence[int]) -> bool:
    """Whether the answer ends in LOOP_REPEATS or more copies of one run, over LOOP_TOKENS or more tokens."""
    backwards = np.array(tokens[::-1])
    for period in range(1, len(tokens) // LOOP_REPEATS + 1):
        span = max(LOOP_TOKENS, LOOP_REPEATS * period)
        if span <= len(tokens) and np.array_equal(backwards[period:span], backwards[: span - period]):
            return True
    return False


def _words(text: str) -> list[str]:
    folded = unicodedata.normalize("NFKC", text).casefold()
    kept = "".join(letter if unicodedata.category(letter)[0] in "LMN" else " " for letter in folded)
    return _BY_CHARACTER.sub(r" \1 ", kept).split()


def rouge_l(answer: str, target: str) -> float:
    """The F1 score of the longest common subsequence of words, without stemming."""
    answer_words, target_words = _words(answer), _words(target)
    ids = {word: index for index, word in enumerate(target_words)}
    target_ids = np.array([ids[word] for word in target_words])
    lengths = np.zeros(len(target_words) + 1, np.int64)  # of the subsequence, for each prefix of the target
    for word in answer_words:
        if word in ids:
            extended = lengths[:-1] + (target_ids == ids[word])
            lengths[1:] = np.maximum.accumulate(np.maximum(lengths[1:], extended))
    return 2 * int(lengths[-1]) / max(len(answer_words) + len(target_words), 1)
