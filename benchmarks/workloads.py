"""The prompts and the text that the measurements run on."""

import bisect
import calendar
import colorsys
import fnmatch
import heapq
import inspect
import itertools
import json
import posixpath
import tempfile
from collections import defaultdict
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from predictor.data.examples import Example
from predictor.data.reading import read_data_file
from predictor.files.reading import read_text

MOST_MIB = 64

# Spec-Bench counts MT-Bench's eight categories as one task.
SPEC_BENCH_TASKS = ("translation", "summarization", "qa", "math_reasoning", "rag")
EDITS = [
    (bisect, "insort_right", "lo", "low"),
    (colorsys, "rgb_to_yiq", "y", "luma"),
    (heapq, "_siftdown", "newitem", "item"),
    (calendar, "timegm", "days", "day_count"),
    (posixpath, "join", "sep", "separator"),
    (fnmatch, "fnmatchcase", "pat", "pattern"),
]
TOPICS = ("the sea", "a market", "winter", "a machine", "music", "a journey", "bread", "the moon")


def by_task(path: str) -> dict[str, list[Any]]:
    """Prompts from src/task lines or Spec-Bench's question.jsonl."""
    tasks = defaultdict(list)
    for example in _spec_bench_questions(path) or read_data_file(path):
        tasks[str(example.record.get("task"))].append(example.prompt)
    return tasks


def from_file(path: str, count: int | None) -> list[Any]:
    """Tasks take turns, so a few prompts cover them."""
    turns = itertools.chain.from_iterable(itertools.zip_longest(*by_task(path).values()))
    return [prompt for prompt in turns if prompt is not None][:count]


def _spec_bench_questions(path: str) -> list[Example]:
    """The first turns, or nothing if the file is of another kind."""
    lines = [line for line in read_text(path, "data file", MOST_MIB).split("\n") if line.strip()]
    try:
        pairs = [(record["turns"][0], record["category"]) for record in map(json.loads, lines)]
    except (ValueError, LookupError, TypeError, RecursionError):
        return []
    return [
        Example(line, {"task": category if category in SPEC_BENCH_TASKS else "chat"}, str(text))
        for line, (text, category) in enumerate(pairs, 1)
    ]


def edits(count: int | None) -> list[str]:
    """Small changes to functions of Python's standard library."""
    prompts = []
    for module, function, old, new in EDITS[:count]:
        after = inspect.getsource(module).split(f"\ndef {function}(")[1].splitlines()
        body = itertools.takewhile(lambda line: not line or line[0] == " ", after[1:])
        source = "\n".join([f"def {function}({after[0]}", *body]).rstrip()
        prompts.append(
            f"```python\n{source}\n```\n\nWrite this function out again in full, with `{old}` "
            f"called `{new}` and no other change."
        )
    return prompts


def open_ended(count: int | None) -> list[str]:
    return [f"Write a long story about {topic}." for topic in TOPICS[:count]]


def prose(path: str | None) -> str:
    """The file's text, or Python's language reference, which comes with the interpreter."""
    if path:
        return read_text(path, "text file", MOST_MIB)
    return "\n".join(topics[name] for name in ("execmodel", "objects", "exceptions", "types"))


def lightly_edited(text: str) -> str:
    """One word in twenty is replaced."""
    return " ".join("thing" if index % 20 == 19 else word for index, word in enumerate(text.split(" ")))


def useless_model(source: Path, target: Path) -> Path:
    """A copy of a model with its final norm negated: it costs the same, and picks the least likely token."""
    import ml_dtypes  # noqa: F401 (teaches numpy bfloat16)
    from safetensors.numpy import load_file, save_file

    if not target.exists():
        partial = Path(tempfile.mkdtemp(dir=target.parent))
        for file in source.glob("*.json"):
            (partial / file.name).write_bytes(file.read_bytes())
        for shard in source.glob("*.safetensors"):
            weights = load_file(shard)
            save_file(
                {n: -w if n == "model.norm.weight" else w for n, w in weights.items()}, partial / shard.name
            )
        partial.rename(target)
    return target
