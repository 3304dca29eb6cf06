import pytest

from predictor.ops.loading import instruction_sets, load_ops
from tests.ops.avx2_twin import Avx2Interpreter


def pytest_generate_tests(metafunc):
    """Runs a test on each instruction set of this CPU. Without the compiled ops that is an error."""
    if "kernels" in metafunc.fixturenames:
        metafunc.parametrize("kernels", instruction_sets())


@pytest.fixture
def ops(kernels):
    return load_ops(1, kernels)


@pytest.fixture
def twin(request):
    plain = load_ops(1, "plain")
    if "kernels" in request.fixturenames and request.getfixturevalue("kernels") == "avx2":
        plain.interpreter = Avx2Interpreter
    return plain
