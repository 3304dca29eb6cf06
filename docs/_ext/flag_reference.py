"""The `flag-reference` directive: the shared flags by group, or one command's own, as they are declared."""

from collections.abc import Mapping

from docutils import nodes
from sphinx.application import Sphinx
from sphinx.util.docutils import SphinxDirective

from predictor import GenerationSettings, ModelArgument, PredictorArgument
from predictor.arguments import FILES, MODEL
from predictor.cli.bench import BenchArgument
from predictor.cli.chat import ChatArgument
from predictor.cli.trace import TraceArgument
from predictor.cluster.arguments import RayDataArgument, RayServeArgument
from predictor.options.declaration import Option, options_of
from predictor.options.text_files import TextFiles
from predictor.server.arguments import ServerArgument
from predictor.training.arguments import TargetArgument, TrainingArgument

SHARED = options_of(PredictorArgument, ModelArgument, TextFiles)
OWN = {
    "predict": options_of(RayDataArgument),
    "serve": options_of(ServerArgument, RayServeArgument),
    "chat": options_of(ChatArgument),
    "bench": options_of(BenchArgument),
    "trace": options_of(TraceArgument),
    "train-head": options_of(TrainingArgument),
}


def entry(name: str, option: Option, note: str = "") -> str:
    return f"```{{option}} --{name}\n{option.description}{note}\n```\n"


def shared_flags() -> str:
    groups = {MODEL.title: "", FILES.title: ""}
    for name, option in sorted(SHARED.items(), key=lambda item: item[1].effect == "none"):
        note = " *Per request.*" if name in options_of(GenerationSettings) else ""
        groups[option.group] = groups.get(option.group, "") + entry(name, option, note)
    return "".join(f"### {title}\n{entries}" for title, entries in groups.items())


def borrowed_flags(options: Mapping[str, Option]) -> str:
    names = [
        f"{{option}}`--{name}`" + ("" if option == SHARED[name] else f" ({option.default} unless given)")
        for name, option in options.items()
    ]
    return f"Of the shared flags, it takes {', '.join(names)}.\n"


def own_flags(command: str) -> str:
    borrowed = borrowed_flags(options_of(TargetArgument)) if command == "train-head" else ""
    entries = "".join(entry(name, option) for name, option in OWN[command].items())
    return f"```{{program}} {command}\n```\n{entries}```{{program}} None\n```\n{borrowed}"


class FlagReference(SphinxDirective):
    optional_arguments = 1

    def run(self) -> list[nodes.Node]:
        text = own_flags(*self.arguments) if self.arguments else shared_flags()
        return self.parse_text_to_nodes(text, allow_section_headings=True)


def show_public_base(app: Sphinx, name: str, cls: type, options: object, bases: list[type]) -> None:
    """Its direct bases only sort its fields into ours and PaddleNLP's, and have no page."""
    if cls is PredictorArgument:
        bases[:] = [GenerationSettings]


def setup(app: Sphinx) -> None:
    app.setup_extension("sphinx.ext.autodoc")
    app.connect("autodoc-process-bases", show_public_base)
    app.add_directive("flag-reference", FlagReference)
