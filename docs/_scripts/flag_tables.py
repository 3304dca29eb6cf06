"""The flags as Markdown tables, in the words of `--help`."""

import re
from collections.abc import Container, Mapping

from predictor import GenerationSettings, ModelArgument, PredictorArgument
from predictor.arguments import FILES, MODEL
from predictor.cli.bench import BenchArgument
from predictor.cli.chat import ChatArgument
from predictor.cli.trace import TraceArgument
from predictor.cluster.arguments import RayDataArgument, RayServeArgument
from predictor.options.declaration import Option, options_of
from predictor.options.foreign_names import OUR_NAMES, SHORT_FLAGS
from predictor.options.text_files import TextFiles
from predictor.server.arguments import ServerArgument
from predictor.training.arguments import TargetArgument, TrainingArgument

SHARED = options_of(PredictorArgument, ModelArgument, TextFiles)
PER_REQUEST = options_of(GenerationSettings)
OWN = {
    "predict": options_of(RayDataArgument),
    "serve": options_of(ServerArgument, RayServeArgument),
    "chat": options_of(ChatArgument),
    "bench": options_of(BenchArgument),
    "trace": options_of(TraceArgument),
    "train-head": options_of(TrainingArgument),
}


def cell(text: str) -> str:
    """Help is plain text but for its code spans, so nothing else in it may be read as markup."""
    escaped = re.sub(r"(`[^`]*`)|[\\*<\[]", lambda found: found[1] or f"\\{found[0]}", text)
    return escaped.replace("|", r"\|")


def table(options: Mapping[str, Option], per_request: Container[str] = ()) -> str:
    rows = [
        f"| `--{name}` | {cell(option.description)}{' *Per request.*' * (name in per_request)} |\n"
        for name, option in options.items()
    ]
    return "| Flag | Meaning |\n|---|---|\n" + "".join(rows)


def shared_flags() -> str:
    groups: dict[str, dict[str, Option]] = {MODEL.title: {}, FILES.title: {}}
    for name, option in sorted(SHARED.items(), key=lambda item: item[1].effect == "none"):
        groups.setdefault(option.group, {})[name] = option
    return "\n".join(f"### {title}\n\n{table(options, PER_REQUEST)}" for title, options in groups.items())


def borrowed_flags(options: Mapping[str, Option]) -> str:
    names = [
        f"`--{name}`" + ("" if option == SHARED[name] else f" ({option.default} unless given)")
        for name, option in options.items()
    ]
    return f"\nOf the shared flags, it takes {', '.join(names)}.\n"


def flags(command: str) -> str:
    if command == "shared":
        return shared_flags()
    borrowed = borrowed_flags(options_of(TargetArgument)) if command == "train-head" else ""
    return table(OWN[command]) + borrowed


def foreign_names() -> str:
    theirs: dict[str, list[str]] = {}
    for name, ours in (OUR_NAMES | SHORT_FLAGS).items():
        theirs.setdefault(ours, []).append(f"`{name}`")
    rows = [f"| {', '.join(names)} | `--{ours}` |\n" for ours, names in theirs.items()]
    return "| Theirs | Ours |\n|---|---|\n" + "".join(rows)
