import os
import signal

import pytest
from safetensors.numpy import load_file, save_file

from tests.heads import train
from tests.tiny_model import write_tiny_model

SHARE_FIXTURES = ("cuda", "cluster")  # folders whose session fixtures are too slow to make in each process


def pytest_configure():
    # A shell starts a background job with SIGINT ignored, and the processes under test would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Under `-n 2 --dist loadgroup`, tests that share fixtures stay in one process."""
    for item in items:
        folder = item.path.parent.name
        item.add_marker(
            pytest.mark.xdist_group(folder if folder in SHARE_FIXTURES else f"{folder}-{item.path.stem}")
        )


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """.ci/run installs llama.cpp, so in CI a test that is skipped for want of it has failed."""
    report = yield
    if report.skipped and os.environ.get("CI") == "true" and "llama.cpp" in str(report.longrepr):
        report.outcome = "failed"
    return report


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def head_target(tmp_path_factory):
    """A tiny model with weak attention, whose text is regular enough to learn in a second."""
    path = write_tiny_model(tmp_path_factory.mktemp("head_target"), num_hidden_layers=4) / "model.safetensors"
    weights = {name: array * 0.1 if "o_proj" in name else array for name, array in load_file(path).items()}
    save_file(weights | {"lm_head.weight": weights["lm_head.weight"] * 3}, path, metadata={"format": "pt"})
    return path.parent


@pytest.fixture(scope="session")
def trained_head(head_target, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained") / "head"
    assert train(head_target, folder, "--answers", 100, "--steps", 100) == 0
    return folder
