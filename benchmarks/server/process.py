"""A real server in a process of its own, on a free loopback port."""

import http.client
import json
import re
import subprocess
import sys
import tempfile
import time
from contextlib import closing, suppress
from pathlib import Path

import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

PATIENCE = 300  # seconds; only a fault makes anything take this long


def wait_until(condition):
    """The condition's first true value."""
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {PATIENCE} s in vain")
        time.sleep(0.02)
    return value


def events_of(stream):
    """The JSON objects of a stream's bytes."""
    return [json.loads(line[6:]) for line in stream.splitlines() if line.startswith(b"data: {")]


class ServerProcess:
    def __init__(self, model, *flags, key=None, env=None):
        """`key` is sent with each request."""
        self._key = key
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "log")
        command = [sys.executable, "-m", "predictor", "serve", "--model_name_or_path", model, "--port", 0]
        with self._log.open("w") as log:
            self.process = subprocess.Popen([*map(str, [*command, *flags])], stdout=log, stderr=log, env=env)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()  # a killed process would not save its coverage
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(10)
        self.process.kill()
        self.process.wait()
        self._folder.cleanup()

    def ready(self):
        def address():
            if self.process.poll() is not None:
                raise RuntimeError(f"the server ended: {self.log}")
            return re.search(r"Listening on (http://127\.0\.0\.1:(\d+))\n", self.log)

        found = wait_until(address)
        self.url, self.port = found[1], int(found[2])
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=self._key or "none", max_retries=0)
        return self

    @property
    def log(self):
        return self._log.read_text(encoding="utf-8")

    @property
    def engine(self):
        (child,) = psutil.Process(self.process.pid).children()
        return child

    def connect(self):
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)

    def send(self, path, body=None, headers=None, connection=None):
        """Returns the connection, with the reply unread. A body that is not bytes is sent as JSON."""
        connection = connection or self.connect()
        if headers is None:
            headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, data, headers)
        return connection

    def fetch(self, path, body=None, headers=None):
        """The response, with its bytes as `data`."""
        with closing(self.send(path, body, headers)) as connection:
            response = connection.getresponse()
            response.data = response.read()
        return response

    def json(self, path, body=None):
        """The reply to a request that must succeed: for a stream, its events."""
        response = self.fetch(path, body)
        if response.status != 200:
            raise RuntimeError(f"{path} answered {response.status}: {response.data!r}")
        return events_of(response.data) if body and body.get("stream") else json.loads(response.data)

    def metrics(self):
        """By name, without the prefix, and with any label's value after a colon."""
        families = text_string_to_metric_families(self.fetch("/metrics").data.decode())
        return {
            ":".join([sample.name.removeprefix("predictor_"), *sample.labels.values()]): sample.value
            for family in families
            for sample in family.samples
        }

    def settled(self):
        """The metrics, once no request runs or waits."""

        def idle():
            metrics = self.metrics()
            return not (metrics["requests_running"] or metrics["requests_waiting"]) and metrics

        return wait_until(idle)
