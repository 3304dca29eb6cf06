"""A forked child has only the forking thread, so no other may be inside an engine at that moment."""

import os
import threading
import weakref
from collections.abc import Callable


def hold_across_fork(lock: "threading.RLock", in_child: Callable[[], None]) -> None:
    """`in_child` is a bound method. Hooks can't be removed, so they don't keep its object alive."""
    method = weakref.WeakMethod(in_child)

    def resume_in_child() -> None:
        if alive := method():
            alive()
        lock.release()

    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=resume_in_child)
