"""Paths as users type them, and the files next to one."""

import os
from pathlib import Path

from hf_gpt2_port.errors import UsageError


def beside(path: Path, name: str) -> Path | None:
    """The file `name` in the folder of `path` or, if that is a link, of what it leads to."""
    places = (path.parent / name, path.resolve().parent / name)
    return next((place for place in places if os.path.isfile(place)), None)  # noqa: PTH113


def homes(path: Path) -> list[Path]:
    """Return the real folder of `path` and, if it is a link, of the file that it leads to."""
    return list(dict.fromkeys([path.parent.resolve(), path.resolve().parent]))


def stamp(path: Path) -> tuple[int, int, int]:
    """Return what changes whenever the file is written to or replaced."""
    status = path.stat()
    return status.st_size, status.st_mtime_ns, status.st_ino


def user_path(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111  (Path's own raises on an unknown ~name)


def output_path(path: str | os.PathLike[str]) -> Path:
    if not os.fspath(path):  # an unset shell variable must not mean the current folder
        raise UsageError("The output path is empty. Give a folder, or . for the current one.")
    return user_path(path)
