"""Records what outside code drafts with each head of `cases.py`. It needs an environment of its own:

    pip install -r tests/published_heads/requirements.txt
    pip install --no-deps speculators==0.9.0 hs-connectors==0.9.0 dflash==0.1.0
    python -m tests.published_heads.record FOLDER

FOLDER gets the targets and heads. Their configs and tensor names are those that the outside code saves, and
it then loads the very files that the tests will write.
"""

import contextlib
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from safetensors.numpy import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from tests.published_heads.cases import ACCEPTED, BONUS, CASES, DEPTH, PROMPT, RECORDED, SIZES, TARGETS, TOP
from tests.published_heads.folders import FOLDERS, VOCABULARY, seeded_files
from tests.published_heads.outside import KINDS

LEAST_MARGIN = 1e-3  # between a drafted token and its neighbours in rank, so that rounding can't swap them


def as_saved(model, left_out=()):
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        config = json.loads(Path(folder, "config.json").read_text())
        tensors = load_file(Path(folder, "model.safetensors"))
    return {"config": config, "shapes": {n: t.shape for n, t in tensors.items() if n not in left_out}}


def write_folders():
    folders = {}
    for name, (model_type, settings) in TARGETS.items():
        tokens = {"bos_token_id": 257, "eos_token_id": 258, "pad_token_id": None}
        config = AutoConfig.for_model(
            model_type, **{"tie_word_embeddings": False} | SIZES | tokens | settings
        )
        folders[name] = as_saved(AutoModelForCausalLM.from_config(config))
        for case in CASES.values():
            if case.target == name and not case.settings:
                folders[name]["shapes"] |= KINDS[case.kind].shapes(config)
        seeded_files(name, **folders[name]).write_with_tokenizer(Path(name))
    for name, case in CASES.items():
        if case.settings:
            folders[name] = as_saved(KINDS[case.kind].new(case), case.left_out)
            seeded_files(name, **folders[name]).write(Path(name))
    return folders


def guesses(head, hidden, text, path):
    """The top tokens after the path, their log-probabilities, and the head's confidence or NaN."""
    logits, confidence = head(hidden, text, path)
    ids = torch.arange(VOCABULARY) if head.t2d is None else head.t2d.nonzero()[:, 0]
    top = logits.log_softmax(-1).topk(TOP)
    return (
        ids[top.indices].tolist(),
        top.values.tolist(),
        np.nan if confidence is None else confidence.sigmoid(),
    )


def record(name, case):
    """Each step has two chains: the likeliest, which is the draft, and one from the runner-up."""
    target = AutoModelForCausalLM.from_pretrained(case.target, attn_implementation="eager").eval()
    head = KINDS[case.kind](name if case.settings else case.target, target)
    text, rows = [*PROMPT.encode(), BONUS[0]], []
    for accepted, bonus in zip(ACCEPTED, BONUS[1:], strict=True):
        hidden = target(torch.tensor([text[:-1]]), output_hidden_states=True).hidden_states
        chains = [], []
        for rank, chain in enumerate(chains):
            for depth in range(DEPTH):
                rows.append(guesses(head, hidden, text, chain))
                tokens, logprobs, _ = rows[-1]
                chosen = 0 if depth else rank
                assert logprobs[chosen] - logprobs[chosen + 1] > LEAST_MARGIN or rank, (name, logprobs)
                chain.append(tokens[chosen])
        text += [*chains[0][:accepted], bonus]
    shape = (len(ACCEPTED), 2, DEPTH)
    tokens, logprobs, confidences = zip(*rows, strict=True)
    return {
        f"{name}.tokens": np.array(tokens, np.int16).reshape(*shape, TOP),
        f"{name}.logprobs": np.array(logprobs, np.float32).reshape(*shape, TOP),
        f"{name}.confidences": np.array(confidences, np.float32).reshape(shape),
    }


def main():
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    torch.set_num_threads(1)
    Path(sys.argv[1]).mkdir(parents=True, exist_ok=True)
    with contextlib.chdir(sys.argv[1]), torch.no_grad():  # a head's config names its target by its path
        folders = write_folders()
        recorded = {key: array for name, case in CASES.items() for key, array in record(name, case).items()}
    lines = (f"{json.dumps(name)}: {json.dumps(own, separators=(',', ':'))}" for name, own in folders.items())
    FOLDERS.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    save_file(recorded, RECORDED)


if __name__ == "__main__":
    main()
