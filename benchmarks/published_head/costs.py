"""What a head costs in the real engine, on any device. Only which drafts are accepted is scripted.

`load(**options)` makes a predictor, and all that it makes share the target's weights.
"""

import statistics
import time
from collections import defaultdict
from typing import NamedTuple
from unittest import mock

import numpy as np

from benchmarks.published_head.random_heads import LONGEST_CHAIN
from predictor import Verdict, Verifier
from predictor.evaluation.internals import engine_of, submit
from predictor.evaluation.passes import measure_passes
from predictor.evaluation.sides import in_turn

# Tokens a step with chains of 7, for Qwen3-4B at temperature 1: Table 1 of the DSpark paper.
PUBLISHED = {
    "EAGLE-3": {"MT-Bench": 2.39, "HumanEval": 4.16, "GSM8K": 5.14},
    "DFlash": {"MT-Bench": 3.07, "HumanEval": 4.74, "GSM8K": 5.40},
    "DSpark": {"MT-Bench": 3.64, "HumanEval": 5.38, "GSM8K": 6.11},
}
PUBLISHED["MTP"] = PUBLISHED["EAGLE-3"]  # the table has no MTP, whose steps are of the same kind
GREEDY = {"temperature": 0, "min_length": 0}


class Sizes(NamedTuple):
    rounds: int = 3
    chains: tuple[int, ...] = (1, 2, 3, 5, LONGEST_CHAIN)
    plain_steps: int = 8  # in a round
    answer_tokens: int = 128  # for a head that never helps


def acceptance_rate(tokens_a_step):
    """The one chance for every position with which the longest chain gives that many tokens a step."""
    rates = np.linspace(0, 1, 10001)
    return float(np.interp(tokens_a_step, np.polyval(np.ones(LONGEST_CHAIN + 1), rates), rates))


def accepted_shares(rate, chain):
    """The share of steps that accept each count, from 0 to `chain`."""
    return -np.diff([*rate ** np.arange(chain + 1), 0])


class Accepting(Verifier):
    """Accepts `count` tokens of the head's chain, whatever they are."""

    top_count, count = 1, 0

    def verify(self, draft, rows, request):
        return Verdict(range(self.count), rows[self.count].drawn)


class Side:
    """One request that goes on a step at a time."""

    def __init__(self, predictor, prompt, **settings):
        self.engine = engine_of(predictor)
        self.engine.listeners[:] = [self._note]
        self.job = submit(predictor, prompt, GREEDY | settings)
        while not self.job.request.output_length:
            self.step()

    def _note(self, job, step, timing):
        self.drafted, self.drafting_seconds = len(step.draft), timing.drafting_seconds

    def step(self):
        """Its seconds."""
        started = time.perf_counter()
        self.engine.step()
        if self.job.fault:
            raise self.job.fault
        return time.perf_counter() - started

    def matrices_read(self):
        """Takes a step, and gives the bytes of each matrix that drafting read, by its id and in order."""
        runner, read = self.engine.runner, []
        is_target, run, logits = [False], runner.ops.run, runner.logits

        def note(program, call):
            for matrix, share in () if is_target[0] else program.matrices_per_pass():
                read.append((id(matrix.data), runner.ops.matrix_bytes(matrix.shape) * share))
            return run(program, call)

        def target_pass(feeds):
            is_target[0] = True
            result, is_target[0] = logits(feeds), False
            return result

        with mock.patch.object(runner.ops, "run", note), mock.patch.object(runner, "logits", target_pass):
            self.step()
        return read


def _timed_chain(predictor, verifier, prompt, chain):
    """For each count of accepted tokens: the seconds of the step after it, and of the drafting in that.

    What was accepted decides the next step's cost, as the head then reads those rows.
    """
    side = Side(predictor, prompt, speculate_max_draft_token_num=chain, max_length=(chain + 4) * (chain + 1))
    seconds = []
    for verifier.count in [*range(chain + 1), 0]:
        seconds.append((side.step(), side.drafting_seconds))
        assert side.drafted == chain, f"the head drafted {side.drafted} tokens, not {chain}"
    read = side.matrices_read()
    side.engine.cancel(side.job)
    return seconds[1:], read


