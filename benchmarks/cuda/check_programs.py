"""Random programs of every instruction, in orders that no model has, against numpy.

They reach each way in which a back end hands a result on, or shares its buffers.
"""

import numpy as np

from benchmarks.cuda.check_attention import Attention
from benchmarks.cuda.check_experts import Mixture
from benchmarks.cuda.check_products import EPSILON, normal, product, random_matrix, rms_norm, silu, swiglu
from predictor.ops import program as code
from predictor.state.batch import flatten
from predictor.state.draft import Draft

WIDTH, HEADS = 48, 2
FUNCTIONS = {
    code.SILU: silu,
    code.GELU: lambda x: x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))),
    code.SIGMOID: lambda x: 1 / (1 + np.exp(-x)),
    code.TANH: np.tanh,
}


class RandomProgram:
    """Each step records an instruction or a few, and works out their values."""

    def __init__(self, ops, seed, format):
        self._ops, self._random, self._format = ops, np.random.default_rng(seed), format
        dtype = "float32" if format == "float32" else "float16"
        self._groups = [
            Attention(ops, dtype, HEADS, kv_heads, size, 16, 32) for kv_heads, size in ((1, 24), (2, 8))
        ]
        self._frequencies = [ops.tensor(group.frequencies) for group in self._groups]
        feeds = [self._groups[0].feed(0, 0, 5), self._groups[0].feed(1, 0, 1, Draft([0, 0, 0], [-1, -1, 1]))]
        self._plan, self._rows = flatten(feeds, ops).plan, 9
        self._instructions, self._expected, self._indices = [], [], []
        self._input = self._normal(self._rows, WIDTH)
        self._values = [self._add(code.Input(WIDTH, 0), self._input)]  # those of WIDTH
        steps = [
            self._embed,
            self._take,
            self._norm,
            self._elementwise,
            self._join,
            self._function,
            self._permute,
            self._experts,
            *[self._linear, self._mlp, self._attend] * 2,
        ]
        for step in self._random.choice(steps, 8):
            self._values.append(step())

    def results(self):
        """Ours and numpy's, for the result and for a value from the middle."""
        outputs = self._values[-1], self._values[4]
        caches = [group.cache for group in self._groups]
        call = code.Call(self._indices, [self._ops.tensor(self._input)], self._plan, caches)
        ours = self._ops.run(code.Program(self._instructions, *outputs), call)
        return [(own.numpy(), self._of(value)) for own, value in zip(ours, outputs, strict=True)]

    def _embed(self):
        table, tokens = self._matrix(20, WIDTH), self._random.integers(20, size=self._rows).tolist()
        self._indices.append(tokens)
        rows = self._add(
            code.Embed(WIDTH, table, len(self._indices) - 1), self._ops.embed(tokens, table).numpy()
        )
        x = self._any()
        return self._add(code.Elementwise(WIDTH, code.ADD, x, rows), self._of(x) + self._of(rows))

    def _take(self):
        x, rows = self._any(), self._random.permutation(self._rows) if self._coin() else np.arange(self._rows)
        self._indices.append(rows.tolist())
        return self._add(code.Take(WIDTH, x, len(self._indices) - 1), self._of(x)[rows])

    def _elementwise(self):
        x, vector, is_sum = self._any(), self._weight(WIDTH), self._coin()
        instruction = code.Elementwise(
            WIDTH, code.ADD if is_sum else code.MULTIPLY, x, vector=self._ops.tensor(vector)
        )
        return self._add(instruction, self._of(x) + vector if is_sum else self._of(x) * vector)

    def _norm(self):
        x, weight = self._linear(), self._weight(WIDTH)
        norm = code.RmsNorm(self._ops.tensor(weight), EPSILON)
        if self._coin():
            return self._add(code.Norm(WIDTH, x, norm, WIDTH), rms_norm(self._of(x), weight))
        bias, centred = self._weight(WIDTH), self._of(x) - self._of(x).mean(1, keepdims=True)
        return self._add(
            code.Norm(WIDTH, x, norm, WIDTH, self._ops.tensor(bias)), rms_norm(centred, weight) + bias
        )

    def _function(self):
        x, function = self._any(), self._random.choice([*FUNCTIONS]).item()
        return self._add(code.Elementwise(WIDTH, function, x), FUNCTIONS[function](self._of(x)))

    def _permute(self):
        x, columns = self._linear(9), self._random.integers(9, size=WIDTH)
        return self._add(
            code.Permute(WIDTH, x, self._ops.tensor(columns.astype(np.float32))), self._of(x)[:, columns]
        )

    def _experts(self):
        """Routed by the input, which has no rounding that could change the choice."""
        x, add, columns = self._any(), self._any(), self._random.permutation(WIDTH)[:5]
        picked = self._ops.tensor(columns.astype(np.float32))
        logits = self._add(code.Permute(5, self._values[0], picked), self._input[:, columns])
        mixture = Mixture(self._ops, int(self._random.integers(2**31)), self._format, 5, 2, WIDTH, 20)
        return self._add(
            mixture.instruction(x, logits, add),
            mixture.reference(self._of(x), self._of(logits)) + self._of(add),
        )

    def _join(self):
        parts, weight = [self._any(), self._linear(7), self._linear(5)], self._weight(WIDTH + 12)
        x = self._add(code.Join(len(weight), parts), np.concatenate([*map(self._of, parts)], 1))
        normed = rms_norm(self._of(x).reshape(self._rows, -1, 20), weight.reshape(-1, 20)).reshape(
            self._rows, -1
        )
        norm = code.RmsNorm(self._ops.tensor(weight), EPSILON)
        return self._linear(x=self._add(code.Norm(x.width, x, norm, 20), normed))

    def _linear(self, width=WIDTH, x=None, is_swiglu=False):
        x = x or self._any()
        matrix, given, norm = self._matrix(width * (1 + is_swiglu), x.width), self._of(x), None
        if self._coin():
            weight = self._weight(x.width)
            given, norm = rms_norm(given, weight), code.RmsNorm(self._ops.tensor(weight), EPSILON)
        out = product(self._ops, given, matrix)
        if is_swiglu:
            gate = code.SILU if self._coin() else code.GELU
            return self._add(code.Linear(width, x, matrix, norm, gate=gate), swiglu(out, FUNCTIONS[gate]))
        add = self._any() if width == WIDTH and self._coin() else None
        bias = self._weight(width) if self._coin() else None
        out = out + (self._of(add) if add else 0) + (0 if bias is None else bias)
        bias = None if bias is None else self._ops.tensor(bias)
        return self._add(code.Linear(width, x, matrix, norm, add=add, bias=bias), out)

    def _mlp(self):
        return self._finish(self._linear(self._random.choice([WIDTH, 32]).item(), is_swiglu=True))

    def _attend(self):
        number, layer, window = (self._random.choice(own).item() for own in ([0, 1], [0, 1], [0, 3]))
        group = self._groups[number]
        qkv = self._linear(group.width)
        if self._random.random() < 0.3:  # so that attention does not follow its product
            self._values.append(self._take())
        out = group.reference(self._of(qkv), self._plan, window)
        operands = (qkv, self._frequencies[number], HEADS, code.Group(number), layer)
        return self._finish(self._add(code.Attention(out.shape[1], *operands, window=window), out))

    def _finish(self, x):
        """A product reads it, and perhaps others too."""
        if x.width == WIDTH and self._coin():
            self._values.append(x)
        return self._linear(x=x)

    def _add(self, instruction, expected):
        self._instructions.append(instruction)
        self._expected.append(expected.astype(np.float32))
        return code.Value(len(self._instructions) - 1, instruction.width)

    def _of(self, value):
        return self._expected[value.place]

    def _any(self):
        return self._values[-1 if self._coin() else self._random.integers(len(self._values))]

    def _coin(self):
        return self._random.random() < 0.5

    def _normal(self, *shape):
        return normal(self._random.integers(2**31), *shape)

    def _weight(self, length):
        return 1 + self._normal(length) / 4

    def _matrix(self, outputs, inputs):
        return random_matrix(self._ops, self._random.integers(2**31), self._format, outputs, inputs)


def require_agreement(ops, seed, format, tolerance):
    for ours, expected in RandomProgram(ops, seed, format).results():
        error = np.linalg.norm(ours - expected) / np.linalg.norm(expected)
        assert error < tolerance, f"program {seed} in {format} is {error:.2g} off"


def check_random_programs(ops):
    for seed in range(24):
        require_agreement(ops, seed, *(("float16", 5e-3) if seed % 2 else ("float32", 1e-4)))
