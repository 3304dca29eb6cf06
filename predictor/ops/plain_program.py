"""The plain Paddle twin of each instruction."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from predictor.ops import plain_recurrence
from predictor.ops import program as code
from predictor.ops.formats import LAYOUTS, Layout
from predictor.ops.framework import paddle, share
from predictor.ops.operands import GATE_RUN, LowRank, Matrix, Tensor
from predictor.ops.plain_rounding import round_activations, round_activations_for_signs, round_for_cache

_FUNCTIONS: dict[int, Callable[..., Tensor]] = {
    code.ADD: operator.add,
    code.MULTIPLY: operator.mul,
    code.SILU: paddle.nn.functional.silu,
    code.GELU: partial(paddle.nn.functional.gelu, approximate=True),
    code.SIGMOID: paddle.nn.functional.sigmoid,
    code.TANH: paddle.tanh,
}


def _tensor(array: NDArray[Any]) -> Tensor:
    return share(np.ascontiguousarray(array))


def rms_norm(x: Tensor, norm: code.RmsNorm | None) -> Tensor:
    return x if norm is None else x * (x.square().mean(-1, keepdim=True) + norm.epsilon).rsqrt() * norm.weight


def _rope(x: Tensor, own: code.Attention, positions: NDArray[Any]) -> Tensor:
    """x is [rows, heads, head_dim]."""
    is_long = positions.reshape(-1, 1, 1) < 0
    short, long = own.frequencies, own.frequencies if own.long_frequencies is None else own.long_frequencies
    steps = np.where(is_long, ~positions.reshape(-1, 1, 1), positions.reshape(-1, 1, 1)).astype(np.float32)
    angles = _tensor(steps * is_long) * long + _tensor(steps * ~is_long) * short
    magnitudes = 1 + (short != 0).astype("float32") * (own.magnitude - 1)
    (low, high), cos, sin = x.chunk(2, axis=-1), angles.cos() * magnitudes, angles.sin() * magnitudes
    return paddle.concat([low * cos - high * sin, high * cos + low * sin], axis=-1)


class Interpreter:
    """Has a method for each instruction, which gets the tensors of the values that the instruction names."""

    def __init__(self, call: code.Call) -> None:
        self._call = call

    def run(self, program: code.Program) -> list[Tensor]:
        outputs = (program.result, program.tapped)
        last_reader = {
            value: place for place, own in enumerate(program.instructions) for value in _values_of(own)
        } | dict.fromkeys(outputs, -1)
        tensors: dict[code.Value | None, Tensor] = {}  # a value without rows is absent
        for place, own in enumerate(program.instructions):
            given = [tensors.get(value) for value in _values_of(own)]
            is_empty = isinstance(own, code.Embed | code.Take) and not self._call.indices[own.indices]
            if not is_empty and all(tensor is not None for tensor in given):
                tensors[code.Value(place, own.width)] = getattr(self, type(own).__name__.lower())(own, *given)
            tensors = {
                value: tensor
                for value, tensor in tensors.items()
                if not 0 <= last_reader.get(value, 0) <= place
            }
        return [tensors.get(value) for value in outputs]

    def input(self, own: code.Input) -> Tensor:
        return self._call.inputs[own.number].reshape([-1, own.width])

    def embed(self, own: code.Embed) -> Tensor:
        return self.take(own, own.table.data)

    def take(self, own: code.Take | code.Embed, x: Tensor) -> Tensor:
        return x.index_select(_tensor(np.array(self._call.indices[own.indices], np.int64)))

    def linear(self, own: code.Linear, x: Tensor, add: Tensor | None = None) -> Tensor:
        out = self.product(rms_norm(x, own.norm), own)
        if own.gate is not None:
            gate, up = out.reshape([x.shape[0], -1, 2, GATE_RUN]).unbind(2)
            return (_FUNCTIONS[own.gate](gate) * up).flatten(1)[:, : own.width]
        out = out if add is None else out + add
        return out if own.bias is None else out + own.bias

    def product(self, x: Tensor, own: code.Linear) -> Tensor:
        def multiply(x: Tensor, matrix: Matrix) -> Tensor:
            return paddle.matmul(self.rounded(x, LAYOUTS[matrix.format]), matrix.data, transpose_y=True)

        out = multiply(x, own.matrix)
        return out + multiply(multiply(x, own.adapter.down), own.adapter.up) if own.adapter else out

    def rounded(self, x: Tensor, layout: Layout) -> Tensor:
        """What weights of this layout are multiplied by."""
        if not layout.is_integer:
            return x
        return round_activations_for_signs(x) if layout.bits == 1 else round_activations(x)

    def experts(self, own: code.Experts, x: Tensor, logits: Tensor, add: Tensor | None = None) -> Tensor:
        count, chances = own.logits.width, paddle.nn.functional.softmax(logits)
        scores = (chances if own.bias is None else chances + own.bias).numpy()
        chosen = np.argsort(-scores, axis=1, kind="stable")[:, : own.chosen]
        weights = chances.take_along_axis(_tensor(chosen), 1)
        weights = (weights / weights.sum(1, keepdim=True) if own.renormalises else weights).reshape([-1, 1])

        def product(expert: int, width: int, matrix: Matrix, adapter: LowRank | None) -> code.Linear:
            def of_expert(whole: Matrix) -> Matrix:
                rows = whole.outputs // count
                return whole._replace(data=whole.data[expert * rows : (expert + 1) * rows], outputs=rows)

            return code.Linear(
                width, own.x, of_expert(matrix), None, adapter and LowRank(*map(of_expert, adapter))
            )

        results = paddle.zeros([chosen.size, own.width])
        for expert in np.unique(chosen).tolist():
            pairs = np.flatnonzero(chosen == expert)
            gate_up = product(expert, own.inner, own.gate_up, own.gate_up_adapter)._replace(gate=own.gate)
            inner = self.linear(gate_up, x.index_select(_tensor(pairs // own.chosen)))
            out = self.linear(product(expert, own.width, own.down, own.down_adapter), inner)
            results.scatter_(_tensor(pairs), out[:, : own.width].contiguous())
        mixed = (results * weights).reshape([-1, own.chosen, own.width]).sum(1)
        return mixed if add is None else mixed + add

    def norm(self, own: code.Norm, x: Tensor) -> Tensor:
        runs = x.reshape([x.shape[0], -1, own.size])
        by_run = own.norm._replace(weight=own.norm.weight.reshape([-1, own.size]))
        if own.bias is None:
            return rms_norm(runs, by_run).flatten(1)
        return rms_norm(runs - runs.mean(-1, keepdim=True), by_run).flatten(1) + own.bias

    def elementwise(self, own: code.Elementwise, x: Tensor, y: Tensor | None = None) -> Tensor:
        y = own.vector if y is None else y
        return _FUNCTIONS[own.function](x) if y is None else _FUNCTIONS[own.function](x, y)

    def permute(self, own: code.Permute, x: Tensor) -> Tensor:
        return x.index_select(own.columns.astype("int64"), axis=1)

    def join(self, own: code.Join, *parts: Tensor) -> Tensor:
        return paddle.concat(parts, axis=1)

    def top(self, own: code.Top, x: Tensor) -> Tensor:
        x = _tensor(np.fmax(x.numpy(), np.finfo(np.float32).min))
        best = _tensor(np.argsort(-x.numpy(), axis=1, kind="stable")[:, : own.width // 2])
        named = best.astype("float32") if own.tokens is None else own.tokens.take(best)
        return paddle.concat([named, paddle.nn.functional.log_softmax(x).take_along_axis(best, 1)], axis=1)

    def lookup(self, own: code.Lookup, x: Tensor) -> Tensor:
        numbers = x.numpy()[:, 0]
        rows = np.where((numbers >= 0) & (numbers < own.table.outputs), numbers, 0)
        return own.table.data.index_select(_tensor(rows.astype(np.int64)))

    def convolution(self, own: code.Convolution, x: Tensor) -> Tensor:
        assert self._call.recurrence
        return plain_recurrence.convolution(own, self._call.recurrence, x)

    def deltarule(self, own: code.DeltaRule, qkv: Tensor, beta_alpha: Tensor) -> Tensor:
        assert self._call.recurrence
        return plain_recurrence.delta_rule(own, self._call.recurrence, qkv, beta_alpha)

    def attention(self, own: code.Attention, qkv: Tensor) -> Tensor:
        cache = self._call.caches[own.group.number]
        stored_layer, (_, kv_heads, head_dim, block_size, dtype, _) = cache.data[own.layer], cache.shape
        rows, tables, extras = (part.numpy() for part in self._call.plan or ())
        tables = tables if cache.tables is None else cache.tables.numpy()
        sequences, positions, slots = rows.T[:3]

        def locate(sequence: Any, slot: NDArray[Any]) -> Tensor:
            return _tensor(tables[sequence, slot // block_size] * block_size + slot % block_size)

        queries, keys, values = qkv.reshape([len(rows), -1, head_dim]).split(
            [own.heads, kv_heads, kv_heads], 1
        )
        queries = _rope(rms_norm(queries, own.query_norm), own, positions) * (own.scale or head_dim**-0.5)
        entries = paddle.concat([_rope(rms_norm(keys, own.key_norm), own, positions), values], axis=1)
        stored_layer.scatter_(locate(sequences, slots), round_for_cache(entries, dtype))

        outputs = []
        for members in np.split(np.arange(len(rows)), np.flatnonzero(np.diff(sequences)) + 1):
            sees = np.zeros((len(members), tables.shape[1] * block_size), bool)
            for mask, (prefix, start, count) in zip(sees, rows[members, 3:], strict=True):
                visible = np.concatenate([np.arange(prefix), extras[start : start + count]])
                mask[visible[-own.window :] if own.window else visible] = True
            seen = np.flatnonzero(sees.any(0))  # only these are read: other slots may hold anything
            stored = stored_layer.index_select(locate(sequences[members[0]], seen))
            keys, values = stored.transpose([1, 0, 2]).unsqueeze(1).chunk(2)  # [kv_heads, 1, seen, head_dim]
            asking = queries.index_select(_tensor(members)).transpose([1, 0, 2])
            scores = paddle.matmul(
                asking.reshape([kv_heads, -1, len(members), head_dim]), keys, transpose_y=True
            )
            scores = (scores / own.soft_cap).tanh() * own.soft_cap if own.soft_cap else scores
            scores += _tensor(np.where(sees[:, seen], 0, -np.inf).astype(np.float32))
            attended = paddle.matmul(paddle.nn.functional.softmax(scores), values)
            outputs.append(attended.transpose([2, 0, 1, 3]).reshape([len(members), -1]))
        return paddle.concat(outputs)


def _values_of(instruction: code.Instruction) -> list[code.Value]:
    fields = instruction.parts if isinstance(instruction, code.Join) else instruction
    return [field for field in fields if isinstance(field, code.Value)]