def measure_head(load, name, head, prompt, sizes):
    """The cost of drafting over that of reading its weights, and the projected speed-ups.

    `head` has the options that choose the head. A projection takes the best length of chain.
    """
    verifier, times, reads, plain_times, bandwidths = Accepting(), defaultdict(list), {}, [], []
    scripted = {"speculate_verify_strategy": verifier, "speculate_draft_policy": "fixed"}
    drafting = load(cache_prompt=True, **head, **scripted)
    plain = load(speculate_method="none", cache_prompt=True)
    for index in range(sizes.rounds):
        bandwidths.append(measure_passes(engine_of(plain).runner, [1], repeats=2).bandwidth)
        side = Side(plain, prompt, max_length=len(sizes.chains) * sizes.plain_steps + 2)
        for chain in [sizes.chains[turn] for turn in in_turn(len(sizes.chains), index)]:
            plain_times += [side.step() for _ in range(sizes.plain_steps)]
            seconds, reads[chain] = _timed_chain(drafting, verifier, prompt, chain)
            times[chain].append(seconds)
        side.engine.cancel(side.job)
    plain_step, bandwidth = statistics.median(plain_times), statistics.median(bandwidths)
    steps, drafts = ({chain: np.median(own, 0)[:, part] for chain, own in times.items()} for part in (0, 1))

    def cost(seconds, size):
        return {"ms": 1e3 * seconds, "MB": size / 1e6, "over reading": seconds * bandwidth / size}

    # Each matrix counts once, however often it is read. Nothing was accepted before these steps.
    longest = max(sizes.chains)
    if name in ("DFlash", "DSpark"):
        costs = {"block": cost(drafts[longest][0], sum(dict(reads[longest]).values()))}
    else:
        total = {chain: sum(size for _, size in reads[chain]) for chain in (1, longest)}
        further = [
            (own[longest] - own[1]) / (longest - 1) for own in ({c: drafts[c][0] for c in drafts}, total)
        ]
        costs = {
            "first step": cost(drafts[1][0], sum(dict(reads[1]).values())),
            "further step": cost(*further),
        }

    def projection(rate, chain):
        shares = accepted_shares(rate, chain)
        tokens = shares @ np.arange(1, chain + 2)
        return {"speed-up": tokens * plain_step / (shares @ steps[chain]), "chain": chain, "tokens": tokens}

    projections = {
        task: max(
            (projection(acceptance_rate(own), chain) for chain in steps), key=lambda one: one["speed-up"]
        )
        for task, own in PUBLISHED[name].items()
    }
    return {"plain ms": 1e3 * plain_step, "GB/s": bandwidth / 1e9, "costs": costs, "projections": projections}


def measure_useless(load, head, prompt, sizes):
    """What a random head adds to plain decoding under the default policy, as shares of its time.

    In a predictor's first answer the head has yet to show that it is useless.
    """
    predictors = [load(cache_prompt=False, **own) for own in ({"speculate_method": "none"}, head)]
    return {f"{which} answer": _added_cost(predictors, prompt, sizes) for which in ("first", "second")}


def _added_cost(predictors, prompt, sizes):
    sides = [Side(predictor, prompt, max_length=sizes.answer_tokens) for predictor in predictors]
    while unfinished := [side for side in sides if not side.job.has_ended]:
        behind = min(unfinished, key=lambda side: side.job.request.output_length)
        for _ in range(4):
            behind.step()
    plain, drafted = (side.job.result for side in sides)
    assert (plain.token_ids, plain.logprobs) == (drafted.token_ids, drafted.logprobs), "the answers differ"
    return {
        "decoding": drafted.stats.decode_s / plain.stats.decode_s - 1,
        "prefill": drafted.stats.prefill_s / plain.stats.prefill_s - 1,
        "accepted": drafted.stats.accepted,
    }
