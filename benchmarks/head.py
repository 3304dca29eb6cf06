"""Measures a draft head against its targets.

    python -m benchmarks.head train --output_dir HEAD [the flags of predictor train-head]
    python -m benchmarks.head HEAD --model_name_or_path M --data_file prompts.jsonl [the flags of predictor]

The first is train-head, but keeps the answers, since the n-gram table is built from the same text. The second
decodes greedily unless told otherwise, and its sides take turns on each prompt.
"""

import json
import statistics
import sys
import time
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np

from predictor import Draft, Drafter, ModelArgument, PredictorArgument
from predictor.cli import train_head
from predictor.cli.flags import parse_flags
from predictor.data.reading import read_data_file
from predictor.evaluation.internals import SharedModels, engine_of
from predictor.training.answers import record_type


class NgramTable(Drafter):
    """A tree of the likeliest continuations, each from a blend of the last 1 to 3 tokens' counts."""

    def __init__(self, head: Path) -> None:
        config = json.loads((head / "draft_head.json").read_text(encoding="utf-8"))
        record = record_type(len(config["depths"]), config["target"]["hidden_size"])
        records = np.memmap(head / "training/records.bin", record, "r")[-config["training"]["tokens"] :]
        tokens, answers = records["token"].tolist(), records["answer"].tolist()
        counts = defaultdict(Counter)
        for length in (1, 2, 3):
            for end in range(length, len(tokens)):
                if answers[end - length] == answers[end]:
                    counts[tuple(tokens[end - length : end])][tokens[end]] += 1
        self._table = {}
        for context, seen in counts.items():  # shorter contexts come first
            weight = 2 * len(seen)  # of the shorter context
            blend = Counter({token: weight * share for token, share in self._table.get(context[1:], ())})
            blend.update(seen)
            self._table[context] = [(t, n / (seen.total() + weight)) for t, n in blend.most_common(8)]

    def propose(self, request, limit, least=0.05):
        nodes, tips = [], [(1.0, -1, tuple(request.tokens[-3:]))]
        for chance, parent, context in tips:  # it grows as it is read
            guesses = next((self._table[context[n:]] for n in range(3) if context[n:] in self._table), ())
            for token, share in guesses:
                if chance * share >= least and len(nodes) < 64:
                    tips.append((chance * share, len(nodes), (*context[1:], token)))
                    nodes.append((chance * share, token, parent, share))
        best = sorted(range(len(nodes)), key=lambda node: -nodes[node][0])[:limit]
        parents = [best.index(nodes[node][2]) if nodes[node][2] >= 0 else -1 for node in best]
        return Draft([nodes[n][1] for n in best], parents, confidences=[nodes[n][3] for n in best])

    def propose_batch(self, orders):
        return [self.propose(order.request, order.limit, order.terms.least_chance) for order in orders]


def time_calls(owner, method):
    """A list that gains the seconds of each call."""
    seconds, call = [], getattr(owner, method)

    def timed(*arguments):
        started = time.perf_counter()
        result = call(*arguments)
        seconds.append(time.perf_counter() - started)
        return result

    setattr(owner, method, timed)
    return seconds


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    head = sys.argv[1]
    if head == "train":
        sys.exit(train_head.run(sys.argv[2:], keep_data=True))
    given = parse_flags(sys.argv[2:], "benchmarks.head HEAD", __doc__, PredictorArgument, ModelArgument)
    shared = given.build(PredictorArgument, decode_strategy="greedy_search", max_length=192, seed=0)
    changes = {
        "plain": {"speculate_method": "none"},
        "n-gram table": {"speculate_method": NgramTable(Path(head)), "speculate_draft_policy": "cost"},
        "head": {"speculate_method": "draft_head", "draft_model_name_or_path": head},
        "auto": {"speculate_method": "auto"},
        "auto with head": {"speculate_method": "auto", "draft_model_name_or_path": head},
    }
    models = SharedModels()
    sides = {name: models.fresh(replace(shared, **own)) for name, own in changes.items()}
    passes = time_calls(engine_of(sides["plain"]).runner, "logits")
    drafts = time_calls(engine_of(sides["head"]).speculation.drafter, "propose_batch")
    names, results = list(sides), defaultdict(list)
    for index, example in enumerate(read_data_file(str(given.build(ModelArgument).data_file))):
        first = index % len(names)
        for name in names[first:] + names[:first]:
            results[name] += sides[name].generate([example.prompt], first_index=index)
            if error := results[name][-1].error:
                raise SystemExit(f"line {example.line} failed on side {name}: {error}")

    print(sides["head"].describe())
    print(f"{'side':16}{'tokens a step':>14}{'tokens a second':>17}{'equal to plain':>16}")
    per_step, speed, unequal = {}, {}, 0
    for name in names:
        own = results[name]
        tokens = sum(len(result.token_ids) - 1 for result in own)  # the first comes from the prompt's pass
        per_step[name] = tokens / sum(result.stats.steps - 1 for result in own)
        speed[name] = tokens / sum(result.stats.decode_s for result in own)
        pairs = zip(own, results["plain"], strict=True)
        equal = sum((a.token_ids, a.logprobs) == (b.token_ids, b.logprobs) for a, b in pairs)
        unequal += len(own) - equal
        print(f"{name:16}{per_step[name]:14.3f}{speed[name]:17.1f}{f'{equal} of {len(own)}':>16}")
    block, one_pass = statistics.mean(drafts), statistics.median(passes)
    print(f"\nA block takes {1e3 * block:.3f} ms on average, and a plain pass {1e3 * one_pass:.2f} ms")
    for figure, value, target in [
        ("block over pass", block / one_pass, "at most 0.10"),
        ("head, tokens a step", per_step["head"], "1.2 after 10 minutes on 135M; the aim is 1.6"),
        ("head over n-gram table, tokens a step", per_step["head"] / per_step["n-gram table"], "above 1"),
        ("head over n-gram table, speed", speed["head"] / speed["n-gram table"], "above 1"),
        ("auto with head over auto, speed", speed["auto with head"] / speed["auto"], "1; the aim is 1.1"),
    ]:
        print(f"{figure:40}{value:7.3f}   target: {target}")
    if unequal:
        sys.exit(f"{unequal} answers differ from plain decoding's")


if __name__ == "__main__":
    main()
