"""The plain Paddle twin of each op: what the custom ops are tested against, and what runs without them.

Weights and the cache are held in float32, rounded as their format would round them.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from predictor.ops.framework import paddle, share
from predictor.ops.interface import (
    FORMAT_BITS,
    GATE_RUN,
    GGUF_BLOCKS,
    GROUP,
    SIGN_GROUP,
    Cache,
    CacheShape,
    Layer,
    LayerStack,
    LowRank,
    Matrix,
    MatrixShape,
    Ops,
    Plan,
    Tensor,
    round_up,
)
from predictor.ops.machine import reserve_memory
from predictor.ops.plain_sampling import summarise_row
from predictor.ops.row_settings import RowSettings

LARGEST_HALF = 65504.0
SCALE_OFFSETS = (0.0, -0.25, 0.25, -0.5, 0.5, -0.75, 0.75, -1.0)


def _round_to_half(x: Tensor) -> Tensor:
    # Through numpy: Paddle's CPU cast truncates where it should round.
    return share(x.clip(-LARGEST_HALF, LARGEST_HALF).numpy().astype(np.float16).astype(np.float32))


def _reciprocal(x: Tensor) -> Tensor:
    return paddle.where(x.abs() > 1e-30, 1 / x, paddle.zeros_like(x))


def _groups(x: Tensor) -> Tensor:
    """[rows, inputs] -> [rows, groups, GROUP], padded with zeros."""
    rows, inputs = x.shape
    if inputs % GROUP:
        x = paddle.concat([x, x.new_zeros([rows, round_up(inputs, GROUP) - inputs])], axis=1)
    return x.reshape([rows, -1, GROUP])


def _round_weights(weights: Tensor, bits: int) -> Tensor:
    """Each group's nearest levels, on the best of a few scales. At 4 bits its largest weight stays exact."""
    groups, half = _groups(weights), 2 ** (bits - 1)
    largest = groups.take_along_axis(groups.abs().argmax(-1, keepdim=True), -1)
    scales, errors = [], []
    for offset in SCALE_OFFSETS:
        levels = (groups * (-(half + offset) * _reciprocal(largest))).clip(-half, half - 1).round()
        scale = (groups * levels).sum(-1, keepdim=True) * _reciprocal(levels.square().sum(-1, keepdim=True))
        scales.append(scale)
        errors.append((groups - scale * levels).square().sum(-1, keepdim=True))
    best = paddle.concat(errors, -1).argmin(-1, keepdim=True)
    searched = paddle.concat(scales, -1).take_along_axis(best, -1)
    scale = _round_to_half(largest / -half if bits == 4 else searched)
    rounded = (groups * _reciprocal(scale)).clip(-half, half - 1).round() * scale
    return rounded.flatten(1)[:, : weights.shape[1]]


