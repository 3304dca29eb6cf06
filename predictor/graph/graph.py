"""Records a network as a flat program. What its weights are, and its cache's shape, follow from that."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from functools import cache, partial
from itertools import groupby
from typing import Any

import numpy as np

from predictor.checkpoints.head_order import HeadOrder
from predictor.graph.rope import Rope
from predictor.graph.splitting import biases_of, record_apart, record_in_order
from predictor.graph.weights import Constant, Joined, NormWeight, Vector, Weights
from predictor.ops import program as code
from predictor.ops.operands import CacheShape, StateShape, round_up
from predictor.ops.program import Instruction, RmsNorm, Value

TOKENS, SCORED_ROWS, POSITIONS = range(3)  # the lists of indices that a language model is called with
MOST_TAPS = 16


class Graph:
    """Each method adds an instruction of predictor/ops/program.py, and returns its value: [rows, width]."""

    def __init__(self) -> None:
        self.instructions: list[Instruction] = []
        self.taps: list[Value] = []
        self._layers: Counter[tuple[int, int, int]] = Counter()  # by KV heads, head size and window
        self.state_shape = StateShape(0, 0)  # of the recurrent layers

    def embed(self, table: Joined, width: int, indices: int = TOKENS) -> Value:
        """The table's row for each token."""
        described: Any = table._replace(inputs=width)
        return self._add(code.Embed(width, described, indices))

    def linear(
        self,
        x: Value,
        matrix: Joined,
        *,
        norm: NormWeight | None = None,
        bias: bool = False,
        add: Value | None = None,
    ) -> Value:
        """`norm(x) @ matrix.T + add`. With `bias`, each of the matrix's modules has a `bias` too."""
        _require(
            isinstance(matrix, Joined), "a matrix is made by `matrix`, `stacked` or `swiglu` of a module"
        )
        width, is_gated = matrix.width, matrix.gate is not None
        _require(not is_gated or not add, "a gated matrix takes no `add`")
        _require(
            not add or add.width == width, f"{matrix.name} gives {width} values, and `add` has another width"
        )
        if norm and norm.bias:
            x, norm = self.norm(x, norm), None
        described: Any = matrix._replace(inputs=x.width)
        own = code.Linear(
            width,
            x,
            described,
            _norm(norm, x.width),
            None,
            matrix.gate,
            add,
            biases_of(matrix) if bias else None,
        )
        if is_gated and bias:
            return record_apart(self._add, own, [[module] for module in matrix.modules])
        return self._add(own)

    def experts(
        self,
        x: Value,
        mlp: Weights,
        count: int,
        chosen: int,
        inner: int,
        *,
        renormalises: bool = True,
        bias: Vector | None = None,
        add: Value | None = None,
    ) -> Value:
        """A mixture of SwiGLU experts, `mlp.experts.0` and so on, routed by a softmax of `mlp.gate`.

        `bias` counts in the choice of experts, and not in their weights.
        """
        logits, stack = self.linear(x, mlp["gate"].matrix(count, keeps_type=True)), mlp["experts"]
        gate_up: Any = stack.experts(count, lambda own: own.swiglu("gate_proj", "up_proj", inner))
        down: Any = stack.experts(count, lambda own: own["down_proj"].matrix(x.width))
        matrices = gate_up._replace(inputs=x.width), down._replace(inputs=inner)
        return self._add(
            code.Experts(x.width, x, logits, chosen, renormalises, bias, inner, *matrices, add=add)
        )

    def attention(
        self,
        qkv: Value,
        heads: int,
        rope: Rope,
        *,
        query_norm: NormWeight | None = None,
        key_norm: NormWeight | None = None,
        window: int = 0,
        scale: float = 0.0,
        soft_cap: float = 0.0,
    ) -> Value:
        """Causal attention. `qkv` is all queries, all keys, then all values.

        The two norms are of each head, before RoPE. With a `window`, a token sees that many, itself included.
        Scores are multiplied by `scale`, or by 1 / sqrt(head_dim), and then held under any `soft_cap`.
        """
        head_dim = 2 * len(rope.frequencies)
        kv_heads, rest = divmod(qkv.width - heads * head_dim, 2 * head_dim)
        _require(
            kv_heads > 0 and not rest, f"`qkv` is not {heads} queries, keys and values of size {head_dim}"
        )
        _require(type(window) is int and window >= 0, "`window` must be a whole number, 0 for none")
        if order := rope.head_order:
            self._reorder(qkv, order, (heads + kv_heads) * head_dim)
        shape = (kv_heads, head_dim, window)
        self._layers[shape] += 1
        place = code.Group([*self._layers].index(shape)), self._layers[shape] - 1
        norms = _norm(query_norm, head_dim, order), _norm(key_norm, head_dim, order)
        short, long = Constant(rope.frequencies), rope.long_frequencies and Constant(rope.long_frequencies)
        variant: Any = (*norms, window, float(scale), float(soft_cap), rope.magnitude, long)
        return self._add(code.Attention(heads * head_dim, qkv, short, heads, *place, *variant))

    def convolution(self, x: Value, weight: Vector, taps: int, silu: bool = False) -> Value:
        """Causal and depthwise. `weight` is stored [channel, tap], with the last tap on the token itself."""
        _require(
            [*weight.lengths.values()] == [x.width * taps] and not weight.orders and 2 <= taps <= MOST_TAPS,
            f"`weight` must be one tensor of 2 to {MOST_TAPS} taps for each of {x.width} channels",
        )
        by_tap = weight._replace(orders=dict.fromkeys(weight.lengths, _transposing(x.width, taps)))
        return self._recurrent(
            code.Convolution(x.width, x, by_tap, taps, silu, code.State(*self.state_shape))
        )

    def delta_rule(
        self,
        qkv: Value,
        beta_alpha: Value,
        decay: Vector,
        dt_bias: Vector,
        key_heads: int,
        key_dim: int,
        value_heads: int,
        value_dim: int,
        is_tiled: bool = False,
    ) -> Value:
        """Gated DeltaNet, up to its norm: `DeltaRule` has the maths. `decay` is -exp(A_log)."""
        width = value_heads * value_dim
        _require(
            (qkv.width, beta_alpha.width, value_heads % key_heads)
            == (2 * key_heads * key_dim + width, 2 * value_heads, 0),
            f"`qkv` and `beta_alpha` are not those of {key_heads} key heads and {value_heads} value heads",
        )
        heads = key_heads, key_dim, is_tiled
        return self._recurrent(
            code.DeltaRule(width, qkv, beta_alpha, decay, dt_bias, *heads, code.State(*self.state_shape))
        )

    def norm(self, x: Value, norm: NormWeight, size: int | None = None) -> Value:
        """Of the row, or of each run of `size` values. Before a product, `linear` is quicker."""
        weights: Any = _norm(norm, x.width)
        bias = Vector({norm.bias: x.width}) if norm.bias else None
        return self._add(code.Norm(x.width, x, weights, size or x.width, bias))

    def gelu(self, x: Value) -> Value:
        """In its tanh form."""
        return self._add(code.Elementwise(x.width, code.GELU, x))

    def silu(self, x: Value) -> Value:
        return self._add(code.Elementwise(x.width, code.SILU, x))

    def sigmoid(self, x: Value) -> Value:
        return self._add(code.Elementwise(x.width, code.SIGMOID, x))

    def tanh(self, x: Value) -> Value:
        return self._add(code.Elementwise(x.width, code.TANH, x))

    def add(self, x: Value, y: Value | Vector | float) -> Value:
        """x + y. After a product, `linear` is quicker."""
        return self._elementwise(code.ADD, x, y)

    def multiply(self, x: Value, y: Value | Vector | float) -> Value:
        """x * y. A value of one column multiplies all of x's."""
        return self._elementwise(code.MULTIPLY, x, y)

    def join(self, *parts: Value) -> Value:
        """Side by side."""
        return self._add(code.Join(sum(part.width for part in parts), [*parts]))

    def columns(self, x: Value, indices: Iterable[int]) -> Value:
        """Any of x's columns, in any order. Runs of neighbours, as in a slice, are quick."""
        chosen = tuple(indices)
        _require(0 <= min(chosen) <= max(chosen) < x.width, f"a value of {x.width} columns lacks one of them")
        return self._add(code.Permute(len(chosen), x, Constant(chosen)))

    def tap(self, x: Value) -> None:
        """Marks the hidden state after a layer, which a draft head may ask for."""
        self.taps.append(x)

    def logits(self, x: Value, table: Joined, *, norm: NormWeight | None = None, bias: bool = False) -> Value:
        """As `linear`, for just the rows whose next token is wanted. It is the last thing to record."""
        return self.linear(self.take(x, SCORED_ROWS), table, norm=norm, bias=bias)

    def require_whole(self, layers: int) -> None:
        """Of a language model."""
        _require(len(self.taps) == layers, "call `tap` once after each layer")
        takes = (own for own in self.instructions if isinstance(own, code.Take))
        _require(any(own.indices == SCORED_ROWS for own in takes), "end with `logits`")

    def input(self, width: int) -> Value:
        """For a draft head: the call's next tensor."""
        return self._add(code.Input(width, sum(isinstance(own, code.Input) for own in self.instructions)))

    def take(self, x: Value, indices: int) -> Value:
        """For a draft head: the rows at one of the call's lists of indices."""
        return self._add(code.Take(x.width, x, indices))

    def top(self, x: Value, count: int, tokens: Vector | Constant | None = None) -> Value:
        """For a draft head: each row's best columns, or their `tokens`, and then their log-softmax."""
        return self._add(code.Top(2 * count, x, tokens))

    def lookup(self, table: Joined, width: int, x: Value) -> Value:
        """For a draft head: as `embed`, of the tokens in x's first column."""
        described: Any = table._replace(inputs=width)
        return self._add(code.Lookup(width, x, described))

    @property
    def tables(self) -> list[Joined]:
        """The matrices that rows are looked up in."""
        return [
            table
            for own in self.instructions
            if isinstance(own, code.Embed | code.Lookup)
            for table in _described(own, Joined)
        ]

    @property
    def products(self) -> list[Joined]:
        """The others, in the order of use. The last gives the logits."""
        linears = (own for own in self.instructions if isinstance(own, code.Linear | code.Experts))
        return list({matrix.name: matrix for own in linears for matrix in _described(own, Joined)}.values())

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """Every tensor that is read. A tied table is there under both its names."""
        shapes: dict[str, tuple[int, ...]] = {}
        for own in self.instructions:
            for vector in _described(own, Vector):
                shapes |= vector.shapes
            for matrix in _described(own, Joined):
                shapes |= {
                    f"{module}.weight": (rows, matrix.inputs) for module, rows in matrix.modules.items()
                }
        return shapes

    def cache_shapes(self, block_size: int, dtype: str) -> list[CacheShape]:
        """One for each group of like layers."""
        return [
            CacheShape(layers, kv_heads, head_dim, block_size, dtype, window)
            for (kv_heads, head_dim, window), layers in self._layers.items()
        ]

    def split(
        self, format_of: Callable[[str], Hashable], orders: Mapping[str, tuple[int, ...]] = {}
    ) -> "Graph":
        """The same network, with a product for each run of a matrix's modules that have one format and order.

        `orders` has the `input_order` of each module whose columns are moved.
        """
        graph, values = Graph(), list[Value]()
        add = partial(record_in_order, graph._add, orders)
        for own in self.instructions:
            own = code.with_values(own, lambda value: values[value.place])
            matrix: Any = own.matrix if isinstance(own, code.Linear) else None
            modules = matrix.modules if matrix else ()
            formats = {module: (format_of(module), orders.get(module)) for module in modules}
            runs = [list(run) for _, run in groupby(formats, formats.get)]
            is_mixed = isinstance(own, code.Linear) and len(runs) > 1
            values.append(record_apart(add, own, runs) if is_mixed else add(own))  # type: ignore[arg-type]
        graph.taps, graph._layers = [values[tap.place] for tap in self.taps], self._layers
        graph.state_shape = self.state_shape
        return graph

    def _reorder(self, qkv: Value, sources: tuple[int, ...], end: int) -> None:
        """Has the product give each head of its first `end` outputs in that order."""
        own: Any = self.instructions[qkv.place]
        if isinstance(own, code.Permute):
            chosen = HeadOrder(sources, end).read(
                lambda *span: np.array(own.columns.values)[slice(*span)], 0, own.width
            )
            self.instructions[qkv.place] = own._replace(columns=Constant(tuple(chosen.tolist())))
            return
        _require(
            isinstance(own, code.Linear) and not own.add,
            "with this RoPE, `qkv` must be a product, or `columns` of a value",
        )
        orders = {}
        for module, rows in own.matrix.modules.items():
            orders[module], end = HeadOrder(sources, end), end - rows
        matrix = own.matrix._replace(orders=orders)
        self.instructions[qkv.place] = own._replace(matrix=matrix, bias=own.bias and biases_of(matrix))

    def _elementwise(self, operation: int, x: Value, y: Value | Vector | float) -> Value:
        if isinstance(y, Value):
            if y.width == 1 < x.width:
                y = self.columns(y, [0] * x.width)
            _require(x.width == y.width, f"values of {x.width} and {y.width} columns can't be combined")
            return self._add(code.Elementwise(x.width, operation, x, y))
        vector = y if isinstance(y, Vector) else Constant((y,) * x.width)
        length = sum(y.lengths.values()) if isinstance(y, Vector) else x.width
        _require(length == x.width, f"a vector of {length} values can't be combined with rows of {x.width}")
        return self._add(code.Elementwise(x.width, operation, x, vector=vector))

    def _recurrent(self, own: code.Convolution | code.DeltaRule) -> Value:
        ends = (round_up(start + size, 16) for start, size in zip(own.state, own.state_shape, strict=True))
        self.state_shape = StateShape(*ends)
        return self._add(own)

    def _add(self, instruction: Instruction) -> Value:
        self.instructions.append(instruction)
        return Value(len(self.instructions) - 1, instruction.width)


@cache
def _transposing(rows: int, columns: int) -> HeadOrder:
    return HeadOrder(tuple(np.arange(rows * columns).reshape(rows, -1).T.ravel().tolist()), rows * columns)


def _norm(norm: NormWeight | None, length: int, order: tuple[int, ...] | None = None) -> RmsNorm | None:
    if norm is None:
        return None
    if not norm.name:
        return RmsNorm(Constant((norm.times,) * length), norm.epsilon)
    orders = {norm.name: HeadOrder(order, length)} if order else {}
    weight = Vector({norm.name: length // norm.repeats}, norm.plus, norm.times, orders, repeats=norm.repeats)
    return RmsNorm(weight, norm.epsilon)


def _described(instruction: Instruction, kind: type) -> Iterator[Any]:
    fields = (field.weight if isinstance(field, RmsNorm) else field for field in instruction)
    return (field for field in fields if isinstance(field, kind))


def _require(holds: bool, mistake: str) -> None:
    """Of a family's file. The config has been checked by now."""
    if not holds:
        raise ValueError(mistake)
