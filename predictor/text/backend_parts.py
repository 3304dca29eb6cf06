"""The parts that we build a tokenizer from, where a model has no tokenizer.json."""

from collections.abc import Iterable, Sequence
from typing import Any

import tokenizers
from tokenizers import decoders, pre_tokenizers, processors

SPACE = "▁"  # as SentencePiece spells it

# Alternatives of the patterns that cut text into words.
WORD_LEAD = r"[^\r\n\p{L}\p{N}]?"
SPACE_RUNS = r"\s*[\r\n]+|\s+(?!\S)|\s+"
ASCII_ENDINGS = "'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])"


def word_pattern(most_digits: int, ascii_case: bool = False, joins_marks: bool = False) -> str:
    """Qwen2's, with one digit to a word, or Llama 3's, with three. llama.cpp folds ASCII's case only.

    Qwen3.5's `joins_marks`, such as accents and vowel signs, to the letters.
    """
    endings = ASCII_ENDINGS if ascii_case else "'(?i:s|t|re|ve|m|ll|d)"
    letters, digits = r"\p{L}\p{M}" if joins_marks else r"\p{L}", rf"\p{{N}}{{1,{most_digits}}}"
    others = rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return "|".join([endings, f"{WORD_LEAD}[{letters}]+", digits, others, SPACE_RUNS])


def byte_level_splitter(patterns: Iterable[str]) -> Any:
    """Each pattern cuts the pieces of the one before."""
    cuts = [pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated") for pattern in patterns]
    return pre_tokenizers.Sequence([*cuts, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])


def sentencepiece_decoder(strips_first_space: bool) -> Any:
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    return decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)] if strips_first_space else steps)


def framer(before: Sequence[int], after: Sequence[int]) -> Any:
    """Puts these tokens around a prompt that goes through no chat template."""
    # Under names of our own, since a template reads ":" and "$" in a token's text as syntax.
    tokens = {f"frame{index}": token for index, token in enumerate([*before, *after])}
    order = list(tokens)
    order.insert(len(before), "$A")
    return processors.TemplateProcessing(single=order, special_tokens=list(tokens.items()))
