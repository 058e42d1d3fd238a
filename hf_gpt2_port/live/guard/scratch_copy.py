"""A throwaway copy of the user's files, made only as far as their code changes it.

Every path has a twin below the copy's root. A twin starts as a link to the original, or lies in a
folder that is such a link. It becomes a file of its own just before it is written to.
"""

import errno
import os
import shutil
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import wraps
from itertools import islice
from pathlib import Path
from threading import local
from typing import Concatenate, ParamSpec, TypeVar

from hf_gpt2_port.plumbing.paths import IRRELEVANT

# What is copied in advance, which protects it even from a writer that we know nothing of.
COPIED_ENTRIES, COPIED_BYTES, SMALL_FILE = 1000, 64 * 2**20, 2**20
# A folder with more entries gets links to the others only when the code asks for them.
LINKS_AT_ONCE = 1000
LARGEST_COPY = 2**30
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class _ThisThread(local):
    is_busy = False


def _unwatched(
    method: Callable[Concatenate["ScratchCopy", Arguments], Result],
) -> Callable[Concatenate["ScratchCopy", Arguments], Result]:
    @wraps(method)
    def call(copy: "ScratchCopy", /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        was_busy, copy.thread.is_busy = copy.thread.is_busy, True
        try:
            return method(copy, *args, **kwargs)
        finally:
            copy.thread.is_busy = was_busy

    return call


class ScratchCopy:
    """The copy below `root`. `writable` are the folders that may really change, that one too."""

    def __init__(self, root: Path, writable: Iterable[Path]) -> None:
        self.root, self.writable = root, list(writable)
        # The guard's hooks see the copy's own file operations too, and must let them pass.
        self.thread = _ThisThread()
        self._unlinked: dict[Path, tuple[Path, set[str]]] = {}  # by twin: the original, and names
        self._entries_left, self._bytes_left = COPIED_ENTRIES, COPIED_BYTES
        root.mkdir()
        self._can_link = _can_link(root)

    def twin(self, path: str | Path) -> Path:
        """Return the place of any path in the copy. One that may be written to is its own twin."""
        path = Path(os.path.abspath(path))  # noqa: PTH100  (this also resolves "..")
        if any(map(path.is_relative_to, self.writable)):
            return path
        return self.root.joinpath(path.drive.strip(":\\") or "_", *path.parts[1:])

    def holds(self, path: str | Path) -> bool:
        """Tell whether a path, as it is spelled, is a twin."""
        return Path(os.path.abspath(path)).is_relative_to(self.root)  # noqa: PTH100

    def as_original(self, text: str) -> str:
        """Return a text with every twin's path replaced by its original's."""
        anchor = self.root.anchor
        top = str(self.twin(anchor))
        return text.replace(top + os.sep, anchor).replace(top, anchor)

    @_unwatched
    def is_writable(self, path: str | Path) -> bool:
        """Tell whether a path, with its links followed, lies where changes do no harm."""
        return any(map(Path(os.path.realpath(path)).is_relative_to, self.writable))

    @_unwatched
    def add_project(self, folder: Path) -> Path:
        """Copy the small files of a folder and of its small subfolders, and return its twin."""
        twin = self.own(folder)
        for entry in _entries(folder) if not self._can_link else ():
            self._copy(Path(entry.path), twin / entry.name)
        links = [entry for entry in _entries(twin) if entry.is_symlink()]
        for link in sorted(links, key=lambda entry: (entry.is_dir(), entry.name)):
            if self._is_small(folder / link.name):
                self._copy(folder / link.name, twin / link.name)
        return twin

    @_unwatched
    def own(self, path: str | Path, *, keeps_contents: bool = True) -> Path:
        """Make a path's twin a file or a folder of its own, if it exists, and return the twin."""
        twin = self.own_parents(path)
        if not twin.is_symlink() or self.is_writable(twin):
            if not self._can_link and Path(path).is_dir():
                twin.mkdir(parents=True, exist_ok=True)
            return twin
        original = twin.resolve()
        is_copied = keeps_contents and original.is_file()
        if is_copied and original.stat().st_size > LARGEST_COPY:
            advice = "it is too large to copy; open it for reading only, as with mode='r'"
            raise PermissionError(errno.EACCES, f"The script may not change this file: {advice}")
        twin.unlink()
        if original.is_dir():
            self._fill_with_links(twin, original)
        elif is_copied:
            shutil.copyfile(original, twin)
        elif original.exists():
            twin.touch()
        return twin

    @_unwatched
    def own_parents(self, path: str | Path) -> Path:
        """Make the folders above a path's twin the copy's own, and return the twin."""
        twin, anchor = self.twin(path), Path(path).absolute().anchor
        if twin == self.twin(anchor):
            if not twin.exists():
                self._fill_with_links(twin, Path(anchor))
        elif twin.is_relative_to(self.root) and twin != self.root:
            self.own(os.path.dirname(os.path.abspath(path)))  # noqa: PTH100, PTH120
            self._link_now(twin.parent, [twin.name])
        return twin

    @_unwatched
    def reveal(self, path: str | Path, *, with_entries: bool = False) -> None:
        """Add the links that a crowded folder still lacks for this path to be read, or listed."""
        if self._unlinked:
            twin = self.twin(path)
            for place in (*reversed(twin.parents), twin):
                self._link_now(place.parent, [place.name])
            if with_entries and twin in self._unlinked:
                self._link_now(twin, list(self._unlinked[twin][1]))

    @_unwatched
    def forget(self, folder: Path) -> None:
        """Note that a twin is about to be deleted, so that nothing in it is revealed again."""
        self._unlinked = {k: v for k, v in self._unlinked.items() if not k.is_relative_to(folder)}

    def _fill_with_links(self, twin: Path, original: Path) -> None:
        twin.mkdir()
        names = [entry.name for entry in _entries(original)] if self._can_link else []
        suffixes = {name: name.rpartition(".")[2] if "." in name else "" for name in names}
        counts = Counter(suffixes.values())
        # Code and settings come before a crowd of data files, which share their suffix.
        names.sort(key=lambda name: counts[suffixes[name]])
        self._unlinked[twin] = (original, set(names))
        self._link_now(twin, names[:LINKS_AT_ONCE])

    def _link_now(self, twin: Path, names: list[str]) -> None:
        if twin in self._unlinked:
            original, missing = self._unlinked[twin]
            for name in missing.intersection(names):
                with suppress(FileExistsError, FileNotFoundError):
                    os.symlink(original / name, twin / name)  # noqa: PTH211
                missing.remove(name)
            if not missing:
                del self._unlinked[twin]

    def _is_small(self, original: Path) -> bool:
        """Tell whether all of a file or folder fits in what is left to copy in advance.

        Half a folder would not do, since os.walk passes over the links to the other half.
        """
        if IRRELEVANT.fullmatch(original.name) or self.is_writable(original):
            return False
        found = [original]
        for path in found:
            if len(found) > self._entries_left:
                return False
            if not path.is_symlink():
                found += [Path(entry.path) for entry in _entries(path, self._entries_left)]
        self._entries_left -= len(found)
        return True

    def _copy(self, original: Path, twin: Path) -> None:
        """Copy a file or folder, with links for what is large, hidden or a link itself."""
        if twin.is_symlink():
            twin.unlink()
        is_plain = not (original.is_symlink() or IRRELEVANT.fullmatch(original.name))
        with suppress(OSError):  # what cannot be read is left to fail if the script reads it
            if is_plain and original.is_dir() and not self.is_writable(original):
                twin.mkdir(exist_ok=True)
                for entry in _entries(original):
                    self._copy(Path(entry.path), twin / entry.name)
            elif original.is_file() and not twin.exists():
                size = original.stat().st_size
                if not self._can_link or (is_plain and size <= min(SMALL_FILE, self._bytes_left)):
                    self._bytes_left -= size
                    shutil.copyfile(original, twin)
        if self._can_link and not twin.exists():
            twin.symlink_to(original)


def _entries(folder: Path, most: int | None = None) -> list[os.DirEntry[str]]:
    with suppress(OSError), os.scandir(folder) as entries:
        return list(islice(entries, most))
    return []


def _can_link(folder: Path) -> bool:
    """Tell whether links can be made, which on Windows takes developer mode."""
    try:
        (folder / "link").symlink_to(folder)
    except OSError:
        return False
    (folder / "link").unlink()
    return True