def _round_to_signs(weights: Tensor) -> Tensor:
    groups = weights.reshape([weights.shape[0], weights.shape[1] // SIGN_GROUP, SIGN_GROUP])
    scale = _round_to_half(groups.abs().mean(-1, keepdim=True))
    return paddle.where(groups >= 0, scale, -scale).flatten(1)


def _decode_blocks(blocks: NDArray[np.uint8], matrix: Matrix) -> NDArray[np.float32]:
    weights, size = GGUF_BLOCKS[matrix.format]
    blocks = blocks.reshape(len(blocks), matrix.inputs // weights, size)
    scales, codes = blocks[..., :2].copy().view("<f2").astype(np.float32), blocks[..., 2:]
    if matrix.format == "int4":
        levels = np.concatenate([codes & 15, codes >> 4], -1).view(np.int8) - 8
    elif matrix.format == "int1":
        levels = np.unpackbits(codes, -1, bitorder="little").view(np.int8) * 2 - 1
    else:
        levels = codes.view(np.int8)
    return np.asarray(scales * levels).reshape(len(blocks), matrix.inputs)


def _norm(x: Tensor, weight: Tensor | None, epsilon: float) -> Tensor:
    return x if weight is None else x * (x.square().mean(-1, keepdim=True) + epsilon).rsqrt() * weight


def _prepare_heads(qkv: Tensor, layer: Layer, stack: LayerStack, shape: CacheShape) -> Tensor:
    """Adds the layer's bias, and norms each query and key."""
    if layer.qkv_bias is not None:
        qkv = qkv + layer.qkv_bias
    heads = qkv.reshape([qkv.shape[0], -1, shape.head_dim])
    queries, keys, values = heads.split([stack.heads, shape.kv_heads, shape.kv_heads], 1)
    normed = [_norm(queries, layer.query_norm, stack.epsilon), _norm(keys, layer.key_norm, stack.epsilon)]
    return paddle.concat([*normed, values], axis=1).flatten(1)


def _round_activations(x: Tensor) -> Tensor:
    groups = _groups(x)
    scale = groups.abs().max(-1, keepdim=True) / 127
    return ((groups * _reciprocal(scale)).round() * scale).flatten(1)[:, : x.shape[1]]


def _rotate(x: Tensor, angles: Tensor) -> Tensor:
    """x is [rows, heads, head_dim], and angles [rows, 1, head_dim / 2]."""
    low, high = x.chunk(2, axis=-1)
    cos, sin = angles.cos(), angles.sin()
    return paddle.concat([low * cos - high * sin, high * cos + low * sin], axis=-1)


class PlainOps(Ops):
    name = "plain Paddle"
    bit_exact = False

    def __init__(self, threads: int) -> None:
        self.threads = threads
        paddle.base.core.set_num_threads(threads)

    def tensor(self, array: NDArray[Any]) -> Tensor:
        return share(np.ascontiguousarray(array))

    def take_rows(self, x: Tensor, rows: Sequence[int]) -> Tensor:
        return x.index_select(share(np.array(rows, np.int64)))

    def matrix_bytes(self, shape: MatrixShape) -> int:
        return shape.outputs * shape.inputs * 4

    def new_matrices(self, shapes: Sequence[MatrixShape]) -> list[Matrix]:
        return [Matrix(share(np.zeros(shape[1:], np.float32)), *shape) for shape in shapes]

    def pack(self, matrix: Matrix, rows: NDArray[Any], first_row: int = 0) -> None:
        if matrix.format == "bfloat16":
            rows = rows.astype(ml_dtypes.bfloat16)
        values = self.tensor(rows.astype(np.float32))
        if matrix.format == "float16":
            values = _round_to_half(values)
        elif matrix.format == "int1":
            values = _round_to_signs(values)
        elif matrix.format.startswith("int"):
            values = _round_weights(values, FORMAT_BITS[matrix.format])
        matrix.data[first_row : first_row + len(rows)] = values

    def pack_blocks(self, matrix: Matrix, blocks: NDArray[np.uint8], first_row: int = 0) -> None:
        matrix.data[first_row : first_row + len(blocks)] = self.tensor(_decode_blocks(blocks, matrix))

    def embed(self, tokens: Tensor, matrix: Matrix) -> Tensor:
        return matrix.data.index_select(tokens)

    def linear(
        self,
        x: Tensor,
        matrix: Matrix,
        *,
        norm: Tensor | None = None,
        epsilon: float = 0.0,
        residual: Tensor | None = None,
        gated: bool = False,
        adapter: LowRank | None = None,
    ) -> Tensor:
        x = _norm(x, norm, epsilon)
        rounded = _round_activations(x) if matrix.format.startswith("int") else x
        out = paddle.matmul(rounded, matrix.data, transpose_y=True)
        if adapter:
            out += self.linear(self.linear(x, adapter.down), adapter.up)
        if gated:
            gate, up = out.reshape([x.shape[0], -1, 2, GATE_RUN]).unbind(2)
            return (paddle.nn.functional.silu(gate) * up).flatten(1)
        return out if residual is None else out + residual

    def block_bytes(self, shape: CacheShape) -> int:
        return shape.layers * shape.block_size * 2 * shape.kv_heads * shape.head_dim * 4

    def new_cache(self, shape: CacheShape, blocks: int) -> Cache:
        """For each layer, [slots, key heads then value heads, head_dim]."""
        memory = reserve_memory(blocks * self.block_bytes(shape)).view(np.float32)
        layers = memory.reshape(shape.layers, -1, 2 * shape.kv_heads, shape.head_dim)
        return Cache([share(layer) for layer in layers], shape)

    def attention(
        self,
        qkv: Tensor,
        frequencies: Tensor,
        plan: Plan,
        cache: Cache,
        layer: int,
        heads: int,
        window: int = 0,
    ) -> Tensor:
        _, kv_heads, head_dim, block_size, dtype = cache.shape
        rows, tables, extras = (part.numpy() for part in plan)
        sequences, positions, slots = rows.T[:3]

        def locate(sequence: Any, slot: NDArray[Any]) -> Tensor:
            return self.tensor(tables[sequence, slot // block_size] * block_size + slot % block_size)

        queries, keys, values = qkv.reshape([len(rows), -1, head_dim]).split([heads, kv_heads, kv_heads], 1)
        angles = self.tensor(positions.astype(np.float32)).reshape([-1, 1, 1]) * frequencies
        queries = _rotate(queries, angles) / math.sqrt(head_dim)
        entries = paddle.concat([_rotate(keys, angles), values], axis=1)
        cache.data[layer].scatter_(
            locate(sequences, slots), _round_to_half(entries) if dtype == "float16" else entries
        )

        outputs = []
        for members in np.split(np.arange(len(rows)), np.flatnonzero(np.diff(sequences)) + 1):
            sees = np.zeros((len(members), tables.shape[1] * block_size), bool)
            for mask, (prefix, start, count) in zip(sees, rows[members, 3:], strict=True):
                visible = np.concatenate([np.arange(prefix), extras[start : start + count]])
                mask[visible[-window:] if window else visible] = True
            seen = np.flatnonzero(sees.any(0))  # only these are read: other slots may hold anything
            stored = cache.data[layer].index_select(locate(sequences[members[0]], seen))
            keys, values = stored.transpose([1, 0, 2]).unsqueeze(1).chunk(2)  # [kv_heads, 1, seen, head_dim]
            own = self.take_rows(queries, members.tolist()).transpose([1, 0, 2])
            scores = paddle.matmul(
                own.reshape([kv_heads, -1, len(members), head_dim]), keys, transpose_y=True
            )
            scores += self.tensor(np.where(sees[:, seen], 0, -np.inf).astype(np.float32))
            attended = paddle.matmul(paddle.nn.functional.softmax(scores), values)
            outputs.append(attended.transpose([2, 0, 1, 3]).reshape([len(members), -1]))
        return paddle.concat(outputs)

    def layers(self, hidden: Tensor, stack: LayerStack, plan: Plan, cache: Cache) -> Tensor:
        linear = functools.partial(self.linear, epsilon=stack.epsilon)
        for index, layer in enumerate(stack.layers, stack.first_layer):
            adapters = layer.adapters or (None,) * 4
            qkv = linear(hidden, layer.qkv, norm=layer.attention_norm, adapter=adapters[0])
            qkv = _prepare_heads(qkv, layer, stack, cache.shape)
            attended = self.attention(qkv, stack.frequencies, plan, cache, index, stack.heads, layer.window)
            hidden = linear(attended, layer.attention_out, residual=hidden, adapter=adapters[1])
            inner = linear(hidden, layer.gate_up, norm=layer.mlp_norm, gated=True, adapter=adapters[2])
            hidden = linear(inner[:, : layer.down.inputs], layer.down, residual=hidden, adapter=adapters[3])
        return hidden

    def move_slots(self, cache: Cache, moves: Sequence[tuple[int, int]]) -> None:
        for layer in cache.data:
            for source, target in moves:
                layer.scatter_(self.tensor(np.array([target])), self.take_rows(layer, [source]))

    def sample(
        self,
        logits: Tensor,
        settings: Tensor,
        tokens: Tensor,
        biases: Tensor,
        top_count: int,
        asked_width: int,
    ) -> Tensor:
        summaries = [
            summarise_row(
                logits[index], RowSettings(*row), tokens.numpy(), biases.numpy(), top_count, asked_width
            )
            for index, row in enumerate(settings.tolist())
        ]
        return self.tensor(np.stack(summaries))

    def read_memory(self, buffer: Tensor) -> int:
        words = buffer.flatten()
        while (count := words.shape[0]) > 1:
            folded = words[: count // 2] ^ words[count - count // 2 :]
            words = paddle.concat([folded, words[count // 2 : count // 2 + 1]]) if count % 2 else folded
        return int(words.item())
