"""However a CPU op is called, it raises or returns. `.ci/sanitize` also sees that it stays in bounds."""

import re
from collections import Counter
from pathlib import Path
from random import Random

import numpy as np
import pytest

from predictor.ops.framework import paddle, run_custom_op, share
from predictor.ops.loading import instruction_sets, load_ops
from tests.ops.operands import linear, packed
from tests.ops.valid_calls import CALLS, SEEDS, any_bytes, op_of

BINDINGS = Path(__file__).parents[2] / "custom_ops/bindings"
REFUSALS = (ValueError, OSError, RuntimeError)
DTYPES = [np.uint8, np.uint16, np.float16, np.int32, np.float32, np.int64, np.float64]
ODD_FLOATS = [np.nan, np.inf, -np.inf, -1, -0.5, 0, 0.5, 1e-45, 2.0**31, 2.0**64, 3e38]


def call(op, arguments):
    def converted(value):
        if isinstance(value, list):
            return [converted(item) for item in value]
        return share(value) if isinstance(value, np.ndarray) else value

    values = [converted(value) for value in arguments.values()]
    if (
        "code" in arguments
    ):  # the first of the operands, held apart so that it is changed as often as they are
        values[:2] = [[values[0], *values[1]]]
    return run_custom_op(f"predictor_{op_of(op)}", *values)


def valid_call(op, random):
    where = {"isa": random.randrange(len(instruction_sets())), "threads": random.choice([1, 1, 1, 2])}
    return CALLS[op](random) | where


def odd_integer(random, value):
    near = [value - 1, value + 1, 2 * value, value + 16, value + 32, -value]
    far = [-(2**31), -1, 0, 2**19, 2**28, 2**28 + 1, 2**30, 2**31 - 1]
    return int(np.clip(random.choice(random.choice([near, far])), -(2**31), 2**31 - 1))


def with_odd_value(random, array):
    array, at = array.copy(), random.randrange(array.size)
    with np.errstate(all="ignore"):
        if array.dtype.kind != "f":
            array.flat[at] = np.int64(odd_integer(random, int(array.flat[at]))).astype(array.dtype)
        else:
            array.flat[at] = random.choice([*ODD_FLOATS, array.flat[at] + 1, array.flat[at] + 0.5])
    return array


def resized(random, array):
    shape, axis = list(array.shape), random.randrange(array.ndim)
    shape[axis] = random.choice([1, shape[axis] + 1, max(1, shape[axis] - 1), 2 * shape[axis]])
    return np.resize(array, shape).copy()


def retyped(random, array):
    return any_bytes(random, random.choice(DTYPES), *array.shape)


def scrambled(random, array):
    return any_bytes(random, array.dtype, *array.shape)


def strided(_, array):
    return share(np.repeat(array, 2, -1))[..., ::2]


