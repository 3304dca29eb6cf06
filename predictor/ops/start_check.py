"""A tiny model on the GPU and on the CPU, before the GPU is trusted with a real one.

It goes through each weight format, each tile of rows, each head size of the attention kernels with both ways
of merging, a tree's path, an adapter, experts, a recurrent layer, a head's choice of tokens and the sampler.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from predictor.errors import PredictorError
from predictor.ops import program as code
from predictor.ops.cuda import summary_of
from predictor.ops.formats import LAYOUTS
from predictor.ops.interface import Ops
from predictor.ops.operands import (
    NOWHERE,
    CacheShape,
    LowRank,
    Matrix,
    MatrixShape,
    Plan,
    Recurrence,
    Sampling,
    Tensor,
    blank_masks,
    level,
)
from predictor.ops.row_settings import RowSettings

HIDDEN, HEADS, RANK = 128, 2, 8
BLOCK_SIZE, TABLE = 64, (2, 0, 1)
CHUNKS = (69, 35, 18, 9, 4, 1)  # one for each tile; all at once they take the widest
DISPLACED = 4  # the chunk of this size is stored one slot further on, as a path of a tree is
ROWS = sum(CHUNKS)


class Case(NamedTuple):
    format: str
    head_dim: int
    tolerance: float  # of a row's error, over its length. The CPU rounds the inputs of integers to 8 bits
    is_varied: bool = False  # with a bias, head norms, a window, an adapter and the small instructions
    inner: int = 1024
    vocabulary: int = 192


CASES = (
    Case("float16", 64, 0.005, is_varied=True),
    Case("int8", 256, 0.06),
    Case("int6", 512, 0.06),
    Case("int4", 128, 0.06, is_varied=True),
    Case("int1", 64, 0.06),
    Case("float32", 34, 1e-4, is_varied=True),
    # Long enough for the product's ring of stages to wrap, and wide enough for its largest blocks.
    Case("bfloat16", 128, 0.03, inner=9216, vocabulary=401 * 64),
)
# One for each kernel that takes only stored blocks. Each runs as a mixture of experts.
BLOCK_CASES = ("Q2_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS")


# The passes of one text through a recurrent layer. A step is its token, or -1 to replay one, and then its
# entry and the places before and after it.
PROMPT = [(0, -1, NOWHERE, 0), *((token, -1, 0, 0) for token in range(1, 20))]
DRAFTED = (
    [*PROMPT[:9], (9, 0, 0, level(0)), (20, -1, level(0), level(1)), (10, 1, level(0), NOWHERE)],
    [(-1, 0, 0, 0), (-1, 1, 0, 0), *PROMPT[11:]],
)


def check_against(gpu: Ops, cpu: Ops) -> None:
    try:
        _compare(gpu, cpu)
    except (
        OSError,
        RuntimeError,
    ) as error:  # a kernel's fault shows in whichever call of Paddle's comes next
        raise _failure(gpu, summary_of(error)) from error


def _compare(gpu: Ops, cpu: Ops) -> None:
    most = max(max(2 * case.inner, case.vocabulary, 4 * case.head_dim) for case in CASES) * HIDDEN
    noise = np.random.default_rng(0).standard_normal(most + 4096, np.float32)
    for case in CASES:
        model = _TinyModel(gpu, case, noise)
        whole, expected = model.logits([ROWS]), _TinyModel(cpu, case, noise).logits([ROWS])
        _require_agreement(
            gpu, f"{case.format} logits", whole, model.logits(CHUNKS), expected, case.tolerance
        )
    for format in BLOCK_CASES:
        whole, few, expected = (
            _mixture(ops, format, noise, rows) for ops, rows in ((gpu, 35), (gpu, 2), (cpu, 35))
        )
        _require_agreement(gpu, f"{format} experts", whole, few, expected, 0.1)
    whole, replayed, expected = (
        _recurrent_rows(ops, noise, passes)
        for ops, passes in ((gpu, [PROMPT]), (gpu, DRAFTED), (cpu, [PROMPT]))
    )
    _require_agreement(gpu, "recurrent layers' rows", whole, replayed, expected, 1e-3)
    for vocabulary in (5000, 5001):
        logits = 2 * noise[: 3 * vocabulary].reshape(3, -1)
        if not np.allclose(_summary(gpu, logits), _summary(cpu, logits), rtol=0, atol=1e-3):
            raise _failure(gpu, "it samples other tokens than the CPU")
        if not np.allclose(_top(gpu, logits), _top(cpu, logits), rtol=0, atol=1e-3):
            raise _failure(gpu, "it drafts other tokens than the CPU")


def _require_agreement(
    gpu: Ops, what: str, whole: NDArray[Any], apart: NDArray[Any], expected: NDArray[Any], tolerance: float
) -> None:
    """`apart` is the first rows of `whole`, from smaller passes."""
    error = np.max(np.linalg.norm(whole - expected, axis=1) / np.linalg.norm(expected, axis=1))
    if not error <= tolerance:
        raise _failure(gpu, f"its {what} are {error:.1%} off the CPU's")
    if apart.tobytes() != whole[: len(apart)].tobytes():
        raise _failure(gpu, f"its {what} change with the row count")


def _mixture(ops: Ops, format: str, noise: NDArray[np.float32], rows: int) -> NDArray[np.float32]:
    """Two experts, which are both chosen."""
    width, layout = 256, LAYOUTS[format]
    gate_up, down = ops.new_matrices(
        [MatrixShape(format, 4 * width, width), MatrixShape(format, 2 * 64, width)]
    )
    for matrix in (gate_up, down):
        size = matrix.outputs, width // layout.block * layout.block_bytes
        blocks = np.random.default_rng(matrix.outputs).integers(256, size=size, dtype=np.uint8)
        blocks[:, 1::2] = blocks[:, 1::2] & 0x83 | 0x14  # so that any float16 among them is about 0.001
        ops.pack_blocks(matrix, blocks)
    mixture = code.Experts(64, code.Value(0, width), code.Value(1, 2), 2, True, None, width, gate_up, down)
    inputs = [ops.tensor(noise[: rows * own].reshape(rows, own)) for own in (width, 2)]
    program = code.Program.of(code.Input(width, 0), code.Input(2, 1), mixture)
    return np.asarray(ops.run(program, code.Call(inputs=inputs))[0].numpy())


def _recurrent_rows(
    ops: Ops, noise: NDArray[np.float32], passes: Sequence[Sequence[tuple[int, int, int, int]]]
) -> NDArray[np.float32]:
    """Of the prompt's tokens. Two value heads share a key head, and have Qwen3.5's size."""
    width, taps = 512, 4
    inputs = [noise[: 21 * own].reshape(21, own) for own in (width, 4)]
    weight, decay = ops.tensor(noise[-taps * width :]), ops.tensor(np.array([-0.1, -1], np.float32))
    convolution = code.Convolution(width, code.Value(0, width), weight, taps, True, code.State(0, 0))
    state = code.State(*convolution.state_shape)
    delta = code.DeltaRule(256, code.Value(2, width), code.Value(1, 4), decay, decay, 1, 128, False, state)
    program = code.Program.of(code.Input(width, 0), code.Input(4, 1), convolution, delta)
    frames = ops.new_states(1, state.frame + delta.state_shape.frame)
    log, out = ops.new_states(2, state.entry + delta.state_shape.entry), np.empty((21, 256), np.float32)
    for steps in passes:
        tokens = [step[0] for step in steps if step[0] >= 0]
        rows = [(0, tokens.index(token) if token >= 0 else -1, *rest) for token, *rest in steps]
        recurrence = Recurrence(frames, log, ops.tensor(np.array(rows, np.int32)))
        call = code.Call(inputs=[ops.tensor(own[tokens]) for own in inputs], recurrence=recurrence)
        out[tokens] = ops.run(program, call)[0].numpy()
    return out[: len(PROMPT)]


def _top(ops: Ops, logits: NDArray[np.float32]) -> Any:
    width = logits.shape[1]
    program = code.Program.of(code.Input(width, 0), code.Top(8, code.Value(0, width)))
    return ops.run(program, code.Call(inputs=[ops.tensor(logits)]))[0].numpy()


def _failure(gpu: Ops, symptom: str) -> PredictorError:
    return PredictorError(
        f"{gpu.name} failed the check at start: {symptom}; report it with the file that "
        "benchmarks/cuda/prove.py writes, and meanwhile use device cpu"
    )


class _TinyModel:
    def __init__(self, ops: Ops, case: Case, noise: NDArray[np.float32]) -> None:
        self._ops, self._noise, self._taken = ops, noise, 0
        format, head_dim = case.format, case.head_dim
        working_type = "float32" if format == "float32" else "float16"
        self._cache_shape = CacheShape(1, 1, head_dim, BLOCK_SIZE, working_type)
        self._instructions: list[code.Instruction] = []
        table, norm = self._matrix(format, case.vocabulary, HIDDEN), self._norm(HIDDEN)
        x = self._add(code.Embed(HIDDEN, table, 0))
        qkv = code.Linear(
            (HEADS + 2) * head_dim, x, self._matrix(format, (HEADS + 2) * head_dim, HIDDEN), norm
        )
        out = self._matrix(format, HIDDEN, HEADS * head_dim)
        gate_up, down = self._matrix(format, 2 * case.inner, HIDDEN), self._matrix(format, HIDDEN, case.inner)
        adapter = None
        variant: tuple[Any, ...] = ()
        if case.is_varied:
            adapter = LowRank(
                self._matrix(working_type, RANK, HIDDEN), self._matrix(working_type, 2 * case.inner, RANK)
            )
            qkv = qkv._replace(bias=self._vector(qkv.width))
            variant = (self._norm(head_dim), self._norm(head_dim), 70, 0.1, 3.0, 1.1)
        frequencies = ops.tensor(np.geomspace(1, 1e-3, head_dim // 2, dtype=np.float32))
        mixed = self._add(
            code.Attention(out.inputs, self._add(qkv), frequencies, HEADS, code.Group(0), 0, *variant)
        )
        x = self._add(code.Linear(HIDDEN, mixed, out, add=x))
        inner = self._add(code.Linear(case.inner, x, gate_up, norm, adapter, code.SILU))
        x = self._add(code.Linear(HIDDEN, inner, down, add=x))
        if case.is_varied:
            normed = self._add(code.Norm(HIDDEN, self._add(code.Join(HIDDEN, [x])), norm, HIDDEN // 2))
            x = self._add(code.Elementwise(HIDDEN, code.ADD, x, normed))
        self._add(code.Linear(case.vocabulary, x, table, norm))

    def _add(self, instruction: code.Instruction) -> code.Value:
        self._instructions.append(instruction)
        return code.Value(len(self._instructions) - 1, instruction.width)

    def _norm(self, length: int) -> code.RmsNorm:
        return code.RmsNorm(self._vector(length), 1e-5)

    def _normal(self, count: int) -> NDArray[np.float32]:
        self._taken += 101
        return self._noise[self._taken : self._taken + count]

    def _vector(self, length: int) -> Tensor:
        return self._ops.tensor(1 + self._normal(length) / np.float32(8))

    def _matrix(self, format: str, outputs: int, inputs: int) -> Matrix:
        (matrix,) = self._ops.new_matrices([MatrixShape(format, outputs, inputs)])
        self._ops.pack(matrix, self._normal(outputs * inputs).reshape(outputs, -1) / np.float32(inputs**0.5))
        return matrix

    def logits(self, chunks: Sequence[int]) -> NDArray[np.float32]:
        ops, start, pieces = self._ops, 0, []
        program, cache = code.Program.of(*self._instructions), ops.new_cache(self._cache_shape, len(TABLE))

        def indices(values: Any) -> Tensor:
            return ops.tensor(np.array(values, np.int32))

        for count in chunks:
            positions, is_displaced = range(start, start + count), count == DISPLACED
            rows = [
                (0, at, at + 1, start, 0, at + 1 - start) if is_displaced else (0, at, at, at + 1, 0, 0)
                for at in positions
            ]
            plan = Plan(indices(rows), indices([TABLE]), indices([at + 1 for at in positions]))
            pieces.append(ops.run(program, code.Call([positions], (), plan, [cache]))[0].numpy())
            if is_displaced:
                ops.move_slots(cache, [(_cache_slot(at + 1), _cache_slot(at)) for at in positions])
            start += count
        return np.concatenate(pieces)


def _cache_slot(slot: int) -> int:
    return TABLE[slot // BLOCK_SIZE] * BLOCK_SIZE + slot % BLOCK_SIZE


def _summary(ops: Ops, logits: NDArray[np.float32]) -> Any:
    settings = [
        RowSettings(0, 0, 1, 0, 1, 0, 0, 0, 0),
        RowSettings(0.7, 0, 0.5, 0, 1, 0, 0, 1, 2),
        RowSettings(1, 40, 1, 0.01, 1.3, 0.2, 0, 3, 4, output_count=2500, banned_count=9),
    ]
    lines, tokens = ops.tensor(np.array(settings, np.float64)), ops.tensor(np.arange(2500, dtype=np.int32))
    biases, masks = ops.tensor(np.zeros(1)), ops.tensor(blank_masks(logits.shape[1]))
    return ops.sample(Sampling(ops.tensor(logits), lines, tokens, biases, masks, 3, 0)).numpy()
