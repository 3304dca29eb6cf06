"""Writes one sample of each stored format: python -m tests.promises.samples tests/promises/stored/RELEASE

Run it for a release that changes a format. The folders of earlier releases never change.
"""

import contextlib
import json
import os
import sys
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from predictor.cli.main import main
from predictor.cli.pending import write_pending
from predictor.drafters.head.file import read_head
from predictor.drafters.head.network import HeadNetwork
from predictor.evaluation.internals import engine_of
from tests.heads import hidden_states
from tests.scripted import load
from tests.tiny_model import write_tiny_model

CONFIG = """\
model_name_or_path: model
chat_template: none
max_length: 12
temperature: 0.5
seed: 7
stop: ["\\n\\n", "END"]
logit_bias: {65: -1.5}
kv_cache_memory: 16MiB
num_threads: 1
"""
DATA = """\
{"src": "abcabcabc", "tgt": "abc", "id": 1}
{"src": "héllo héllo", "reference": "héllo wörld", "seed": 3}
{"src": "one two one two"}
"""
RUN = "--config config.yaml --data_file data.jsonl"
ANSWER = f"{RUN} --output_file output.jsonl --output_details --speculate_method inference_with_reference"
REMEMBER = f"{RUN} --output_file /dev/null --draft_memory memory.safetensors"
TRACE = (
    "--config config.yaml --prompt abcabc --temperature 0 --trace trace.jsonl "
    "--speculate_method draft_head --draft_model_name_or_path head --speculate_draft_policy fixed"
)
BENCH = "bench --data_file data.jsonl --compare config.yaml --output_file bench.json"
TRAIN = (
    "train-head --model_name_or_path model --chat_template none --data_file data.jsonl --output_dir head "
    "--head_width 32 --head_layers 1 --head_block 2 --head_vocabulary 32 --max_length 24 "
    "--answers 30 --steps 300 --temperature 2 --top_p 1"
)


def run(command):
    assert main(command.split()) == 0, command


def head_guesses():
    """[places, guesses, token and log-probability], at each position after some tokens, for fixed states."""
    target = engine_of(load("model")).runner.model
    network, tokens = (
        HeadNetwork(read_head("head", target).weights, target.embedding, target.ops),
        list(range(5, 260, 40)),
    )
    hidden = np.sin(np.arange(len(tokens) * 64, dtype=np.float32) ** 2 % 97).reshape(-1, 2, 32)
    before = load_file("head/draft_head.safetensors")["vocabulary"]
    places = [(n, position, before[n + position]) for n in range(len(tokens)) for position in (0, 1)]
    return network.guesses(network.states([hidden_states(target.ops, hidden)], tokens), places)[:, 1:, ::2]


def write_samples():
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    write_tiny_model("model", dtype="bfloat16", tie_word_embeddings=True, **sizes)
    Path("config.yaml").write_text(CONFIG, encoding="utf-8")
    Path("data.jsonl").write_text(DATA, encoding="utf-8")
    for command in (ANSWER, REMEMBER, TRAIN, TRACE, BENCH):
        run(command)
    Path("head_guesses.json").write_text(json.dumps(head_guesses().round(3).tolist()), encoding="utf-8")
    output = Path("output.jsonl")
    first, _, last = output.read_bytes().splitlines(keepends=True)
    output.write_bytes(first)  # as a kill leaves it, behind a slow second line
    write_pending(str(output), [(2, last)])
    with contextlib.suppress(FileNotFoundError):
        os.remove("bench.png")


if __name__ == "__main__":
    os.makedirs(sys.argv[1])
    os.chdir(sys.argv[1])
    write_samples()
