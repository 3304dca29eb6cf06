"""python -m benchmarks.guess_replay TUNING_FILE: what other guesses would add to `auto`, on recorded answers.

A replay has the target's rows along the answer only, so it lacks what `auto` learns from rejected drafts.
"""

import argparse
import pickle
import random
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from predictor import Draft, PredictorArgument, create_predictor
from predictor.data.reading import read_data_file
from predictor.drafters.auto import SHARED_MEMORY, Auto
from predictor.drafters.guessing.guesser import Guesser, Memory, new_calibration
from predictor.evaluation.internals import engine_of, tokenizer_of
from predictor.state.batch import Feed

MODEL = "HuggingFaceTB/SmolLM2-{}-Instruct"
PROMPTS_PER_MEMORY, CONTEXT = 24, 2048


def top_rows(predictor, tokens, count):
    """The last `count` rows after `tokens`, as the sampling op summarises them under greedy decoding."""
    logits = engine_of(predictor).runner.logits([Feed(tokens, 0, range(CONTEXT // 64), scored=count)]).numpy()
    top = np.argpartition(logits, -Auto.top_count)[:, -Auto.top_count :]
    top = np.take_along_axis(top, np.argsort(-np.take_along_axis(logits, top, 1)), 1)[
        :, [0, *range(Auto.top_count)]
    ]
    logprobs = np.take_along_axis(logits, top, 1) - np.log(np.exp(logits).sum(1, keepdims=True))
    return np.stack([top, top == top[:, :1], logprobs], -1).astype(np.float64)


def record(data_file, count):
    options = {"quant_type": "weight_only_int8", "temperature": 0, "total_max_length": CONTEXT}
    target, small = (
        create_predictor(PredictorArgument(model_name_or_path=MODEL.format(size), max_length=128, **options))
        for size in ("360M", "135M")
    )
    answers = []
    for example in random.Random(0).sample(read_data_file(data_file), count):
        prompt = tokenizer_of(target).encode_prompt(example.prompt).token_ids
        answers.append(([*prompt, *target.generate([example.prompt])[0].token_ids], len(prompt)))
    records = [
        (
            tokens,
            start,
            top_rows(target, tokens[:-1], len(tokens) - 1),
            top_rows(small, tokens[:-1], len(tokens) - start),
        )
        for tokens, start in answers
    ]
    return records, [
        tokenizer_of(target).decode([token])
        for token in range(engine_of(target).runner.model.config.vocab_size)
    ]


def observe(guesser, emitted, chain, rows):
    rows = SimpleNamespace(entries=rows, top_count=Auto.top_count)
    guesser.observe(SimpleNamespace(tokens=emitted, draft=Draft(chain), rows=rows))


def tokens_a_step(records, nodes, reads_prompt=False, alike=None):
    """`alike` maps each token to one that stands for it, in the texts and when a guess is judged."""
    calibration, emitted, steps = new_calibration(), 0, 0
    for index, (tokens, start, rows, _) in enumerate(records):
        if index % PROMPTS_PER_MEMORY == 0:
            memory = Memory(**SHARED_MEMORY)
        if alike is not None:
            tokens, rows = alike[tokens].tolist(), rows.copy()
            rows[..., 0] = alike[rows[..., 0].astype(int)]
        request = SimpleNamespace(references=(), tokens=tokens, prompt_length=1)
        if reads_prompt:
            observe(Guesser(request, memory, calibration), [], tokens[1:start], rows[:start])
        request.prompt_length = at = start
        guesser = Guesser(request, memory, calibration)
        while at < len(tokens):
            draft = guesser.grow(nodes if at > start else 0, 0, 0, False).draft
            guessed = {tuple(draft.tokens[node] for node in path) for path in draft.paths}
            end = at + 1
            while end < len(tokens) and tuple(tokens[at:end]) in guessed:
                end += 1
            observe(guesser, tokens[at:end], tokens[at : end - 1], rows[at - 1 : end - 1])
            at, steps = end, steps + 1
        guesser.remember_answer()
        emitted += len(tokens) - start
    return emitted / steps


def draft_model_tokens_a_step(records, first_ids, length=4):
    """With only the lowest ids, which BPE gives to the commonest tokens, and those of the text so far."""
    emitted = steps = 0
    for tokens, start, _, rows in records:
        run = 0
        for at, row in enumerate(rows, start):
            allowed = (token for token in row[1:, 0] if token < first_ids or token in tokens[:at])
            run = run + 1 if run < length and next(allowed, None) == tokens[at] else 0
            emitted, steps = emitted + 1, steps + (run == 0)
    return emitted / steps


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_file")
    parser.add_argument("--prompts", type=int, default=48)
    parser.add_argument("--record", type=Path, default=Path("build/benchmarks/replay.pickle"), help="reused")
    options = parser.parse_args()
    if not options.record.exists():
        options.record.parent.mkdir(parents=True, exist_ok=True)
        options.record.write_bytes(pickle.dumps(record(options.data_file, options.prompts)))
    records, spellings = pickle.loads(options.record.read_bytes())
    firsts = {}
    alike = np.array(
        [firsts.setdefault(text.strip().lower() or token, token) for token, text in enumerate(spellings)]
    )
    for nodes in (3, 7, 63):
        usual = tokens_a_step(records, nodes)
        folded = tokens_a_step(records, nodes, alike=alike) / usual - 1
        informed = tokens_a_step(records, nodes, reads_prompt=True) / usual - 1
        print(
            f"{nodes} nodes: {usual:.3f} tokens a step; ignoring case and spacing, at most {folded:+.1%}; "
            f"with the prompt's rows {informed:+.1%}"
        )
    for first_ids in (len(spellings), 32768, 16384, 8192):
        print(f"135M with {first_ids} ids: {draft_model_tokens_a_step(records, first_ids):.3f} tokens a step")


if __name__ == "__main__":
    main()
