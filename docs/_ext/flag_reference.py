"""The `flag-reference` directive: a section for each group of options, read from their declarations."""

from docutils import nodes
from sphinx.application import Sphinx
from sphinx.util.docutils import SphinxDirective

from predictor import GenerationSettings, ModelArgument, PredictorArgument
from predictor.cluster.arguments import RayDataArgument
from predictor.options.declaration import options_of
from predictor.server.arguments import ServerArgument
from predictor.server.ray_replicas import RayServeArgument


class FlagReference(SphinxDirective):
    def run(self) -> list[nodes.Node]:
        options = options_of(
            PredictorArgument, ModelArgument, ServerArgument, RayDataArgument, RayServeArgument
        )
        groups: dict[str, nodes.definition_list] = {}
        for name, option in sorted(options.items(), key=lambda item: item[1].effect == "none"):
            term = nodes.term("", "", nodes.literal(text=f"--{name}"), ids=[name])
            text = nodes.paragraph(text=option.description)
            if name in options_of(GenerationSettings):
                text += nodes.emphasis(text=" Per request.")
            item = nodes.definition_list_item("", term, nodes.definition("", text))
            groups.setdefault(option.group, nodes.definition_list()).append(item)
        return [
            nodes.section("", nodes.title(text=title), items, ids=[nodes.make_id(title)])
            for title, items in groups.items()
        ]


def setup(app: Sphinx) -> None:
    app.add_directive("flag-reference", FlagReference)
