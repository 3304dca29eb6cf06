"""Records a network as a flat program. What its weights are, and its cache's shape, follow from that."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from predictor.errors import PredictorError
from predictor.graph.rope import Rope
from predictor.graph.weights import Constant, Joined, NormWeight, Vector
from predictor.ops import program as code
from predictor.ops.operands import CacheShape
from predictor.ops.program import Instruction, RmsNorm, Value

TOKENS, SCORED_ROWS = range(2)  # the lists of indices that a language model is called with


class Graph:
    """Each method adds an instruction of predictor/ops/program.py, and returns its value: [rows, width]."""

    def __init__(self) -> None:
        self.instructions: list[Instruction] = []
        self.taps: list[Value] = []
        self._layers: Counter[tuple[int, int, int]] = Counter()  # by KV heads, head size and window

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
        width = max(matrix.modules.values()) if matrix.is_swiglu else matrix.outputs
        _require(not matrix.is_swiglu or not (bias or add), "SwiGLU takes neither `bias` nor `add`")
        _require(
            not add or add.width == width, f"{matrix.name} gives {width} values, and `add` has another width"
        )
        biases = Vector({f"{module}.bias": rows for module, rows in matrix.modules.items()}) if bias else None
        described: Any = matrix._replace(inputs=x.width)
        return self._add(
            code.Linear(width, x, described, _norm(norm, x.width), None, matrix.is_swiglu, add, biases)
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
    ) -> Value:
        """Causal attention, scaled by 1 / sqrt(head_dim). `qkv` is all queries, all keys, then all values.

        The two norms are of each head, before RoPE. With a `window`, a token sees that many, itself included.
        """
        head_dim = 2 * len(rope.frequencies)
        kv_heads, rest = divmod(qkv.width - heads * head_dim, 2 * head_dim)
        _require(
            kv_heads > 0 and not rest, f"`qkv` is not {heads} queries, keys and values of size {head_dim}"
        )
        _require(type(window) is int and window >= 0, "`window` must be a whole number, 0 for none")
        if rope.score_scale != 1 and not query_norm:  # whose weight carries the scale
            raise PredictorError(
                f"config.json sets the RoPE type {rope.kind!r}, which is not supported for this family; "
                "remove that scaling to run with the model's original context"
            )
        shape = (kv_heads, head_dim, window)
        self._layers[shape] += 1
        place = code.Group([*self._layers].index(shape)), self._layers[shape] - 1
        norms = _norm(query_norm, head_dim, rope.score_scale), _norm(key_norm, head_dim)
        frequencies = Constant(rope.frequencies)
        return self._add(code.Attention(heads * head_dim, qkv, frequencies, heads, *place, *norms, window))

    def norm(self, x: Value, norm: NormWeight, size: int | None = None) -> Value:
        """RMSNorm of the row, or of each run of `size` values. Before a product, `linear` is quicker."""
        weights: Any = _norm(norm, x.width)
        return self._add(code.Norm(x.width, x, weights, size or x.width))

    def add(self, x: Value, y: Value | Vector | float) -> Value:
        """x + y. After a product, `linear` is quicker."""
        return self._elementwise(code.ADD, x, y)

    def multiply(self, x: Value, y: Value | Vector | float) -> Value:
        """x * y"""
        return self._elementwise(code.MULTIPLY, x, y)

    def join(self, *parts: Value) -> Value:
        """Side by side."""
        return self._add(code.Join(sum(part.width for part in parts), [*parts]))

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

    @property
    def tables(self) -> list[Joined]:
        """The matrices that rows are looked up in."""
        return [
            table
            for own in self.instructions
            if isinstance(own, code.Embed)
            for table in _described(own, Joined)
        ]

    @property
    def products(self) -> list[Joined]:
        """The others, in the order of use. The last gives the logits."""
        linears = (own for own in self.instructions if isinstance(own, code.Linear))
        return list({matrix.name: matrix for own in linears for matrix in _described(own, Joined)}.values())

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """Every tensor that is read. A tied table is there under both its names."""
        shapes: dict[str, tuple[int, ...]] = {}
        for own in self.instructions:
            for vector in _described(own, Vector):
                shapes |= {name: (length,) for name, length in vector.lengths.items()}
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

    def _elementwise(self, operation: int, x: Value, y: Value | Vector | float) -> Value:
        if isinstance(y, Value):
            _require(x.width == y.width, f"values of {x.width} and {y.width} columns can't be combined")
            return self._add(code.Elementwise(x.width, operation, x, y))
        vector = y if isinstance(y, Vector) else Constant((y,) * x.width)
        length = sum(y.lengths.values()) if isinstance(y, Vector) else x.width
        _require(length == x.width, f"a vector of {length} values can't be combined with rows of {x.width}")
        return self._add(code.Elementwise(x.width, operation, x, vector=vector))

    def _add(self, instruction: Instruction) -> Value:
        self.instructions.append(instruction)
        return Value(len(self.instructions) - 1, instruction.width)


def _norm(norm: NormWeight | None, length: int, scale: float = 1.0) -> RmsNorm | None:
    if norm is None:
        return None
    return RmsNorm(
        Vector({norm.name: length}, scale) if norm.name else Constant((scale,) * length), norm.epsilon
    )


def _described(instruction: Instruction, kind: type) -> Iterator[Any]:
    fields = (field.weight if isinstance(field, RmsNorm) else field for field in instruction)
    return (field for field in fields if isinstance(field, kind))


def _require(holds: bool, mistake: str) -> None:
    """Of a family's file. The config has been checked by now."""
    if not holds:
        raise ValueError(mistake)
