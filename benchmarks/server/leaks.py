"""Tells a leak from noise, by the bytes that malloc has handed out and not had back.

Resident memory also moves with fragmentation, by more than a small leak would move it.
"""

import os
import signal
import statistics
import tempfile
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.server.process import ServerProcess, wait_until

MOST_BYTES_A_REQUEST = 16  # malloc's smallest chunk has 32
NOISE = 16 << 10  # bytes between two readings, whatever the run's length: the libraries keep small buffers
MOST_RESIDENT_GROWTH = 32 << 20  # for what does not come from malloc


class Size(NamedTuple):
    heap: int
    resident: int


class WatchedServer(ServerProcess):
    def __init__(self, model, *flags, key=None, env=os.environ):
        self._sizes = tempfile.TemporaryDirectory()
        path = [str(Path(__file__).with_name("heap")), env.get("PYTHONPATH")]
        watching = {
            "PYTHONPATH": os.pathsep.join(filter(None, path)),
            "PYTHONMALLOC": "malloc",  # so that Python's objects count too
            "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0",  # a chunk in that cache counts as in use
            "HEAP_FOLDER": self._sizes.name,
        }
        super().__init__(model, *flags, key=key, env=env | watching)

    def __exit__(self, *error):
        super().__exit__(*error)
        self._sizes.cleanup()

    def sizes(self):
        """Of each process, by its name."""
        return {"HTTP": self._size(psutil.Process(self.process.pid)), "engine": self._size(self.engine)}

    def _size(self, process):
        file = Path(self._sizes.name, str(process.pid))
        file.write_text("")
        process.send_signal(signal.SIGUSR1)
        return Size(int(wait_until(file.read_text)), process.memory_info().rss)


def stays_level(sizes, requests_each):
    """A leak shows between most readings. A buffer that grows to a new high-water mark shows between few."""
    usual = statistics.median(after.heap - before.heap for before, after in pairwise(sizes))
    resident = sizes[-1].resident - sizes[0].resident
    seen = f"a median of {usual / requests_each:.1f} bytes a request; {resident / 2**20:+.1f} MiB resident"
    return usual <= max(
        MOST_BYTES_A_REQUEST * requests_each, NOISE
    ) and resident <= MOST_RESIDENT_GROWTH, seen
