"""The files of a source: mapped or read here, so that we know which ones a result came from."""

import json
import mmap
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hf_gpt2_port.containers.sniffing import refuse_placeholder
from hf_gpt2_port.errors import CheckpointError, damaged, not_utf8
from hf_gpt2_port.plumbing import limits
from hf_gpt2_port.plumbing.hashing import Hasher
from hf_gpt2_port.plumbing.paths import map_file, stamp


class SourceFiles:
    """Remembers each file as it was when first read. `scratch` is for what must be unpacked.

    With a `hasher`, its description of them has their SHA-256.
    """

    def __init__(self, scratch: Path, hasher: Hasher | None = None) -> None:
        self.scratch, self._hasher = scratch, hasher
        self.unpacked: dict[Path, Path] = {}  # from a folder to the archive that it came from
        # For the gaps in a command that a message suggests. A function is called only if needed.
        self.fill_ins: dict[str, str | Callable[[], str]] = {}
        self._stamps: dict[Path, tuple[int, int, int]] = {}

    @property
    def paths(self) -> list[Path]:
        """The files that have been read, in order."""
        return list(self._stamps)

    def use(self, path: Path) -> Path:
        """Count a file as part of the source, unless it is missing or a placeholder."""
        if not path.is_file():
            raise CheckpointError(f"{path} is missing. Copy it there from the original checkpoint.")
        self._stamps.setdefault(path, stamp(path))
        refuse_placeholder(path)
        return path

    def unpacking(self, archive: Path, folder: Path) -> Path:
        """Note that an archive is unpacked into this folder, and return the folder."""
        self.use(archive)
        self.unpacked[folder] = archive
        return folder

    def map(self, path: Path) -> mmap.mmap:
        """Map a file of any size, read-only."""
        return map_file(self.use(path))

    def bytes(self, path: Path) -> bytes:
        """Read a small file."""
        return self._side_file(path).read_bytes()

    def text(self, path: Path) -> str:
        """Read a small file of UTF-8 text."""
        try:
            return self._side_file(path).read_text(encoding="utf-8-sig")
        except UnicodeDecodeError as error:
            raise not_utf8(path) from error

    def json(self, path: Path) -> dict[str, Any]:
        """Read a small file that holds a JSON object."""
        if not isinstance(value := self.json_value(path), dict):
            raise damaged(path, "it does not hold a JSON object")
        return value

    def json_value(self, path: Path) -> Any:
        """Read a small JSON file."""
        try:
            return json.loads(self.bytes(path))
        except UnicodeDecodeError as error:
            raise not_utf8(path) from error
        except (ValueError, RecursionError) as error:
            raise CheckpointError(
                f"{path} is truncated or is not valid JSON ({error}).",
                "Correct it, or copy it again.",
            ) from error

    def start_hashing(self, after: Callable[[], object] = lambda: None) -> None:
        """Hash the files that have been read so far, on a thread that first runs `after`."""
        if self._hasher:
            self._hasher.run_first(after)
            for path in self._stamps:
                self._hasher.digest(path)

    def describe(self) -> list[dict[str, Any]]:
        """List the files for a report, without their folders, which could give away a name."""
        return [
            {"name": path.name, "bytes": size}
            | ({"sha256": self._hasher.digest(path).result()} if self._hasher else {})
            for path, (size, _, _) in self._stamps.items()
        ]

    def as_given(self, message: str) -> str:
        """Return a message with each unpacked file named in its archive, and its gaps filled."""
        for gap, text in self.fill_ins.items():
            if gap in message:
                message = message.replace(gap, text if isinstance(text, str) else text())
        for folder, archive in reversed(self.unpacked.items()):  # one may lie in another
            message = message.replace(str(folder), str(archive))
        return message

    def as_typed(self, path: Path) -> str:
        """Spell a path for a command line. A file in an archive is reached by the archive."""
        archives = (a for f, a in self.unpacked.items() if path.is_relative_to(f) and a.is_file())
        return shlex.quote(self.as_given(str(next(archives, path))))

    def require_unchanged(self) -> None:
        """Refuse a file that has changed since it was first read."""
        for path, first in self._stamps.items():
            if not path.exists() or stamp(path) != first:
                raise CheckpointError(
                    f"{path} changed while it was being read. "
                    "If a trainer is still saving there, work on a copy."
                )

    def _side_file(self, path: Path) -> Path:
        limits.enforce(path, "bytes", self.use(path).stat().st_size, limits.SIDE_FILE_BYTES)
        return path
