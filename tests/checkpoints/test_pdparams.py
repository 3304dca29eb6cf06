import collections
import os
import pickle
import random
import tracemalloc

import ml_dtypes
import numpy as np
import paddle
import pytest

from predictor.checkpoints.pdparams import index_pdparams
from predictor.errors import PredictorError

VALUES = np.random.default_rng(0).normal(size=(6, 10)).astype(np.float32)


def read_pdparams(path):
    return {name: stored.read() for name, stored in index_pdparams(path).items()}


def saved(tmp_path, content, protocol=4):
    path = tmp_path / "model_state.pdparams"
    path.write_bytes(content if isinstance(content, bytes) else pickle.dumps(content, protocol))
    return path


@pytest.mark.parametrize("protocol", [2, 3, 4])
@pytest.mark.parametrize("nested", [False, True])
def test_reads_what_paddle_saved(tmp_path, protocol, nested):
    tensor = paddle.to_tensor(VALUES)
    state = collections.OrderedDict(
        single=tensor,
        half=tensor.astype("float16"),
        brain=tensor.astype("bfloat16"),
        scalar=paddle.to_tensor(3),
        empty=paddle.zeros([0, 2]),
    )
    if nested:  # no longer a state_dict to Paddle, which then saves (name, array) pairs
        state["more"] = {"tensors": [tensor], "rate": 0.5, "step": np.int64(2), "seed": 2**40}
    path = tmp_path / "state.pdparams"
    paddle.save(state, str(path), protocol=protocol)
    arrays = read_pdparams(path)
    assert list(arrays) == ["single", "half", "brain", "scalar", "empty"]
    dtypes = [np.float32, np.float16, ml_dtypes.bfloat16, np.int64, np.float32]
    for (name, array), dtype in zip(arrays.items(), dtypes, strict=True):
        assert array.dtype == dtype
        assert array.shape == tuple(state[name].shape)
        assert np.array_equal(array.astype(np.float32), state[name].astype("float32").numpy())


@pytest.mark.parametrize("module", [b"numpy.core.multiarray", b"numpy._core.multiarray"])
def test_reads_files_of_numpy_1_and_2(tmp_path, module):
    data = pickle.dumps({"w": VALUES}, 3).replace(b"numpy._core.", b"numpy.core.")
    data = data.replace(b"numpy.core.multiarray", module)
    assert np.array_equal(read_pdparams(saved(tmp_path, data))["w"], VALUES)


@pytest.mark.parametrize("protocol", [2, 4])
def test_any_rows_of_any_layout(tmp_path, protocol):
    flat, cube = VALUES.ravel(), VALUES.reshape(3, 4, 5)
    content = {"c": VALUES, "f": VALUES.T, "cube": cube.T, "split@@.0": flat[:27], "split@@.1": flat[27:]}
    parts = {"OriginShape": VALUES.shape, "slices": ["split@@.0", "split@@.1"]}
    index = index_pdparams(saved(tmp_path, content | {"UnpackBigParamInfor@@": {"split": parts}}, protocol))
    expected = {"c": VALUES, "f": VALUES.T, "cube": cube.T, "split": VALUES}
    assert index.keys() == expected.keys()
    for name, values in expected.items():
        for stored, array in [(index[name], values), (index[name].transposed(), values.T)]:
            for start, stop in [(0, None), (1, 3), (2, 99), (2, 2)]:
                rows = stored.read(start, stop)
                assert rows.flags.c_contiguous
                assert np.array_equal(rows, array[start:stop])


def test_reading_a_slice_does_not_load_the_file(tmp_path):
    path = saved(tmp_path, {"w": np.ones((512, 4096), np.float32)})
    tracemalloc.start()
    rows = index_pdparams(path)["w"].transposed().read(8, 24)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert rows.sum() == 16 * 512
    assert peak < path.stat().st_size / 20


class Call:
    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


@pytest.mark.parametrize("protocol", [2, 4])
def test_code_is_refused_and_not_run(tmp_path, protocol):
    path = saved(tmp_path, {"w": Call(os.mkdir, (str(tmp_path / "ran"),))}, protocol)
    with pytest.raises(PredictorError, match=r"mkdir.*could run code"):
        read_pdparams(path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("array", [np.array([1, "a"], object), np.zeros(2, "i4,f4"), np.zeros(2, ">f4")])
def test_only_plain_numbers_are_admitted(tmp_path, array):
    with pytest.raises(PredictorError, match="holds an array of type"):
        read_pdparams(saved(tmp_path, {"w": array}))


def claiming(shape, data):
    function, arguments, _ = VALUES.__reduce__()
    return Call(function, arguments, (1, shape, VALUES.dtype, False, data))


SHARED = bytes(4096)


@pytest.mark.parametrize(
    "content",
    [
        {"w": claiming((2**20, 2**20), b"1234")},
        {"w": claiming((-1, -1), b"1234")},
        {"w": claiming((0, 2**62, 2**62), b"")},
        {str(n): claiming((2**n, 2 ** (10 - n)), SHARED) for n in range(10)},
        b"\x80\x04\x8e" + (2**60).to_bytes(8, "little"),
        b"\x80\x04\x8d" + (2**60).to_bytes(8, "little"),
        [VALUES],
        b"",
        b"<html>",
    ],
    ids=range(9),
)
def test_false_sizes_and_other_files_are_refused(tmp_path, content):
    with pytest.raises(PredictorError, match="truncated, damaged or not a pdparams file"):
        read_pdparams(saved(tmp_path, content))


def test_every_truncation_is_noticed_and_damage_never_crashes(tmp_path):
    data = pickle.dumps({"a": VALUES[0, :2], "b": VALUES[:2, :2]}, 4)
    for length in range(len(data)):
        with pytest.raises(PredictorError):
            read_pdparams(saved(tmp_path, data[:length]))
    rng, refusals = random.Random(0), []
    for _ in range(500):
        damaged = bytearray(data)
        damaged[rng.randrange(len(data))] = rng.choice([rng.randrange(256), rng.choice(data)])
        try:
            read_pdparams(saved(tmp_path, bytes(damaged)))
        except PredictorError as error:
            refusals.append(str(error))
    assert len(refusals) > 250
    assert not any("\n" in refusal for refusal in refusals)


def test_a_file_that_changes_after_it_was_opened(tmp_path):
    path = saved(tmp_path, {"w": VALUES})
    stored = index_pdparams(path)["w"]
    os.truncate(path, 200)
    with pytest.raises(PredictorError, match="cut short"):
        stored.read()
    path.unlink()
    with pytest.raises(PredictorError, match="cannot read"):
        stored.read()
