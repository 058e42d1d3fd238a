"""An output is built in a hidden work folder, and appears whole or not at all.

The work folder holds a lock, `new` (the output so far), `scratch` (unpacked archives) and, for a
moment, `old` (the output being replaced). Whatever a killed run leaves there, the next one undoes.
"""

import errno
import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from filelock import Timeout

from hf_gpt2_port.errors import OutputError, some
from hf_gpt2_port.plumbing import conversion_json
from hf_gpt2_port.plumbing.locking import locked
from hf_gpt2_port.plumbing.paths import stamp

WORK = ".gpt2-port-work"
# transformers takes a folder without this file for no model at all.
MARKER = "config.json"
# What file managers and notebooks leave in any folder. It blocks nothing, and stays.
BYSTANDERS = re.compile(r"\.DS_Store|\._.+|Thumbs\.db|desktop\.ini|\.ipynb_checkpoints")


@dataclass
class Stage:
    """An output that is being built, and the place where it will go."""

    destination: Path
    work: Path
    overwrite: bool
    # The output is one file, which is built as `folder / destination.name`.
    is_file: bool
    is_placed: bool = False
    # The earlier output's files that are known to be unchanged, so that each is read only once.
    _unchanged: set[tuple[str, tuple[int, int, int]]] = field(default_factory=set)

    @property
    def folder(self) -> Path:
        """Where the output is built."""
        return self.work / "new"

    @property
    def scratch(self) -> Path:
        """Where anything else may be put meanwhile."""
        return self.work / "scratch"

    @property
    def is_inside(self) -> bool:
        """Whether the work folder lies in the destination, which then stays where it is."""
        return self.work.parent == self.destination

    def require_free(self, inputs: Iterable[Path] = ()) -> None:
        """Refuse unless all that would be replaced is an earlier output, just as we wrote it."""
        destination = self.destination
        if os.path.lexists(destination) and (self.is_file or not destination.is_dir()):
            raise OutputError(f"{destination} already exists. Move it, or choose another --output.")
        if not (present := _names(destination)):
            return
        for path in inputs:
            places = (path.resolve(), path.parent.resolve() / path.name)
            if any(
                p.is_relative_to(destination) and not p.is_relative_to(self.work) for p in places
            ):
                raise OutputError(
                    f"{destination} holds the input, {path}, which is never changed. "
                    "Choose another --output."
                )
        self._require_ours(present)
        if not self.overwrite:
            raise OutputError(
                f"{destination} holds an earlier output. Pass --overwrite to replace it."
            )
        if not os.access(destination, os.W_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))

    def _require_ours(self, names: list[str]) -> None:
        folder = self.destination
        written = conversion_json.read_record(folder) or {"files": []}
        if foreign := [n for n in names if n not in written["files"] or not (folder / n).is_file()]:
            raise OutputError(
                f"{folder} holds files that this tool did not write: {some(foreign)}. Not "
                "even --overwrite replaces those. Move them, or choose another --output."
            )
        unseen = {(name, stamp(folder / name)) for name in names} - self._unchanged
        if changed := sorted(
            n for n, _ in unseen if conversion_json.has_changed(folder, written, n)
        ):
            raise OutputError(
                f"{folder} holds files that have changed since this tool wrote them: "
                f"{some(changed)}. Not even --overwrite replaces those. Move them, or choose "
                "another --output."
            )
        self._unchanged |= unseen

    def place(self) -> None:
        """Move the output to its destination, in place of any earlier one."""
        self.require_free()  # again: the work may have taken minutes
        old = self.work / "old"
        if _names(self.destination):
            _flush(self.folder)  # before the only other copy goes
        if self.is_file:
            (self.folder / self.destination.name).rename(self.destination)
        elif not self.is_inside:
            if self.destination.exists():
                shutil.copymode(self.destination, self.folder)
                self.destination.rename(old)
            self.folder.rename(self.destination)
        else:
            old.mkdir()
            _move(reversed(_marker_last(self.destination)), self.destination, old)
            (self.work / "listing").write_text(json.dumps(_names(self.folder)))
            (self.work / "listing").rename(self.work / "incoming")
            _move(_marker_last(self.folder), self.folder, self.destination)
        self.is_placed = True

    def tidy(self) -> None:
        """Undo a placing that did not finish, then empty the work folder."""
        old, incoming = self.work / "old", self.work / "incoming"
        if old.exists() and _names(self.folder):
            if not self.is_inside:
                old.rename(self.destination)
            else:
                if incoming.exists():
                    placed = set(json.loads(incoming.read_text())) & set(_names(self.destination))
                    _move(placed, self.destination, self.folder)
                    incoming.unlink()
                _move(_marker_last(old), old, self.destination)
        if old.exists() and not self.is_inside:
            kept = {name for name in os.listdir(old) if BYSTANDERS.fullmatch(name)}
            self.destination.mkdir(exist_ok=True)
            _move(kept - set(os.listdir(self.destination)), old, self.destination)
        for folder in (old, self.folder, self.scratch):
            if folder.exists():
                shutil.rmtree(folder)
        for name in ("listing", "incoming"):
            (self.work / name).unlink(missing_ok=True)


