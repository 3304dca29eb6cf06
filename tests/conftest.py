import gc
import os
import signal
import sys
from pathlib import Path

import pytest
from safetensors.numpy import load_file, save_file

from tests.heads import train
from tests.tiny_model import write_tiny_model

SHARE_FIXTURES = ("clients", "cluster", "cuda", "server")  # folders whose servers and builds are made once
SLOW_MARKS = {"cuda", "real_model"}


def pytest_configure():
    # A shell starts a background job with SIGINT ignored, and the processes under test would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes():
    for pool in ("OMP", "OPENBLAS"):  # each core has a worker, so more threads would only spin
        os.environ.setdefault(f"{pool}_NUM_THREADS", "1")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    """Tests that share fixtures run one after another, in one process."""
    from xdist.scheduler import LoadFileScheduling

    class Scheduling(LoadFileScheduling):
        def _split_scope(self, nodeid):
            file = super()._split_scope(nodeid)
            return folder if (folder := Path(file).parent.name) in SHARE_FIXTURES else file

    return Scheduling(config, log)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The imports make a million objects that stay, which the garbage collector would go through often."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if SLOW_MARKS & {mark.name for mark in item.iter_markers()}:
            item.add_marker(pytest.mark.slow)


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem):
    """A worker has several tracers of coverage. pytest-cov pauses its own, which only wakes the next."""
    if not pyfuncitem.get_closest_marker("no_cover"):
        return (yield)
    tracer = sys.gettrace()
    sys.settrace(None)
    try:
        return (yield)
    finally:
        sys.settrace(tracer)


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
