"""SHA-256 of whole files, in the background."""

import hashlib
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from pathlib import Path
from threading import Event

from hf_gpt2_port.plumbing.paths import map_file

# Large, because after each chunk the thread has to wait for the GIL.
CHUNK = 256 * 2**20


class Hasher:
    """Hashes files in order, on a thread of its own."""

    def __init__(self) -> None:
        self._thread, self._closed = ThreadPoolExecutor(1), Event()
        self._digests: dict[Path, Future[str]] = {}

    def run_first(self, job: Callable[[], object]) -> None:
        """Run a more urgent job on the thread, before any further file. Its result is dropped."""
        self._thread.submit(job)

    def digest(self, path: Path) -> Future[str]:
        """Return the file's digest to come, and start on it if that has not been done."""
        if path not in self._digests:
            self._digests[path] = self._thread.submit(self._sha256, path)
        return self._digests[path]

    def close(self) -> None:
        """Give up what is unfinished, and wait for the thread to end."""
        self._closed.set()
        self._thread.shutdown(cancel_futures=True)
        self._digests.clear()  # an error among them holds its mapping

    def _sha256(self, path: Path) -> str:
        digest, data = hashlib.sha256(), memoryview(map_file(path))
        for start in range(0, len(data), CHUNK):
            if self._closed.is_set():
                raise CancelledError
            digest.update(data[start : start + CHUNK])
        return digest.hexdigest()
