"""Paths as users type them, the files next to one, and the plain ways to open a file."""

import json
import mmap
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from hf_gpt2_port.errors import UsageError

# The names of files and folders that are never part of a checkpoint.
IRRELEVANT = re.compile(
    r"\.(?!metadata$).*|__MACOSX|__pycache__|node_modules|site-packages|lost\+found"
)
PROJECT_MARKS = (".git", "pyproject.toml", "setup.py", "requirements.txt")
# A search for code must stay quick in a home folder, or beside a data set.
CODE_DEPTH, MOST_FOLDERS, MOST_ENTRIES, MOST_CODE_FILES, LONGEST_CODE = 3, 200, 2000, 300, 2**20


def beside(path: Path, name: str) -> Path | None:
    """Find the file `name` in the folder of `path` or, if that is a link, of what it leads to."""
    places = (path.parent / name, path.resolve().parent / name)
    return next((place for place in places if os.path.isfile(place)), None)  # noqa: PTH113


def homes(path: Path) -> list[Path]:
    """Return the real folder of `path` and, if it is a link, of the file that it leads to."""
    return list(dict.fromkeys([path.parent.resolve(), path.resolve().parent]))


def pointed_to(pointer: Path) -> str | None:
    """Return the name in a file with which a trainer marks its latest save, if there is one."""
    if not pointer.is_file():
        return None
    with pointer.open(encoding="utf-8-sig", errors="replace") as file:
        return file.read(256).strip()


def stamp(path: Path) -> tuple[int, int, int]:
    """Return what changes whenever the file is written to or replaced."""
    status = path.stat()
    return status.st_size, status.st_mtime_ns, status.st_ino


def user_path(path: str | os.PathLike[str]) -> Path:
    """Return a path with its ~ expanded."""
    return Path(os.path.expanduser(path))  # noqa: PTH111  (Path's own raises on an unknown ~name)


def output_path(path: str | os.PathLike[str]) -> Path:
    """Return a path to write to, and refuse an empty one."""
    if not os.fspath(path):  # an unset shell variable must not mean the current folder
        raise UsageError("The output path is empty. Give a folder, or . for the current one.")
    return user_path(path)


def write_json(path: Path, value: Any, indent: int | None = None) -> None:
    """Write a JSON file that is the same on every system."""
    path.write_text(json.dumps(value, indent=indent) + "\n", encoding="utf-8", newline="\n")


def map_file(path: Path) -> mmap.mmap:
    """Map a whole file, read-only."""
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def cache_folder() -> Path:
    """Return where this tool keeps what it has downloaded."""
    return user_path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "hf-gpt2-port"


def project_folder(folder: Path) -> Path | None:
    """Find the top of the project that a folder is in, by the files that projects have there."""
    near = (each for each in (folder, *folder.parents[:4]) if each != user_path("~"))
    marked = (each for each in near if any(os.path.lexists(each / mark) for mark in PROJECT_MARKS))
    return next(marked, None)


def code_files(folder: Path) -> Iterator[tuple[Path, str]]:
    """Yield the Python files and notebooks near the top of a folder, with their text."""
    folders, files_left = [folder], MOST_CODE_FILES
    for each in islice(folders, MOST_FOLDERS):
        with suppress(OSError), os.scandir(each) as entries:
            for entry in islice(entries, MOST_ENTRIES):
                path = Path(entry.path)
                if IRRELEVANT.fullmatch(entry.name) or not files_left:
                    continue
                if entry.is_dir(follow_symlinks=False) and not (path / "pyvenv.cfg").exists():
                    folders += [path] if len(path.relative_to(folder).parts) <= CODE_DEPTH else []
                elif path.suffix in (".py", ".ipynb") and entry.is_file():
                    files_left -= 1
                    with path.open(encoding="utf-8-sig", errors="replace") as file:
                        yield path, file.read(LONGEST_CODE)
