"""An engine in a process of its own, which is stopped whenever it is not being asked something."""

import contextlib
import importlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent


class NotRunError(Exception):
    """Why an engine gave no figure, in one line."""


class Worker:
    def __init__(self, python: str, module: str, setup: dict[str, Any]) -> None:
        threads = str(setup["threads"])
        environment = os.environ | {"OPENVINO_TELEMETRY_OPTOUT": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
        environment |= {"OMP_NUM_THREADS": threads, "MKL_NUM_THREADS": threads, "OPENBLAS_NUM_THREADS": "1"}
        with contextlib.ExitStack() as stack:
            self._log = stack.enter_context(tempfile.TemporaryFile())
            try:
                self._process = subprocess.Popen(
                    [python, "-m", "benchmarks.worker", module],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=self._log,
                    cwd=ROOT,
                    env=environment,
                )
            except OSError as error:
                raise NotRunError(f"cannot start {python}: {error.strerror}") from None
            stack.enter_context(self._process)
            stack.callback(self._process.kill)
            self.about: dict[str, Any] = self.call("load", **setup)
            self.close = stack.pop_all().close

    def call(self, method: str, **arguments: Any) -> Any:
        """Thread pools spin for a while after their work, so a waiting engine is held by SIGSTOP."""
        process = self._process
        assert process.stdin is not None
        assert process.stdout is not None
        process.send_signal(signal.SIGCONT)
        with contextlib.suppress(BrokenPipeError):
            message = json.dumps([method, arguments]).encode() + b"\n"
            while message:  # unbuffered, so that closing the pipe of a dead worker has nothing to flush
                message = message[os.write(process.stdin.fileno(), message) :]
        line = process.stdout.readline()
        if not line:
            self._log.seek(0)
            last = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise NotRunError(f"its process ended with code {process.wait()}: {last:.200}")
        process.send_signal(signal.SIGSTOP)
        reply = json.loads(line)
        if "error" in reply:
            raise NotRunError(reply["error"])
        return reply["result"]


def serve(module: str) -> None:
    """Answers one JSON line with another. Whatever the engine prints goes to standard error."""
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    engine: Any = None
    for line in sys.stdin:
        method, arguments = json.loads(line)
        try:
            if method == "load":
                engine = importlib.import_module(module).Engine(**arguments)
                reply = {"result": engine.about}
            else:
                reply = {"result": getattr(engine, method)(**arguments)}
        except Exception as error:
            traceback.print_exc()
            reply = {"error": f"{type(error).__name__}: {' '.join(str(error).split()):.300}"}
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    serve(sys.argv[1])
