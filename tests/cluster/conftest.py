import contextlib
import ipaddress
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

import psutil
import pytest

from tests.cli.conftest import answer_file, command, folder  # noqa: F401

HERE = Path(__file__).parent
needs_ray = pytest.mark.skipif(sys.version_info < (3, 11), reason="the ray extra needs Python 3.11")
CLUSTER = """
import json, os, sys
from predictor.cluster.connection import connected
with connected(None, 2, "ray"):
    import ray
    access = {name: value for name, value in os.environ.items() if name.startswith("RAY_AUTH")}
    print(json.dumps([ray.get_runtime_context().gcs_address, access]), flush=True)
    sys.stdin.read()
"""


def wait_for(condition, process=None):
    deadline = time.monotonic() + 300  # only so that a failure ends
    while not (result := condition()):
        assert process is None or process.poll() is None, process.communicate()[1]
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return result


class Runs:
    """Starts Python processes, and knows all their descendants by a mark in the environment."""

    def __init__(self):
        self.temp = Path(tempfile.mkdtemp(prefix="t", dir="/tmp"))  # short, for Ray's socket paths
        self._log = self.temp / "sockets.log"
        self._mark = uuid.uuid4().hex
        self._started = []

    def start(self, *words, **environment):
        paths = [str(HERE / "site"), *filter(None, [os.environ.get("PYTHONPATH")])]
        environment |= {
            "PYTHONPATH": os.pathsep.join(paths),
            "SOCKET_LOG": str(self._log),
            "TMPDIR": str(self.temp),
            "TEST_MARK": self._mark,
            "SPT_NOENV": "1",  # or Ray's process titles would overwrite the mark
        }
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        line = [sys.executable, *map(str, words)]
        self._started.append(subprocess.Popen(line, env=os.environ | environment, text=True, **pipes))
        return self._started[-1]

    def processes(self):
        everyone = psutil.process_iter(["environ", "cmdline"])
        return [one for one in everyone if (one.info["environ"] or {}).get("TEST_MARK") == self._mark]

    def assert_loopback_only(self):
        """The log has what Python code tried, and the open sockets show what C++ code did."""
        hosts = set()
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                assert "dashboard.py" not in " ".join(process.cmdline())
                hosts |= {
                    end.ip for one in process.net_connections() for end in (one.laddr, one.raddr) if end
                }
        assert hosts
        assert all(ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback for host in hosts), hosts
        assert set(self._log.read_text().splitlines()) == {"loopback"}

    def assert_nothing_is_left(self):
        wait_for(lambda: not self.processes())
        assert not [*self.temp.glob("predictor-*"), *self.temp.glob("ray*")]

    def close(self):
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        for process in self._started:
            with process:
                process.kill()
        shutil.rmtree(self.temp, ignore_errors=True)


@pytest.fixture
def runs(folder):  # noqa: F811
    shutil.copy(HERE / "gate.py", folder)
    with contextlib.closing(Runs()) as runs:
        yield runs


@pytest.fixture(scope="session")
def cluster():
    """A running cluster with two CPUs: its address, and the environment that gives access to it."""
    with contextlib.closing(Runs()) as own:
        process = own.start("-c", CLUSTER)
        line = process.stdout.readline()
        assert line, process.communicate()[1]
        yield json.loads(line)
        process.communicate()
