"""Tests a verifier's claims by running it on a model's real rows under many seeds.

The model runs once for each draft. Only the sampler and the verifier run once for each seed.
"""

import functools
import math
import operator
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from predictor.engine.loop import Engine
from predictor.engine.plugins import blame
from predictor.evaluation.finding import Finding
from predictor.evaluation.row_check import Context, cached
from predictor.runtime.row import Rows
from predictor.state.draft import ROOT, Draft
from predictor.state.request import Request
from predictor.verifiers.base import Verifier

SEEDS_FOR_COUNTS, SEEDS_FOR_EQUALITY, SEEDS_WITHOUT_CLAIM = 1000, 100, 4
# For one compared count. A check compares about 1,000, so it raises a false alarm about once in 10^6.
FALSE_ALARM = 1e-9
LEAST_LIKELY = -1
# Each node is given by the rank of its token in the model's row.
CHAINS = {
    "a right draft": (0, 0, 0),
    "a wrong draft": (LEAST_LIKELY, 0),
    "a partly right draft": (0, 1, LEAST_LIKELY),
    "a draft that opens with the second choice": (1, 0, 0, 0),
}
TREE_RANKS, TREE_PARENTS = (1, 0, 2, 0, 1, 0), (ROOT, ROOT, ROOT, 0, 1, 1)
SAMPLED_RANKS = 3


class Evenly:
    """The distribution of a draft token that is picked evenly among a few."""

    def __init__(self, tokens: Sequence[int], vocabulary: int) -> None:
        self._probabilities = np.bincount(tokens, minlength=vocabulary) / len(tokens)

    def probability(self, token: int) -> float:
        return float(self._probabilities[token])

    def probabilities(self) -> NDArray[Any]:
        return self._probabilities.copy()


class _ScoredDraft:
    """A draft with its logits, from which the rows for any seed are made."""

    def __init__(self, engine: Engine, context: Context, request: Request, draft: Draft) -> None:
        self.draft, self._sampler, self._logits = draft, engine.sampler, context.logits(draft)
        (self.unseeded,) = self._sampler.rows(self._logits, [(request, draft)], [1])
        self._look_up = functools.cache(self.unseeded.look_up)

    def rows(self, request: Request, top_count: int) -> Rows:
        """What a row is asked later is costly and the same for every seed, so it is shared."""
        (own,) = self._sampler.rows(self._logits, [(request, self.draft)], [top_count])
        own.look_up = self._look_up
        return own


def check_verifier(engine: Engine, verifier: Verifier, request: Request) -> Finding:
    """Holds the verifier to the strongest claim that it makes for this request's settings."""
    with blamed(verifier):
        claims_equality = verifier.matches_plain(request.settings)
    if verifier.lossy and not claims_equality:
        _run_without_claim(engine, verifier, request)
        return Finding("skip", "it runs, and says that it is lossy, so there is no claim to test")
    claim = "matches_plain" if claims_equality else "lossy = False"
    seeds = SEEDS_FOR_EQUALITY if claims_equality or request.settings.greedy else SEEDS_FOR_COUNTS
    vocabulary = engine.runner.model.config.vocab_size
    with cached(engine.runner, request.tokens) as context:
        for name, choices in _drafts(engine, context, request, verifier):
            emitted: dict[int, list[int]] = defaultdict(list)  # by the node that they follow
            picks = np.random.default_rng(0).integers(len(choices), size=seeds)
            for seed, pick in enumerate(picks, request.seed):
                seeded, scored = replace(request, seed=seed % 2**63), choices[pick]
                rows = scored.rows(seeded, verifier.top_count)
                tokens = emitted_tokens(verifier, scored.draft, rows, seeded, vocabulary)
                for node, token in _walk(scored.draft, rows, tokens):
                    if claims_equality and token != (drawn := rows[node + 1].drawn):
                        fault = f"it emits token {token} where plain decoding draws {drawn}"
                        return Finding("FAIL", f"it claims {claim}, but on {name} {fault}")
                    if rows[node + 1].probability(token) == 0:
                        fault = f"it emits token {token}, which plain decoding never draws there"
                        return Finding("FAIL", f"it claims {claim}, but on {name} {fault}")
                    if node == ROOT or len(choices) == 1:  # later rows differ among sampled drafts
                        emitted[node].append(token)
            for node, tokens in emitted.items():
                first = choices[0]
                if skew := skew_of(tokens, first.unseeded[node + 1].probabilities(), first.draft.tokens):
                    return Finding("FAIL", f"it claims {claim}, but on {name} {skew}")
    return Finding("ok", f"{claim} holds on right, wrong and partly right drafts, under {seeds} seeds each")


