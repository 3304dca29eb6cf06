"""Matrix products with gradients. On a CPU they run on our kernels, several times as fast as Paddle's."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from predictor.ops.framework import paddle
from predictor.ops.interface import Ops
from predictor.ops.operands import Matrix, MatrixShape, Tensor


class Products:
    def __init__(self, ops: Ops) -> None:
        self._ops = ops
        self._buffers: dict[tuple[int, ...], Matrix] = {}
        self._constants: dict[tuple[int, bool], tuple[Tensor, Matrix]] = {}

    def linear(self, x: Tensor, weight: Tensor) -> Tensor:
        """`x @ weight.T`. A weight that takes no gradient must never change."""
        if self._ops.device == "cpu" and self._ops.is_batch_invariant:
            return _Linear.apply(x, weight, self)
        return paddle.matmul(x, weight, transpose_y=True)

    def times(self, x: Tensor, weight: Tensor, is_transposed: bool) -> Tensor:
        """`x @ weight.T`, or `x @ weight` if transposed, without a gradient."""
        key = (id(weight), is_transposed)
        if key in self._constants:
            return self._ops.linear(x, self._constants[key][1])
        rows = weight.numpy().T if is_transposed else weight.numpy()
        matrix = self._packed(rows)
        if weight.stop_gradient:
            self._constants[key] = (weight, self._buffers.pop(rows.shape))
        return self._ops.linear(x, matrix)

    def outer(self, left: Tensor, right: Tensor) -> Tensor:
        """`left.T @ right`, without a gradient."""
        return self._ops.linear(self._ops.tensor(left.numpy().T), self._packed(right.numpy().T))

    def _packed(self, rows: NDArray[Any]) -> Matrix:
        if rows.shape not in self._buffers:
            self._buffers[rows.shape] = self._ops.new_matrices([MatrixShape("bfloat16", *rows.shape)])[0]
        self._ops.pack(self._buffers[rows.shape], np.ascontiguousarray(rows))
        return self._buffers[rows.shape]


class _Linear(paddle.autograd.PyLayer):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, products: Products) -> Tensor:
        context.operands = (x.detach(), x.stop_gradient, weight, products)
        return products.times(x, weight, False)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, is_input, weight, products = context.operands
        gradient = gradient.contiguous()
        return (
            None if is_input else products.times(gradient, weight, True),
            None if weight.stop_gradient else products.outer(gradient, x),
        )
