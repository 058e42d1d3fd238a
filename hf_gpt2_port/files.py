"""The files of a source: mapped or read here, so that we know which ones a result came from."""

import hashlib
import json
import mmap
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial
from pathlib import Path
from typing import Any

from hf_gpt2_port import limits, progress
from hf_gpt2_port.background import Background
from hf_gpt2_port.errors import CheckpointError, damaged
from hf_gpt2_port.paths import stamp
from hf_gpt2_port.sniffing import refuse_placeholder

# Large, because after each chunk the hashing thread has to wait for the GIL.
HASH_CHUNK = 256 * 2**20


class SourceFiles:
    """Remembers each file as it was when first read. `scratch` is for what must be unpacked.

    With a `background`, checksums are compared there, and the files are also hashed.
    """

    def __init__(self, scratch: Path, background: Background | None = None) -> None:
        self.scratch, self._background = scratch, background
        self.unpacked: dict[Path, Path] = {}  # from a folder to the archive that it came from
        self._stamps: dict[Path, tuple[int, int, int]] = {}
        self._checks: list[Future[None]] = []
        self._digests: dict[Path, Future[str]] = {}

    @property
    def paths(self) -> list[Path]:
        return list(self._stamps)

    def use(self, path: Path) -> Path:
        if not path.is_file():
            raise CheckpointError(f"{path} is missing. Copy it there from the original checkpoint.")
        self._stamps.setdefault(path, stamp(path))
        refuse_placeholder(path)
        return path

    def unpacking(self, archive: Path, folder: Path) -> Path:
        self.use(archive)
        self.unpacked[folder] = archive
        return folder

    def map(self, path: Path) -> mmap.mmap:
        return map_file(self.use(path))

    def bytes(self, path: Path) -> bytes:
        return self._side_file(path).read_bytes()

    def text(self, path: Path) -> str:
        try:
            return self._side_file(path).read_text(encoding="utf-8-sig")
        except UnicodeDecodeError as error:
            raise CheckpointError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from error

    def json(self, path: Path) -> dict[str, Any]:
        try:
            value = json.loads(self.bytes(path))
        except (ValueError, RecursionError) as error:
            raise CheckpointError(
                f"{path} is truncated or is not valid JSON ({error}). Correct it, or copy it again."
            ) from error
        if not isinstance(value, dict):
            raise damaged(path, "it does not hold a JSON object")
        return value

    def check(self, verify_checksums: Callable[[], None]) -> None:
        """It may raise only later, in `require_intact`."""
        if self._background:
            self._checks.append(self._background.start(verify_checksums))
        else:
            verify_checksums()

    def start_hashing(self) -> None:
        for path in self._stamps:
            if self._background and path not in self._digests:
                self._digests[path] = self._background.start_aside(partial(_sha256, path))

    def describe(self) -> list[dict[str, Any]]:
        """Without folders, which could give away a user's name."""
        self.start_hashing()
        return [
            {"name": path.name, "bytes": size}
            | ({"sha256": self._digests[path].result()} if self._background else {})
            for path, (size, _, _) in self._stamps.items()
        ]

    def as_given(self, message: str) -> str:
        """With each unpacked file named as a member of its archive."""
        for folder, archive in reversed(self.unpacked.items()):  # one may lie in another
            message = message.replace(str(folder), str(archive))
        return message

    def require_intact(self) -> None:
        """That they have not changed since they were first read, and pass their checksums."""
        wait(self._checks)
        for path, first in self._stamps.items():
            if not path.exists() or stamp(path) != first:
                raise CheckpointError(
                    f"{path} changed while it was being read. "
                    "If a trainer is still saving there, work on a copy."
                )
        for check in self._checks:
            check.result()

    def _side_file(self, path: Path) -> Path:
        limits.enforce(path, "bytes", self.use(path).stat().st_size, limits.SIDE_FILE_BYTES)
        return path


def map_file(path: Path) -> mmap.mmap:
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def _sha256(path: Path) -> str:
    digest, data = hashlib.sha256(), memoryview(map_file(path))
    for start in progress.track(range(0, len(data), HASH_CHUNK), "Hashing", "chunk"):
        digest.update(data[start : start + HASH_CHUNK])
    return digest.hexdigest()
