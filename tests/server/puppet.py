"""A drafter that a test steers by a prompt's first word, and by files in PUPPET_FOLDER."""

import os
import time
from pathlib import Path

from predictor import Drafter


def wait_for(name):
    while not Path(os.environ["PUPPET_FOLDER"], name).exists():
        time.sleep(0.005)


class Puppet(Drafter):
    def __init__(self):
        wait_for("load")
        self._leaked = []

    def start(self, request, is_isolated):
        if request.tokens[:4] == list(b"drip"):
            self._leaked.append(bytearray(512))

    def propose(self, request, limit):
        order = bytes(request.tokens[:4]) if max(request.tokens[:4]) < 256 else b""
        if order == b"boom" and request.output_length == 3:
            raise RuntimeError("the puppet broke")
        if order == b"hold" and request.output_length == 3:  # the engine stays in this step
            Path(os.environ["PUPPET_FOLDER"], "holding").touch()
            wait_for("go")
        if order == b"slow":
            time.sleep(0.02)
        return []

    def save(self):
        Path(os.environ["PUPPET_FOLDER"], "saved").touch()
