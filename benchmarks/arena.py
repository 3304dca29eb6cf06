"""The engines of one model and format, and the sides that take turns on them."""

import argparse
import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from sys import executable
from typing import Any

from benchmarks.engines.gguf_files import SHARED_FILE_FORMATS, gguf_path
from benchmarks.report import Report
from benchmarks.shaped_files.shapes import MODELS as SHAPES
from benchmarks.targets import OWN_FORMAT
from benchmarks.worker import NotRunError, Worker
from benchmarks.workloads import prose, useless_model
from predictor.evaluation.sides import in_turn
from predictor.model_loader.families import record
from predictor.model_loader.loading import open_checkpoint

OURS, LLAMA_CPP = "ours", "llama_cpp"
GGML_PEERS = (LLAMA_CPP, "ik_llama_cpp")
MODELS = {size: f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B")}
MODELS["granite"] = "ibm-granite/granite-3.1-1b-a400m-instruct"
NGRAM = {
    "speculate_method": "inference_with_reference",
    "speculate_max_ngram_size": 3,
    "speculate_max_draft_token_num": 10,
    "speculate_verify_strategy": "exact",
}

Prompt = dict[str, Any]  # its text and settings for us, and its token ids for the peers


@dataclass
class Side:
    engine: str
    label: str
    options: dict[str, Any]
    runs: list[dict[str, Any]] = field(default_factory=list)

    @property
    def name(self) -> str:
        return f"{self.engine} {self.label}".strip()

    @property
    def answers(self) -> list[list[int]]:
        return [answer for run in self.runs for answer in run["answers"]]

    def total(self, key: str) -> float:
        return float(sum(run[key] for run in self.runs))

    @property
    def speed(self) -> float:
        """All tokens after the first, over all decode time."""
        tokens = sum(len(answer) - 1 for answer in self.answers)
        if not tokens:
            raise NotRunError(f"{self.name} wrote nothing after its first tokens")
        return tokens / self.total("decode_s")

    @property
    def tokens_per_step(self) -> float:
        return sum(map(len, self.answers)) / self.total("steps")


class Arena(contextlib.ExitStack):
    def __init__(self, options: argparse.Namespace, model: str, format: str, report: Report) -> None:
        super().__init__()
        self.options, self.format, self.report = options, format, report
        self.target_format = OWN_FORMAT.get(format, format)
        self.model = Path(model).name
        self.gguf_folder = (options.gguf_folder or options.cache_folder).absolute()
        shaped = str(gguf_path(self.gguf_folder, model, format)) if model in SHAPES else model
        self.checkpoint = open_checkpoint(MODELS.get(model, shaped), record)
        self.tuned: dict[str, dict[str, Any]] = {}  # each peer's fastest settings for decoding
        self._workers: dict[str, Worker | NotRunError] = {}

    def shared_file(self, format: str) -> str | None:
        """The GGUF file that we load, if the format has one. llama.cpp writes a missing one as it starts."""
        if format not in SHARED_FILE_FORMATS:
            return None
        path = gguf_path(self.gguf_folder, self.model, format)
        if not path.exists():
            try:
                self.worker(LLAMA_CPP)
            except NotRunError as error:
                raise NotRunError(f"{path} is missing, and llama.cpp did not write it: {error}") from error
        return str(path)

    def new_worker(self, engine: str, format: str) -> Worker:
        """In float32, ours holds the values of a shared file, if that is what is measured."""
        setup = {
            "folder": (engine == OURS and self.shared_file(self.format)) or str(self.checkpoint.folder),
            "model": self.model,
            "format": format,
            "threads": self.options.threads,
            "gguf": str(self.gguf_folder),
            "cache": str(self.options.cache_folder.absolute()),
            "end_tokens": sorted(self.checkpoint.end_token_ids),
        }
        python = executable if engine == OURS else self.options.peer_python
        return Worker(python, f"benchmarks.engines.{engine}", setup)

    def worker(self, engine: str) -> Worker:
        """Started on first use. One that cannot start is not tried again."""
        if engine not in self._workers:
            try:
                self._workers[engine] = started = self.new_worker(engine, self.format)
                self.callback(started.close)
            except NotRunError as error:
                self._workers[engine] = error
        worker = self._workers[engine]
        if isinstance(worker, NotRunError):
            raise worker
        self.report.sections[-1]["engines"][engine] = worker.about
        return worker

    def call(self, side: Side, method: str, **arguments: Any) -> Any:
        return self.worker(side.engine).call(method, side=side.label, **arguments)

    @contextlib.contextmanager
    def dropping(self, side: Side, sides: list[Side]) -> Iterator[None]:
        """A side that fails is reported and leaves `sides`. Without the first, nothing can be compared."""
        try:
            yield
        except NotRunError as error:
            if side is sides[0] and side.engine == OURS:
                raise
            self.report.not_run(side.name, error)
            sides.remove(side)

    def start(self, sides: list[Side]) -> list[Side]:
        for side in list(sides):
            with self.dropping(side, sides):
                self.call(side, "start", options=side.options)
        return sides

    def race(
        self, sides: list[Side], rounds: Sequence[list[Prompt]], max_tokens: int, ignore_eos: bool = False
    ) -> None:
        """The engines take turns at each round's prompts. Our own sides take turns every few steps."""
        for index, prompts in enumerate(rounds):
            task = {"prompts": prompts, "max_tokens": max_tokens, "ignore_eos": ignore_eos}
            ours = [side for side in sides if side.engine == OURS]
            groups = [ours] * bool(ours) + [[side] for side in sides if side.engine != OURS]
            for group in [groups[turn] for turn in in_turn(len(groups), index)]:
                with self.dropping(group[0], sides):
                    if group is ours:
                        labels = [side.label for side in ours]
                        runs = self.worker(OURS).call("generate_together", sides=labels, **task)
                    else:
                        runs = [self.call(group[0], "generate", **task)]
                    for side, run in zip(group, runs, strict=True):
                        side.runs.append(run)
                        self.report.record(side.name, run)

    def chat_prompts(self, texts: Sequence[Any], **settings: Any) -> list[Prompt]:
        tokenized = self.worker(OURS).call("tokenize", prompts=list(texts))
        return [
            {"text": text, "ids": ids, "settings": {"temperature": 0, "seed": seed, **settings}}
            for seed, (text, ids) in enumerate(zip(texts, tokenized, strict=True))
        ]

    def bare_prompt(self, length: int) -> Prompt:
        """`length` tokens of real text, for a side of ours whose chat_template is none."""
        text = prose(self.options.text_file)[: 12 * length]
        (ids,) = self.worker(OURS).call("tokenize", prompts=[text], bare_length=length)
        if len(ids) < length:
            raise NotRunError(f"the text has {len(ids)} tokens, not {length}; give a longer --text_file")
        return {"text": text, "ids": ids, "settings": {"temperature": 0, "src_length": length}}

    def method_options(self, method: str) -> dict[str, Any]:
        """Reads `METHOD,option=value,...`, where `draft=` is short for the draft model."""
        name, *pairs = method.split(",")
        options = dict(NGRAM) if name == "ngram" else {"speculate_method": name}
        options.update(pair.partition("=")[::2] for pair in pairs)
        if draft := str(options.pop("draft", "")):
            source = MODELS["135M"] if draft == "useless" else MODELS.get(draft, draft)
            folder = open_checkpoint(source, record).folder
            if draft == "useless":
                folder = useless_model(folder, self.options.cache_folder.absolute() / "135M-useless")
            options["draft_model_name_or_path"] = str(folder)
        return options
