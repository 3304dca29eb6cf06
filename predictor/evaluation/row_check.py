"""Checks that one pass over many rows gives the logits of single passes, to the bit where promised."""

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from predictor.errors import PredictorError
from predictor.evaluation.finding import Finding
from predictor.evaluation.passes import prefilled
from predictor.ops.operands import Tensor
from predictor.runtime.runner import ModelRunner
from predictor.state.batch import Feed
from predictor.state.draft import NO_DRAFT, ROOT, Draft

ROUNDING = 1e-3  # how far a logit may move in a model that does not promise bit-equality
NODES = 19  # with the root, more rows than a kernel's widest tile
CHAIN = tuple(range(ROOT, NODES - 1))
# Three children a node, so that most nodes are stored away from their positions.
TREE = tuple(node // 3 - 1 for node in range(NODES))


class Context:
    """Tokens in the cache, after which drafts can be scored again and again."""

    def __init__(self, runner: ModelRunner, tokens: Sequence[int], blocks: list[int], is_long: bool) -> None:
        self._runner, self._tokens, self._blocks, self._is_long = runner, tokens, blocks, is_long

    def logits(self, draft: Draft) -> Tensor:
        """[1 + nodes, vocabulary], from one pass."""
        return self._pass(self._tokens[-1], len(self._tokens) - 1, draft)

    def logits_singly(self, path: Sequence[int]) -> list[bytes]:
        """The row after the context and after each of these tokens, from one pass each."""
        return [
            self._pass(token, start, NO_DRAFT).numpy().tobytes()
            for start, token in enumerate([self._tokens[-1], *path], len(self._tokens) - 1)
        ]

    def _pass(self, token: int, start: int, draft: Draft) -> Tensor:
        feed = Feed([token], start, self._blocks, draft, scored=1 + len(draft), is_long=self._is_long)
        return self._runner.logits([feed])


@contextlib.contextmanager
def cached(runner: ModelRunner, tokens: Sequence[int]) -> Iterator[Context]:
    """With room for a draft of `NODES`."""
    if len(tokens) + NODES > runner.context:
        raise PredictorError(
            f"the check needs a context of {len(tokens) + NODES} tokens, and has {runner.context}; "
            "raise total_max_length, or give a shorter prompt"
        )
    is_long = runner.long_rope.is_long(len(tokens))
    with prefilled(runner, tokens[:-1], len(tokens) + NODES, is_long) as blocks:
        yield Context(runner, tokens, blocks, is_long)


def check_rows(runner: ModelRunner, prompt: Sequence[int], parents: Sequence[int]) -> Finding:
    """Tries every leading part of a draft of this shape, since each row count takes other kernel paths."""
    if tuple(parents) != CHAIN and not runner.model.takes_trees:
        return Finding("skip", "the model takes chains only")
    is_exact = runner.model.is_batch_invariant
    tokens = np.random.default_rng(0).integers(runner.model.config.vocab_size, size=len(parents))
    draft = Draft(tokens.tolist(), parents)
    with cached(runner, prompt) as context:
        single: dict[int, bytes] = {}
        for path in draft.paths:
            if path[-1] not in draft.parents:
                rows = context.logits_singly([draft.tokens[node] for node in path])
                single.update(zip([ROOT, *path], rows, strict=True))
        for count in range(1, len(draft) + 1):
            for node, row in enumerate(context.logits(draft.first(count)).numpy(), ROOT):
                if row.tobytes() != single[node] and (is_exact or not _is_close(row, single[node])):
                    return Finding(
                        "FAIL", f"row {node + 1} of a pass over {count + 1} differs from its single pass"
                    )
    how = "to the bit" if is_exact else "up to rounding"
    return Finding("ok", f"passes over 2 to {len(draft) + 1} rows equal single passes {how}")


def _is_close(row: NDArray[np.float32], other: bytes) -> bool:
    return np.allclose(row, np.frombuffer(other, row.dtype), rtol=ROUNDING / 100, atol=ROUNDING)
