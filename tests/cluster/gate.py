"""A drafter that holds a worker in the middle of a job, so that tests need no timing."""

import os
import time
from pathlib import Path

from predictor import Drafter

HELD = 1001  # the seed of the requests that it holds


class Gate(Drafter):
    def start(self, request, is_isolated):
        if request.seed == HELD and not Path("open").exists():
            Path(f"held-{os.getpid()}").touch()
            while not Path("open").exists():
                time.sleep(0.02)

    def propose(self, request, limit):
        return request.tokens[-1:]
