"""Prints the table of predictor/drafters/guessing/prior.py, from `auto` calibrating itself on a data file.

    python -m benchmarks.fit_guess_prior --data_file tuning.jsonl --decode_strategy greedy_search \
        --max_length 160 --quant_type weight_only_int8 --speculate_max_draft_token_num 11

It takes the predictor's flags. The second column is fitted only with --draft_model_name_or_path. If that is a
head, what it prints second is the table's third column.
Never measure speed on prompts that were fitted to.
"""

import random
import sys

from predictor import ModelArgument, PredictorArgument
from predictor.cli.flags import parse_flags
from predictor.data.reading import read_data_file
from predictor.drafters.guessing.guesser import feature_names, new_calibration
from predictor.drafters.head.file import is_head
from predictor.evaluation.internals import SharedModels, engine_of

PROMPTS_PER_MEMORY = 20  # users start with an empty memory, so the fit does so again and again


def main() -> None:
    given = parse_flags(sys.argv[1:], "fit_guess_prior", __doc__, PredictorArgument, ModelArgument)
    arguments = given.build(PredictorArgument, speculate_method="auto", speculate_draft_policy="fixed")
    examples = read_data_file(str(given.build(ModelArgument).data_file))
    random.Random(0).shuffle(examples)
    has_head = is_head(arguments.draft_model_name_or_path or "")
    calibration, models, snapshots = new_calibration(certainty=0, has_head=has_head), SharedModels(), []
    for start in range(0, len(examples), PROMPTS_PER_MEMORY):
        predictor = models.fresh(arguments)
        engine_of(predictor).speculation.drafter.calibrations[arguments.greedy] = calibration
        group, tokens, steps = examples[start : start + PROMPTS_PER_MEMORY], 0, 0
        for result in predictor.generate_each([e.prompt for e in group], [e.settings for e in group]):
            if result.error:
                raise SystemExit(result.error)
            tokens, steps = tokens + len(result.token_ids), steps + result.stats.steps
            snapshots.append(calibration[:, 0].copy())
        print(f"{start + len(group)} prompts: {tokens / steps:.3f} tokens a step", file=sys.stderr)
    settled = snapshots[len(snapshots) // 2 :]
    for name, (alone, assisted) in zip(feature_names(), (sum(settled) / len(settled)).T, strict=True):
        print(f'    "{name}": ({alone:.2f}, {assisted:.2f}),')


if __name__ == "__main__":
    main()
