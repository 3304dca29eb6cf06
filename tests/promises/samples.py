"""Writes one sample of each stored format: python -m tests.promises.samples tests/promises/stored/RELEASE

Run it for a release that changes a format. The folders of earlier releases never change.
"""

import contextlib
import os
import sys
from pathlib import Path

from predictor.cli.main import main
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
    "--head_width 32 --head_layers 1 --head_block 2 --head_vocabulary 32 --max_length 4 "
    "--answers 2 --steps 40"
)


def run(command):
    assert main(command.split()) == 0, command


def write_samples():
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    write_tiny_model("model", dtype="bfloat16", tie_word_embeddings=True, **sizes)
    Path("config.yaml").write_text(CONFIG, encoding="utf-8")
    Path("data.jsonl").write_text(DATA, encoding="utf-8")
    for command in (ANSWER, REMEMBER, TRAIN, TRACE, BENCH):
        run(command)
    output = Path("output.jsonl")
    output.write_bytes(b"".join(output.read_bytes().splitlines(keepends=True)[:2]))  # as a kill leaves it
    with contextlib.suppress(FileNotFoundError):
        os.remove("bench.png")


if __name__ == "__main__":
    os.makedirs(sys.argv[1])
    os.chdir(sys.argv[1])
    write_samples()
