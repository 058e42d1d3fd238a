"""Settings of the caller's whole process, which are put back however many threads call us."""

import gc
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import wraps
from threading import Lock, RLock

Change = Callable[[], AbstractContextManager[None]]
# Held around library calls that patch the whole process and then restore what they found. Two of
# those at once would each restore the other's patch, for good.
patching = RLock()


def shared(change: Callable[[], Iterator[None]]) -> Change:
    """Make a context manager whose first user applies `change`, and whose last one undoes it."""
    lock, undo, users = Lock(), ExitStack(), 0

    @wraps(change)
    def using() -> Iterator[None]:
        nonlocal users
        with lock:
            if not users:
                undo.enter_context(contextmanager(change)())
            users += 1
        try:
            yield
        finally:
            with lock:
                users -= 1
                if not users:
                    undo.close()

    return contextmanager(using)


@shared
def putting_off_full_collections() -> Iterator[None]:
    """Collect only young garbage. Once torch is imported, each full pass takes 0.1 s or more."""
    thresholds = gc.get_threshold()
    gc.set_threshold(*thresholds[:2], 2**30)
    yield
    gc.set_threshold(*thresholds)


@shared
def switching_threads_often() -> Iterator[None]:
    """Keep a thread of pure Python from holding up each of torch's operations for 5 ms."""
    interval = sys.getswitchinterval()
    sys.setswitchinterval(min(interval, 2e-4))
    yield
    sys.setswitchinterval(interval)
