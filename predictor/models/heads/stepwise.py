"""What EAGLE-3 and MTP share. Row t pairs a state with token t + 1, and predicts token t + 2."""

from collections.abc import Callable

from predictor.graph.graph import Graph
from predictor.models.heads.base import ROWS, TOKENS, Network, Parts
from predictor.ops.program import Value

# From a state and a token's embedding, to the scored rows' logits and their next states.
Step = Callable[[Value, Value], tuple[Value, Value]]


def record(g: Graph, parts: Parts, enter: Callable[[Value], Value], step: Step) -> Network:
    """`enter` makes a state of the target's features. A further step reads its tokens on the device."""
    hidden = parts.config.hidden_size
    features = g.take(g.input(parts.features * parts.feature_size), ROWS)
    first = step(enter(features), g.embed(parts.embedding, hidden, TOKENS))
    state = g.take(g.input(hidden), ROWS)
    further = step(state, g.lookup(parts.embedding, hidden, g.take(g.input(1), TOKENS)))
    return Network({"first": first, "further": further})
