"""What a head's file is given, and what it gives back."""

from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

from predictor.graph.config import Config
from predictor.graph.weights import Joined, Weights
from predictor.ops.program import Value

EMBEDDING, OUTPUT = "embed_tokens", "lm_head"  # a head without one of them has the target's
ROWS, TOKENS, SCORED_ROWS = range(3)  # the lists of indices that a head's programs are called with


class Parts(NamedTuple):
    config: Config  # of the head's own layers
    stored: Container[str]  # its tensors' names
    features: int  # how many of the target's hidden states it reads
    feature_size: int
    inputs: int  # the rows of its embedding
    outputs: int  # and of its output layer

    @property
    def embedding(self) -> Joined:
        return Weights(EMBEDDING).matrix(self.inputs)

    @property
    def output(self) -> Joined:
        return Weights(OUTPUT).matrix(self.outputs)


class Sight(NamedTuple):
    """What the rows of a block see, in one layer."""

    is_causal: bool = False  # within the block
    window: int = 0
    from_anchor: bool = False  # the window counts back from the block's first row, and not from each row


class Block(NamedTuple):
    size: int
    mask_token: int
    first_row: int  # that predicts the token after the anchor
    sights: Sequence[Sight]  # of the programs "layers.0", "layers.1" and so on
    reads_previous: bool  # a guess depends on the token before it


class Network(NamedTuple):
    """Each attention layer is recorded twice, and both use one layer of the cache."""

    # By name: the result, any second result, and then any values that are run only to fill the cache.
    programs: Mapping[str, Sequence[Value]]
    block: Block | None = None  # without it, the head takes a step for each token
