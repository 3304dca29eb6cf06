"""Writes a model's own answers as token ids: the text that a head is trained or judged on.

    python -m benchmarks.published_head.answers PROMPTS.jsonl ANSWERS.jsonl [--rounds 2] [--src_length 224]

The first round is greedy, and the others are sampled.
"""

import argparse
import json
from pathlib import Path

from predictor import PredictorArgument, create_predictor
from predictor.data.reading import read_data_file
from predictor.predictor import pipeline_of

LONGEST = 192


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts")
    parser.add_argument("answers", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--src_length", type=int)
    parser.add_argument("--threads", type=int, default=1)
    given = parser.parse_args()
    predictor = create_predictor(
        PredictorArgument(
            model_name_or_path=given.model,
            speculate_method="none",
            batch_size=16,
            max_length=LONGEST,
            src_length=given.src_length,
            num_threads=given.threads,
            seed=0,
        )
    )
    pipeline = pipeline_of(predictor)
    prompts = [example.prompt for example in read_data_file(given.prompts)]
    with given.answers.open("w", encoding="utf-8") as file:
        for turn in range(given.rounds):
            settings = {"temperature": 0.8 if turn else 0}
            results = predictor.generate_each(prompts, first_index=turn * len(prompts), **settings)
            for prompt, result in zip(prompts, results, strict=True):
                ids = pipeline.job_from_text(prompt, pipeline.resolve(settings), 0).prompt.token_ids
                line = {"src": prompt, "prompt_ids": list(ids), "answer_ids": result.token_ids}
                print(json.dumps(line), file=file, flush=True)


if __name__ == "__main__":
    main()