def misaligned(_, array):
    moved = np.empty(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    moved[...] = array
    return moved


def without_memory(array):
    tensor = share(array)
    tensor._clear_data()
    return tensor


NEVER_VALID = {
    "none": lambda array: None,
    "uninitialised": lambda array: paddle.Tensor(),
    "without memory": without_memory,
    "empty": lambda array: array[:0].copy(),
    "scalar": lambda array: np.zeros((), array.dtype),
    "another axis": lambda array: array[None],
    "bool": lambda array: np.ones(array.shape, np.bool_),
}


def mutated(random, value):
    if isinstance(value, np.ndarray):
        changes = [*[with_odd_value] * 4, resized, resized, retyped, scrambled, strided, misaligned]
        return random.choice(changes)(random, value)
    if value == []:
        return [odd_integer(random, 0)]
    if isinstance(value, list):
        at = random.randrange(len(value))
        replacement = random.choice([[], [value[at]] * 2, [value[at - 1]], [mutated(random, value[at])]])
        return [*value[:at], *replacement, *value[at + 1 :]]
    return odd_integer(random, value)


def off_by_one(value):
    """Each way to change one size, index or attribute by 1."""
    for step in (-1, 1):
        if isinstance(value, np.ndarray):
            for axis in np.eye(value.ndim, dtype=int):
                yield np.resize(value, value.shape + step * axis).copy()
            for at in range(
                min(value.size, 200 if value.ndim == 1 else 24)
                if value.dtype in (np.int32, np.float64)
                else 0
            ):
                changed = value.copy()
                changed.reshape(-1)[at : at + 1] += step
                yield changed
        elif type(value) is int:
            yield min(value + step, 2**31 - 1)
    for at, item in enumerate(value if isinstance(value, list) else ()):
        yield from ([*value[:at], changed, *value[at + 1 :]] for changed in off_by_one(item))


def outcome(op, arguments):
    try:
        call(op, arguments)
    except REFUSALS:
        return "raised"
    return "returned"


def test_every_op_of_the_library_is_called():
    source = (BINDINGS / "declarations.h").read_text(encoding="utf-8")
    assert {*re.findall(r"BUILD_OP\(OP_NAME\((\w+)\)", source)} == {*map(op_of, CALLS)}


@pytest.mark.no_cover
@pytest.mark.parametrize("op", CALLS)
def test_a_mutated_call_raises_or_returns(op):
    outcomes = Counter()
    for seed in SEEDS:
        random = Random(f"{op} {seed}")
        valid = valid_call(op, random)
        call(op, valid)
        for _ in range(10):
            names = random.sample([*valid], random.choice([1, 1, 2]))
            outcomes[outcome(op, valid | {name: mutated(random, valid[name]) for name in names})] += 1
    assert min(outcomes["returned"], outcomes["raised"]) > len(SEEDS) / 2


@pytest.mark.parametrize("op", CALLS)
def test_a_call_that_is_off_by_one_raises_or_returns(op):
    outcomes = set()
    for seed in SEEDS[::10]:
        valid = valid_call(op, Random(seed))
        for name, value in valid.items():
            outcomes |= {outcome(op, valid | {name: changed}) for changed in off_by_one(value)}
    assert outcomes == {"raised", "returned"}


@pytest.mark.parametrize("fault", NEVER_VALID)
@pytest.mark.parametrize("op", CALLS)
def test_an_unusable_tensor_raises(op, fault):
    valid = valid_call(op, Random(op))
    for name, value in valid.items():
        broken = [NEVER_VALID[fault](value)] if isinstance(value, np.ndarray) else []
        for at, one in enumerate(value) if name == "operands" else ():
            broken.append([*value[:at], NEVER_VALID[fault](one), *value[at + 1 :]])
        for changed in broken:
            with pytest.raises(REFUSALS):
                call(op, valid | {name: changed})


@pytest.mark.parametrize(("name", "value"), [("indices", [1]), ("indices", [-1]), ("isa", 9), ("threads", 0)])
def test_an_attribute_out_of_range_is_named(name, value):
    valid = valid_call("layers", Random(0))
    with pytest.raises(REFUSALS, match=name):
        call("layers", valid | {name: value})


def test_an_array_at_an_odd_address_is_refused_by_the_op_and_copied_by_its_python_face():
    valid = valid_call("linear", Random(0))
    x, *others = valid["operands"]
    x = misaligned(None, x)
    with pytest.raises(REFUSALS, match="an input must be aligned"):
        call("linear", valid | {"operands": [x, *others]})
    from_copy = call("linear", valid | {"operands": [load_ops(1).tensor(x), *others]})
    np.testing.assert_array_equal(from_copy[0].numpy(), call("linear", valid)[0].numpy())


def test_a_million_rows_overflow_nothing():
    ops, x = load_ops(1, "portable"), np.arange(2**20, dtype=np.float32)[:, None]
    matrix = packed(ops, np.array([[2]], np.float32), "float32")
    np.testing.assert_array_equal(linear(ops, x, matrix), 2 * x)
