"""The cores and memory that this process may really use."""

import contextlib
import math
import mmap
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from predictor.errors import PredictorError

HUGE_PAGE = 2 << 20


def _words(path: Path) -> list[str]:
    try:
        return path.read_text(encoding="utf-8").split()
    except OSError:
        return []


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """The process's cgroup folders and their ancestors, in both versions; any of them may set a limit."""
    for line in _words(root / "proc/self/cgroup"):
        _, controllers, path = [*line.split(":", 2), "", ""][:3]
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            for folder in (own, *own.parents):
                yield root / "sys/fs/cgroup" / controllers / folder


def usable_cores(root: Path = Path("/")) -> int:
    """Physical cores within the affinity mask and the CPU quota. A second thread on a core gains nothing."""
    cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    topology = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    cores = len({tuple(_words(root / topology.format(cpu))) or cpu for cpu in cpus})
    for group in _control_groups(root, "cpu"):
        quota = _words(group / "cpu.max") or [
            *_words(group / "cpu.cfs_quota_us"),
            *_words(group / "cpu.cfs_period_us"),
        ]
        if len(quota) == 2 and quota[0].isdigit():
            cores = min(cores, max(1, math.floor(int(quota[0]) / int(quota[1]))))
    return cores


def _field(words: list[str], name: str) -> int | None:
    return int(words[words.index(name) + 1]) if name in words else None


def free_memory(root: Path = Path("/")) -> int:
    """Bytes that can be had without swapping or passing a container's limit."""
    kilobytes = _field(_words(root / "proc/meminfo"), "MemAvailable:")
    free = kilobytes * 1024 if kilobytes else os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
    for group in _control_groups(root, "memory"):
        limit = _words(group / "memory.max") or _words(group / "memory.limit_in_bytes")
        if limit and limit[0].isdigit():
            # Cached files count towards the limit too, but the kernel gives those up.
            usage = _words(group / "memory.stat")
            free = min(free, int(limit[0]) - (_field(usage, "anon") or _field(usage, "total_rss") or 0))
    return max(free, 0)


def reserve_memory(size: int, sparse: Iterable[range] = ()) -> NDArray[np.uint8]:
    """Zeroed bytes that take memory only once written. They get huge pages, but for the `sparse` ranges."""
    try:
        region = mmap.mmap(-1, size + HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    except (OSError, OverflowError) as error:
        raise PredictorError(
            f"the system refused {size / 1e9:.1f} GB of memory; lower kv_cache_memory, or use a smaller "
            "model or a quant_type"
        ) from error
    memory = np.frombuffer(region, np.uint8)
    start = -memory.ctypes.data % HUGE_PAGE
    with contextlib.suppress(AttributeError, OSError):
        region.madvise(mmap.MADV_HUGEPAGE)
        for part in sparse:
            region.madvise(mmap.MADV_NOHUGEPAGE, start + part.start - part.start % mmap.PAGESIZE, len(part))
    return memory[start : start + size]
