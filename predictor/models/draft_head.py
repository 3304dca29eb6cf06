"""Our own draft head, as two programs. predictor/training/network.py is its trainable twin."""

from typing import NamedTuple

from predictor.graph.graph import Graph
from predictor.graph.weights import NormWeight, Weights

EPSILON = 1e-6
UNIT_NORM = NormWeight(None, EPSILON)


class HeadSizes(NamedTuple):
    vocab_size: int  # the target's, as is the next
    hidden_size: int
    depths: int  # how many of the target's hidden states it reads
    width: int
    layers: int
    length: int  # of a draft
    outputs: int  # its listed tokens, and one more that stands for all the others


def build_trunk(g: Graph, sizes: HeadSizes, w: Weights) -> None:
    """Once a step. From the target's tapped states, a row of them for each request and its last token, to a
    state for each position of its draft: [requests, length * width].
    """
    hidden, width = sizes.hidden_size, sizes.width
    tapped = g.take(g.input(sizes.depths * hidden), indices=0)
    x = g.join(tapped, g.embed(w["embedding"].matrix(sizes.vocab_size), hidden, indices=1))
    x = g.norm(x, UNIT_NORM, size=hidden)
    x = g.multiply(g.add(x, w["negative_mean"].vector(x.width)), w["scale"].vector(x.width))
    x = g.linear(x, w["input"].matrix(width))
    for layer in w["layers"].layers(sizes.layers):
        inner = g.linear(x, layer.swiglu("gate", "up", width), norm=UNIT_NORM)
        x = g.linear(inner, layer["down"].matrix(width), add=x)
    g.linear(x, w["slots"].matrix(sizes.length * width), norm=UNIT_NORM, bias=True)


def build_guesses(g: Graph, sizes: HeadSizes, w: Weights) -> None:
    """From some of the trunk's states, each with the bias of the token drafted before it, to logits."""
    state, bias = (g.take(g.input(sizes.width), indices) for indices in range(2))
    g.linear(g.add(state, bias), w["output"].matrix(sizes.outputs))
