"""From a grammar to llguidance's matcher, or to an error that names the place."""

import re
import threading
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from predictor.errors import BadSetting
from predictor.grammar.constraint import Constraint, brief
from predictor.grammar.definition import Grammar, Subgrammar, as_text
from predictor.grammar.schemas import faulty_place, subschemas
from predictor.grammar.vocabulary import Vocabulary
from predictor.options.answer_shape import LONGEST_PATTERN
from predictor.text.tokenizer import Tokenizer

LONGEST_GRAMMAR = 1 << 18  # characters, with the schemas of all its tools
MOST_OPTIONAL = 400  # each takes four of the 2,000 items that llguidance allows in a row
# llguidance recurses along a chain of rules or references, and an overflow of its stack ends the process.
_STACK_FOR_A_CHARACTER, _ANY_STACK = 1024, 1 << 22
_NO_ROLLBACK = re.compile(r"(?m)^\s*[\w-]+\s*\[[^\]\n]*\b(stop|max_tokens|temperature)\s*=")

T = TypeVar("T")


class Compiler:
    def __init__(self, tokenizer: Tokenizer, size: int, special: Collection[int]) -> None:
        """The arguments are those of `Vocabulary`."""
        self._tokenizer, self._size, self._special = tokenizer, size, special

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary(self._tokenizer, self._size, self._special)

    def constraint(self, grammar: Grammar, end_tokens: Collection[int] = ()) -> Constraint:
        """Raises BadSetting. `end_tokens` are allowed wherever the text may end."""
        setting = grammar[-1].setting
        for part in grammar:
            _refuse_unusable(part)
        text = as_text(grammar)
        if len(text) > LONGEST_GRAMMAR:
            size = f"{len(text)} characters, and the limit is {LONGEST_GRAMMAR}"
            raise BadSetting(f"{setting} makes a grammar of {size}; shorten it", setting)
        if (matcher := self._matcher(text)).is_error():
            raise self._blame(grammar, matcher.get_error())
        ends = np.array([token for token in end_tokens if 0 <= token < self._size], np.int64)
        constraint = Constraint(matcher, lambda: self._matcher(text), self._vocabulary, ends)
        if constraint.is_complete(constraint.place) or constraint.place.fault:
            cause = constraint.place.fault or "it allows no text"
            raise BadSetting(f"{setting} can't be used ({cause}); change it", setting)
        return constraint

    def _matcher(self, text: str) -> Any:
        from llguidance import LLMatcher, LLParserLimits

        native, limits = self._vocabulary.native, LLParserLimits(verbose_errors=False)
        return _with_stack(
            len(text) * _STACK_FOR_A_CHARACTER, lambda: LLMatcher(native, text, log_level=0, limits=limits)
        )

    def _blame(self, grammar: Grammar, error: str) -> BadSetting:
        def error_of(part: Subgrammar) -> str:
            return str(self._matcher(as_text([part])).get_error())

        part = next(filter(error_of, grammar[1:]), None) if grammar[1:] else grammar[0]
        if part is None:
            part = grammar[-1]._replace(place="")
        elif isinstance(part.body, dict):
            error = error_of(whole := part)
            pointer = faulty_place(part.body, lambda body: error_of(whole._replace(body=body)))
            part = part._replace(place=f"{part.place} at {pointer:.200}")
        return BadSetting(
            f"{part.setting}{part.place} can't be used ({brief(error)}); change it", part.setting
        )


def _refuse_unusable(part: Subgrammar) -> None:
    where = part.setting + part.place
    if isinstance(part.body, dict):
        if excess := _excess(part.body):
            pointer = faulty_place(part.body, _excess)
            raise BadSetting(f"{where} at {pointer:.200} has {excess}; shorten it", part.setting)
    elif found := _NO_ROLLBACK.search(part.body):
        raise BadSetting(
            f"{where} has a rule with {found[1]}=, which is not supported; remove it", part.setting
        )


def _excess(schema: dict[str, Any]) -> str:
    """What would compile slowly, or fail only in the middle of an answer."""
    for node in subschemas(schema):
        listed, required = node.get("properties"), node.get("required")
        if len(str(node.get("pattern"))) > LONGEST_PATTERN:
            return f"a pattern of over {LONGEST_PATTERN} characters"
        count = len(required) if isinstance(required, list) else 0
        if isinstance(listed, dict) and len(listed) - count > MOST_OPTIONAL:
            return f"over {MOST_OPTIONAL} optional properties in one object"
    return ""


_stack_size_lock = threading.Lock()


def _with_stack(size: int, work: Callable[[], T]) -> T:
    if size <= _ANY_STACK:
        return work()
    with ThreadPoolExecutor(1) as thread:
        with _stack_size_lock:
            usual = threading.stack_size(-(-size // _ANY_STACK) * _ANY_STACK)
            try:
                result = thread.submit(work)
            finally:
                threading.stack_size(usual)
        return result.result()
