"""Tests `lossy = False` on whole sequences. A rule can be right in each step alone, and biased over several.

The target is made up: a loaded die, thrown for every token. So no model runs, every sequence's chance
is known, and the test is as strong on any model.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from predictor.engine.loop import Engine
from predictor.evaluation.finding import Finding
from predictor.evaluation.verifier_check import Evenly, emitted_tokens, skew_of
from predictor.ops.noise import noise_key, race_times
from predictor.runtime.row import PROBABILITY, Rows
from predictor.state.draft import NO_DRAFT, ROOT, Draft
from predictor.state.request import Request
from predictor.verifiers.base import Verifier

SEQUENCES, LENGTH = 2000, 3
CHANCES = (0.6, 0.3, 0.1)
IMPOSSIBLE = -1e4  # a logit
# Settings under which a row is the die itself.
NEUTRAL: dict[str, Any] = {
    **{"repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0},
    **{"dry_multiplier": 0.0, "logit_bias": {}, "min_length": 0},
}


class _Die:
    def __init__(self, engine: Engine, request: Request, top_count: int) -> None:
        self.vocabulary = engine.runner.model.config.vocab_size
        self.faces = [self.vocabulary // 2 + face for face in range(len(CHANCES))]
        logits = np.full((1, self.vocabulary), IMPOSSIBLE, np.float32)
        logits[0, self.faces] = np.log(CHANCES)
        (rows,) = engine.sampler.rows(engine.runner.ops.tensor(logits), [(request, NO_DRAFT)], [top_count])
        self._entries, self._top_count = rows.entries, rows.top_count
        self._whole = np.stack(
            [np.arange(self.vocabulary), rows[0].probabilities(), rows[0].raw_logprobs()], 1
        )
        self._look_up = functools.cache(rows.look_up)
        self.chances: NDArray[Any] = self._whole[self.faces, PROBABILITY]

    def rows(self, request: Request, draft: Draft) -> Rows:
        """What the sampler would give. Rows differ only in their draws, so the op need not run again."""
        first = request.output_length
        positions = [first, *(first + len(path) for path in draft.paths)]
        times = [race_times(noise_key(request.seed, position), self.faces) for position in positions]
        entries = self._entries.repeat(len(positions), axis=0)
        entries[:, 0] = self._whole[self.faces][np.argmax(self.chances / times, axis=1)]
        return Rows(
            entries,
            self._top_count,
            request.seed,
            positions,
            lambda _, query: self._look_up(0, query),
            None,
            0,
        )


def check_sequences(engine: Engine, verifier: Verifier, request: Request) -> Finding:
    """`request` samples without filters, and is `NEUTRAL`."""
    die = _Die(engine, request, max(verifier.top_count, 1))
    for name, propose in _drafters(die, verifier):
        followers: dict[tuple[int, ...], list[int]] = defaultdict(list)  # ranks, by the ranks before them
        for seed in range(request.seed, request.seed + SEQUENCES):
            own = replace(request, tokens=list(request.tokens), seed=seed % 2**63)
            while len(own.tokens) < len(request.tokens) + LENGTH:
                draft = propose()
                tokens = emitted_tokens(verifier, draft, die.rows(own, draft), own, die.vocabulary)
                if strays := set(tokens).difference(die.faces):
                    return _failure(name, f"it emits token {min(strays)}, which plain decoding never draws")
                own.tokens += tokens
            ranks = tuple(map(die.faces.index, own.tokens[len(request.tokens) :]))
            for length in range(LENGTH):
                followers[ranks[:length]].append(ranks[length])
        for before in sorted(followers, key=len):
            if skew := skew_of(followers[before], die.chances, range(len(CHANCES))):
                return _failure(name, f"after tokens {list(before)} {skew}")
    return Finding("ok", f"{SEQUENCES} sequences of {LENGTH} tokens have plain decoding's distribution")


def _drafters(die: _Die, verifier: Verifier) -> Iterator[tuple[str, Callable[[], Draft]]]:
    best, second = die.faces[:2]
    chain = Draft([best] * LENGTH)
    yield "copied drafts", lambda: chain
    if verifier.takes_trees:
        tree = Draft([best, second, best, second, best, best], [ROOT, ROOT, 0, 0, 1, 2])
        yield "trees", lambda: tree
    if verifier.takes_random_drafts:
        random, proposals = np.random.default_rng(0), [Evenly(die.faces, die.vocabulary)] * LENGTH
        yield "sampled drafts", lambda: Draft(random.choice(die.faces, LENGTH), distributions=proposals)


def _failure(drafts: str, fault: str) -> Finding:
    target = f"where tokens 0, 1 and 2 always have the chances {CHANCES}"
    return Finding("FAIL", f"it claims lossy = False, but with {drafts}, {target}, {fault}")
