"""Python imports this at the start of each of the soak's processes. On SIGUSR1 it writes the heap's size."""

import ctypes
import gc
import os
import signal
import sys


class _Heap(ctypes.Structure):
    """glibc's struct mallinfo2."""

    _fields_ = (("counts", ctypes.c_size_t * 10),)


_libc = ctypes.CDLL(None)
_libc.mallinfo2.restype = _Heap
_MAPPED, _IN_USE = 4, 7  # hblkhd and uordblks


def _write_size(*_):
    sys._clear_type_cache()
    gc.collect()
    _libc.malloc_trim(0)  # or free pages would count as resident
    counts = _libc.mallinfo2().counts
    # Not through pathlib, which interns the name.
    with open(os.path.join(os.environ["HEAP_FOLDER"], str(os.getpid())), "w") as file:
        file.write(f"{counts[_MAPPED] + counts[_IN_USE]}\n")


signal.signal(signal.SIGUSR1, _write_size)
