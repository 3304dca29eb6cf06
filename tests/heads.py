"""Trains heads for a tiny model."""

import json

from predictor.cli.main import main

SMALL = ["--head_width", "64", "--head_layers", "1", "--head_vocabulary", "192", "--max_length", "32"]


def write_prompts(path, count=60):
    path.write_text("".join(json.dumps({"src": f"{n * 7919} abc"}) + "\n" for n in range(count)))
    return path


def train(model, folder, *flags):
    """The exit code. The prompts go beside the head's folder. A later flag overrides an earlier one."""
    prompts = write_prompts(folder.with_name("prompts.jsonl"))
    files = ["--model_name_or_path", model, "--data_file", prompts, "--output_dir", folder]
    words = [*files, *SMALL, "--chat_template", "none", "--num_threads", 1, *flags]
    return main(["train-head", *map(str, words)])


def summary(folder):
    return json.loads((folder / "draft_head.json").read_text())["training"]
