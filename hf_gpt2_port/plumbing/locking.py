"""A lock between processes that leaves no file behind, and that a killed process gives up."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock


@contextmanager
def locked(path: Path, *, wait: bool) -> Iterator[None]:
    """Hold a lock. Without `wait`, raise filelock.Timeout if another process has it."""
    lock = FileLock(path, blocking=wait)
    while not lock.is_locked:
        path.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileNotFoundError):  # the last holder is removing the folder
            path.touch()
            identity = path.stat().st_ino
            lock.acquire()
            # If the last holder took the file away meanwhile, ours is one that nobody else sees.
            if not path.exists() or path.stat().st_ino != identity:
                lock.release()
    try:
        yield
    finally:
        try:
            path.unlink(missing_ok=True)  # while it is held, or a waiter could get a dead file
        except OSError:  # Windows removes no open file, and so none that another has by now
            lock.release()
            with suppress(OSError):
                path.unlink()
        lock.release()
