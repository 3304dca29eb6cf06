"""Holds our acceptance at each position against that of the code that trained the head.

    python -m benchmarks.published_head.acceptance HEAD [--draft_model_quant_type weight_only_int8]

HEAD comes from `train`, and is loaded as it is. Both sides draft greedy chains along the same answers.
"""

import argparse
import json
import sys
from pathlib import Path

from benchmarks.published_head.answers import LONGEST
from predictor import PredictorArgument, create_predictor
from predictor.evaluation.internals import engine_of
from predictor.verifiers.exact import Exact

MOST_DIFFERENCE = 0.03


class Chains(Exact):
    takes_trees = False


def outside_steps(right):
    """The accepted counts of the steps that decoding would take, from those after every token."""
    counts, place = [], 0
    while place < len(right) - 1:
        counts.append(right[place])
        place += right[place] + 1
    return counts


def our_steps(predictor, answers):
    counts = []

    def note(job, step, timing):
        if job.request.output_length > len(step.tokens):  # the first token has no draft
            counts.append(len(step.path))

    engine_of(predictor).listeners.append(note)
    results = predictor.generate([answer["src"] for answer in answers])
    for result, answer in zip(results, answers, strict=True):
        if result.token_ids != answer["answer_ids"]:
            sys.exit(result.error or "an answer differs; run answers and train --epochs 0 with this build")
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("head", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--draft_model_quant_type", default="")
    parser.add_argument("--threads", type=int, default=1)
    given = parser.parse_args()
    outside = json.loads((given.head / "outside_drafts.json").read_text(encoding="utf-8"))
    depth, answers = outside["depth"], outside["answers"]
    arguments = PredictorArgument(
        model_name_or_path=given.model,
        draft_model_name_or_path=str(given.head),
        draft_model_quant_type=given.draft_model_quant_type,
        speculate_method="draft_head",
        speculate_verify_strategy=Chains(),
        speculate_draft_policy="fixed",
        speculate_max_draft_token_num=depth,
        temperature=0,
        max_length=LONGEST,
        batch_size=8,
        num_threads=given.threads,
    )
    ours = our_steps(create_predictor(arguments), answers)
    theirs = [count for answer in answers for count in outside_steps(answer["right"])]
    print(f"{len(answers)} answers in {len(ours)} steps, and {len(theirs)} by the outside code")
    print(f"{'position':>8}{'ours':>8}{'outside':>9}   the share accepted, where the positions before were")
    worst = 0.0
    for position in range(1, depth + 1):
        rates = [
            sum(count >= position for count in own) / max(sum(count >= position - 1 for count in own), 1)
            for own in (ours, theirs)
        ]
        worst = max(worst, abs(rates[0] - rates[1]))
        print(f"{position:8}{rates[0]:8.4f}{rates[1]:9.4f}")
    print(f"tokens a step: ours {1 + sum(ours) / len(ours):.3f}, outside {1 + sum(theirs) / len(theirs):.3f}")
    print(f"largest difference {worst:.4f}, target: at most {MOST_DIFFERENCE}")
    sys.exit(worst > MOST_DIFFERENCE)


if __name__ == "__main__":
    main()