@contextmanager
def staged(
    output: Path, inputs: Iterable[Path], *, overwrite: bool, is_file: bool = False
) -> Iterator[Stage]:
    """Provide a stage.

    Unless the caller fills its `folder` and calls `place`, it leaves no trace.
    """
    destination = Path(os.path.realpath(output))
    created, stage = [], None
    try:
        created = [parent for parent in destination.parents if not parent.exists()]
        stage = Stage(destination, _work_folder(destination), overwrite, is_file)
        with _locked(stage):
            stage.tidy()
            try:
                stage.require_free(inputs)
                stage.folder.mkdir()
                stage.scratch.mkdir()
                yield stage
            finally:
                stage.tidy()
    except OSError as error:
        if stage and stage.is_placed:
            raise OutputError(
                f"{output} is complete, but {stage.work} could not be removed: "
                f"{error.strerror or error}. Delete that folder."
            ) from error
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        step = "Free some space" if full else "Check that it can be written"
        raise OutputError(
            f"Could not write {output}: {error.strerror or error}. {step}, or choose another "
            "--output. Anything that was there is unchanged."
        ) from error
    finally:
        for parent in created:
            with suppress(OSError):  # it holds the output, unless that failed
                parent.rmdir()


def _work_folder(destination: Path) -> Path:
    """Choose a place inside a destination that must stay where it is, or else beside it."""
    inside, next_to = destination / WORK, destination.parent / f".{destination.name}{WORK}"
    if next_to.exists() or not destination.is_dir():
        return next_to
    is_fixed = (
        os.path.ismount(destination)
        or Path.cwd().is_relative_to(destination)
        or not os.access(destination.parent, os.W_OK)
    )
    return inside if inside.exists() or is_fixed or not _names(destination) else next_to


@contextmanager
def _locked(stage: Stage) -> Iterator[None]:
    if stage.work.is_symlink():  # tidying would reach through it
        raise OutputError(f"{stage.work} is a link, where this tool keeps its work. Remove it.")
    try:
        with locked(stage.work / "lock", wait=False):
            yield
    except Timeout:
        raise OutputError(
            f"Another run is writing {stage.destination}. Wait for it to finish."
        ) from None
    finally:
        with suppress(OSError):  # another run may have moved in already
            stage.work.rmdir()


def _names(folder: Path) -> list[str]:
    ignored = {WORK, "lost+found"} if os.path.ismount(folder) else {WORK}
    names = set(os.listdir(folder)) - ignored if folder.is_dir() else ()
    return sorted(name for name in names if not BYSTANDERS.fullmatch(name))


def _marker_last(folder: Path) -> list[str]:
    return sorted(_names(folder), key=lambda name: name == MARKER)


def _move(names: Iterable[str], source: Path, target: Path) -> None:
    for name in names:
        (source / name).rename(target / name)


def _flush(folder: Path) -> None:
    for path in folder.iterdir():
        with path.open("r+b") as file:
            os.fsync(file.fileno())
