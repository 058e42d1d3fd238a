"""The files of a source: mapped or read here, so that we know which ones a result came from."""

import hashlib
import json
import mmap
import os
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from threading import Event
from typing import Any

from hf_gpt2_port import limits
from hf_gpt2_port.errors import CheckpointError, UsageError, damaged
from hf_gpt2_port.sniffing import refuse_placeholder

HASH_CHUNK = 256 * 2**20


class SourceFiles:
    """Remembers each file as it was when first read. `scratch` is for what must be unpacked."""

    def __init__(self, scratch: Path, *, digests: bool = False) -> None:
        self.scratch, self.wants_digests = scratch, digests
        self.unpacked: dict[Path, Path] = {}  # from a folder to the archive that it came from
        self._stamps: dict[Path, tuple[int, int, int]] = {}
        self._hashing = ThreadPoolExecutor(1)
        self._digests: dict[Path, Future[str]] = {}
        self._closed = Event()

    @property
    def paths(self) -> list[Path]:
        return list(self._stamps)

    def use(self, path: Path) -> Path:
        if not path.is_file():
            raise CheckpointError(f"{path} is missing. Copy it there from the original checkpoint.")
        self._stamps.setdefault(path, _stamp(path))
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

    def start_hashing(self) -> None:
        """In the background, since hashing releases the GIL."""
        for path in self._stamps.keys() - self._digests.keys() if self.wants_digests else ():
            self._digests[path] = self._hashing.submit(self._sha256, path)

    def describe(self) -> list[dict[str, Any]]:
        """Without folders, which could give away a user's name."""
        self.start_hashing()
        return [
            {"name": path.name, "bytes": size}
            | ({"sha256": self._digests[path].result()} if self.wants_digests else {})
            for path, (size, _, _) in self._stamps.items()
        ]

    def as_given(self, message: str) -> str:
        """With each unpacked file named as a member of its archive."""
        for folder, archive in self.unpacked.items():
            message = message.replace(str(folder), str(archive))
        return message

    def require_unchanged(self) -> None:
        for path, stamp in self._stamps.items():
            if not path.exists() or _stamp(path) != stamp:
                raise CheckpointError(
                    f"{path} changed while it was being read. "
                    "If a trainer is still saving there, work on a copy."
                )

    def close(self) -> None:
        self._closed.set()
        self._hashing.shutdown(cancel_futures=True)

    def _side_file(self, path: Path) -> Path:
        limits.enforce(path, "bytes", self.use(path).stat().st_size, limits.SIDE_FILE_BYTES)
        return path

    def _sha256(self, path: Path) -> str:
        # Large chunks, because after each one this thread has to wait for the GIL.
        digest, data = hashlib.sha256(), memoryview(map_file(path))
        for start in range(0, len(data), HASH_CHUNK):
            if self._closed.is_set():
                break
            digest.update(data[start : start + HASH_CHUNK])
        return digest.hexdigest()


def map_file(path: Path) -> mmap.mmap:
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def beside(path: Path, name: str) -> Path | None:
    """The file `name` in the folder of `path` or, if that is a link, of what it leads to."""
    places = (path.parent / name, path.resolve().parent / name)
    return next((place for place in places if os.path.isfile(place)), None)  # noqa: PTH113


def user_path(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111  (Path's own raises on an unknown ~name)


def output_path(path: str | os.PathLike[str]) -> Path:
    if not os.fspath(path):  # an unset shell variable must not mean the current folder
        raise UsageError("The output path is empty. Give a folder, or . for the current one.")
    return user_path(path)


def _stamp(path: Path) -> tuple[int, int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns, status.st_ino
