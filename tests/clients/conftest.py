import pytest

from benchmarks.server.process import ServerProcess
from tests.chat import parrot


@pytest.fixture(scope="package")
def model(tmp_path_factory):
    return parrot.write_family(tmp_path_factory.mktemp("qwen3"), "qwen3")


@pytest.fixture(scope="package")
def server(model):
    """It says what a message dictates, if the grammar lets it."""
    flags = ("--num_threads", 1, "--speculate_verify_strategy", f"{parrot.__file__}:Parrot")
    with ServerProcess(model, *flags) as process:
        yield process.ready()