def _run_without_claim(engine: Engine, verifier: Verifier, request: Request) -> None:
    """Even a lossy verifier must give a verdict on every kind of draft."""
    vocabulary = engine.runner.model.config.vocab_size
    with cached(engine.runner, request.tokens) as context:
        for _, choices in _drafts(engine, context, request, verifier):
            for scored, seed in product(choices, range(SEEDS_WITHOUT_CLAIM)):
                seeded = replace(request, seed=(request.seed + seed) % 2**63)
                emitted_tokens(
                    verifier, scored.draft, scored.rows(seeded, verifier.top_count), seeded, vocabulary
                )


def blamed(verifier: Verifier) -> blame:
    return blame(f"verifier {type(verifier).__name__} failed", "it must return Verdict(path, token)")


def emitted_tokens(
    verifier: Verifier, draft: Draft, rows: Rows, request: Request, vocabulary: int
) -> list[int]:
    """What a step on this draft adds to the answer."""
    with blamed(verifier):
        nodes, bonus = verifier.verify(draft, rows, request)
        path, token = tuple(map(operator.index, nodes)), operator.index(bonus)
        if (path and path not in draft.paths) or not 0 <= token < vocabulary:
            raise ValueError(f"{list(path)!s:.80} and {token} are not a path of the draft and a token id")
    return [*(draft.tokens[node] for node in path), token]


def _drafts(
    engine: Engine, context: Context, request: Request, verifier: Verifier
) -> Iterator[tuple[str, list[_ScoredDraft]]]:
    """Named kinds of draft. Where a kind has several, each seed gets one of them at random."""

    def by_rank(ranks: Sequence[int], parents: Sequence[int] | None = None) -> Draft:
        parents = parents or range(ROOT, len(ranks) - 1)
        draft = Draft()
        for rank, parent in zip(ranks, parents, strict=True):
            (rows,) = engine.sampler.rows(context.logits(draft), [(request, draft)], [1])
            token = np.argsort(-rows[parent + 1].raw_logprobs(), kind="stable")[rank]
            draft = Draft([*draft.tokens, token], [*draft.parents, parent])
        return draft

    kinds = {name: [by_rank(ranks)] for name, ranks in CHAINS.items()}
    if verifier.takes_trees and engine.runner.model.takes_trees:
        kinds["a tree"] = [by_rank(TREE_RANKS, TREE_PARENTS)]
    if verifier.takes_random_drafts:
        tokens = [by_rank([rank]).tokens[0] for rank in range(SAMPLED_RANKS)]
        proposal = Evenly(tokens, engine.runner.model.config.vocab_size)
        kinds["a sampled draft"] = [Draft([token], distributions=[proposal]) for token in tokens]
    for name, drafts in kinds.items():
        yield name, [_ScoredDraft(engine, context, request, draft) for draft in drafts]


def _walk(draft: Draft, rows: Rows, tokens: Sequence[int]) -> Iterator[tuple[int, int]]:
    """Each node that the answer passes, with the token after it, until the answer leaves the draft.

    Past the verdict the answer goes on by plain decoding. Stopping there instead would count only the seeds
    on which the verifier went on, and those need not be a fair sample.
    """
    node: int | None = ROOT
    remaining = iter(tokens)
    while node is not None:
        token = next(remaining, rows[node + 1].drawn)
        yield node, token
        node = draft.child(node, token)


def skew_of(emitted: Sequence[int], probabilities: NDArray[Any], drafted: Sequence[int]) -> str | None:
    """Compares the share of each drafted token, and of the top 1, 2, 4, ... tokens, with its probability."""
    counts = np.bincount(emitted, minlength=len(probabilities))
    order = np.argsort(-probabilities, kind="stable")
    groups = {f"token {token}": np.array([token]) for token in drafted}
    groups |= {f"one of the top {2**n} tokens": order[: 2**n] for n in range(len(order).bit_length())}
    for name, tokens in groups.items():
        share, expected = counts[tokens].sum() / len(emitted), probabilities[tokens].sum()
        if chance_of_straying(share, expected, len(emitted)) < FALSE_ALARM:
            return f"it emits {name} {share:.1%} of the time, and plain decoding {expected:.1%}"
    return None


def chance_of_straying(share: float, probability: float, trials: int) -> float:
    """Chernoff's bound on a binomial share lying this far out, on either side. It holds for any count."""
    probability = min(max(probability, 1e-5), 1 - 1e-5)  # sums of rounded probabilities are no finer
    pairs = ((share, probability), (1 - share, 1 - probability))
    return 2 * math.exp(-trials * sum(seen * math.log(seen / due) for seen, due in pairs if seen > 0))
