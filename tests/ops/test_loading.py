import json
import sys

import pytest

from predictor import PredictorError
from predictor.ops.framework import import_paddle, paddle
from predictor.ops.loading import LIBRARY, instruction_sets, load_ops

THIS_PADDLE = {"version": 1, "paddle": paddle.__version__}
FAULTS = {
    "never built": (None, None),
    "no compiler here": ({"version": 1, "error": "no compiler here"}, None),
    "built for Paddle 2.6.0": ({"version": 1, "paddle": "2.6.0"}, b"never opened"),
    "does not load": (THIS_PADDLE, b"not a library"),
    "cut short": (THIS_PADDLE, 100_000),
    "cpu_ops.so was not built": (THIS_PADDLE, None),
}


@pytest.fixture(autouse=True)
def _default_environment(monkeypatch):
    monkeypatch.delenv("PREDICTOR_KERNELS", raising=False)
    monkeypatch.delenv("PREDICTOR_REQUIRE_OPS", raising=False)


@pytest.fixture(params=FAULTS)
def broken(request, tmp_path):
    record, content = FAULTS[request.param]
    if record:
        (tmp_path / "build_info.json").write_text(json.dumps(record))
    if isinstance(content, int):
        content = LIBRARY.read_bytes()[:content]
    if content:
        (tmp_path / "cpu_ops.so").write_bytes(content)
    return tmp_path / "cpu_ops.so", request.param


def test_the_compiled_ops_are_built_and_the_fastest_are_chosen(caplog):
    ops = load_ops()
    assert ops.is_batch_invariant
    assert (instruction_sets()[0], instruction_sets()[-1]) == ("portable", ops.name)
    assert not caplog.records


def test_the_twins_take_over_with_one_warning(broken, caplog):
    library, cause = broken
    assert not load_ops(1, library=library).is_batch_invariant
    (message,) = caplog.messages
    assert all(part in message for part in (cause, "slower", "pip install"))
    assert "\n" not in message


@pytest.mark.parametrize("variable", [("PREDICTOR_REQUIRE_OPS", "1"), ("PREDICTOR_KERNELS", "portable")])
def test_required_ops_do_not_fall_back(broken, monkeypatch, variable):
    monkeypatch.setenv(*variable)
    with pytest.raises(PredictorError, match=f"required.*{broken[1]}.*pip install"):
        load_ops(1, library=broken[0])


def test_the_environment_picks_the_kernels(monkeypatch, caplog):
    for name in (*instruction_sets(), "plain"):
        monkeypatch.setenv("PREDICTOR_KERNELS", name)
        assert load_ops(1).name.split()[0] == name
    assert not caplog.records
    monkeypatch.setenv("PREDICTOR_KERNELS", "mmx")
    with pytest.raises(PredictorError, match=r"'mmx'.*use portable"):
        load_ops(1)


def test_without_paddle_one_line_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "paddle", None)
    with pytest.raises(PredictorError, match=r"^Paddle is not installed.*pip install 'paddlepaddle.*$"):
        import_paddle()
