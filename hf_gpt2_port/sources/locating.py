"""Find the checkpoint that a path means: a file, a TensorFlow prefix, a folder or an archive."""

import os
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from hf_gpt2_port.containers import archives
from hf_gpt2_port.containers.opening import is_archive, open_weights, shard_names
from hf_gpt2_port.containers.sniffing import Kind, other_model, refuse_placeholder, sniff
from hf_gpt2_port.containers.source_files import SourceFiles
from hf_gpt2_port.errors import CheckpointError, PortError
from hf_gpt2_port.formats.toolkit.source import Source
from hf_gpt2_port.hf_folder.names import ADAPTER_CONFIG
from hf_gpt2_port.options import ReadOptions
from hf_gpt2_port.plumbing import conversion_json, limits
from hf_gpt2_port.plumbing.paths import IRRELEVANT, beside, map_file
from hf_gpt2_port.sources import detection
from hf_gpt2_port.sources.candidates import (
    POINTERS,
    WEIGHT_SUFFIXES,
    Candidate,
    adapter_as_base,
    candidate,
    entry_name,
    is_adapter_file,
    latest_of_each_run,
    models_first,
    of_kind,
    passed_over,
    several,
)

INDEX = "*.index.json"


@dataclass(frozen=True)
class Located:
    """The file that a path means, and what was seen on the way to it."""

    path: Path
    # The folder that was passed, or that of the file, with the files that a search of it saw.
    folder: Path
    seen: list[Path] = field(default_factory=list)
    others: list[str] = field(default_factory=list)  # the checkpoints that were not taken

    def __fspath__(self) -> str:
        return str(self.path)


def locate(
    path: Path, files: SourceFiles, options: ReadOptions, *, adapter: bool | None = None
) -> Located:
    """Find the one file that holds, or lists, the tensors of a model or of an `adapter`."""
    if not _exists(path):
        if index := beside(path, f"{path.name}.index"):
            return Located(index, path.parent)
        raise CheckpointError(
            f"{path} does not exist. Check the path; a model on the Hub is written hf:org/name."
        )
    if path.is_dir():
        return _search(path, path, files, options, adapter)
    if not path.is_file():
        raise CheckpointError(f"{path} is not a regular file. Save the checkpoint to one first.")
    if path.name in (*POINTERS, ADAPTER_CONFIG) and sniff(path) is None:
        return _search(
            path.parent, path.parent, files, options, path.name == ADAPTER_CONFIG or adapter
        )
    if (entry := _indexes(path.parent).get(path) or _entry_file(path)) != path:
        return Located(entry, path.parent)
    refuse_placeholder(path)
    if not is_archive(path):
        return Located(path, path.parent)
    folder = files.unpacking(path, Path(tempfile.mkdtemp(dir=files.scratch)))
    (archives.unpack_zip if sniff(path) is Kind.ZIP else archives.unpack_tar)(path, folder)
    return _search(folder, path, files, options, adapter)


def _exists(path: Path) -> bool:
    try:
        path.stat()
    except PermissionError:
        raise
    except (OSError, ValueError):  # also for a name that no file can have
        return False
    return True


def _entry_file(path: Path) -> Path:
    name = entry_name(path.name, partial(beside, path))
    return path if name == path.name else beside(path, name) or path.with_name(name)


def _search(
    folder: Path, shown: Path, files: SourceFiles, options: ReadOptions, adapter: bool | None
) -> Located:
    """Find the latest checkpoint in the first tier of a folder that has any."""
    closed: list[Exception] = []
    paths = searched(folder, closed.append)
    inside, below, ours = tiers(of_kind(paths, adapter=adapter), folder)
    suspects: list[Path] = []
    for tier in (inside, below, ours):
        if closed and tier is not inside:  # the latest checkpoint could be in there
            raise closed[0]
        latest = latest_of_each_run(tier)
        if found := models_first(_models(latest, files, options)):
            if len(set(map(os.path.realpath, found))) > 1:  # latest.pt may be a link to the other
                raise several(shown, found, folder)
            rest = (each for each in (*inside, *below) if _is_other(each, found))
            others = passed_over(rest, candidate(found[0], folder), folder)
            return Located(found[0], folder, paths, others)
        suspects += [c.path for c in latest if c.path.suffix.lower() in WEIGHT_SUFFIXES]
    if not suspects:
        if len(zipped := [path for path in paths if path.suffix == ".keras"]) == 1:
            return locate(zipped[0], files, options)
        raise _nothing_in(folder, shown, paths)
    # Reading the likeliest one says what is wrong with it.
    largest = max(suspects, key=lambda path: path.stat().st_size if path.exists() else 0)
    return Located(largest, folder, paths)


def searched(folder: Path, on_error: Callable[[Exception], None]) -> list[Path]:
    """List the files in and below a folder. Of a checkpoint's several, only the one that leads."""
    paths = list(_walk(folder, on_error))
    folders = {path.parent for path in paths if path.match(INDEX)}
    indexes = {shard: index for each in folders for shard, index in _indexes(each).items()}
    return list(dict.fromkeys(indexes.get(path) or _entry_file(path) for path in paths))


def _indexes(folder: Path) -> dict[Path, Path]:
    """Return the index that lists each shard in a folder. A shard may have any name."""
    found: dict[Path, Path] = {}
    for index in folder.glob(INDEX):
        with suppress(CheckpointError, OSError):  # opening it will say what is wrong
            names = shard_names(index, SourceFiles(folder).json(index))
            found |= {folder / name: index for name in names if len(names) > 1}
    return found


def tiers(paths: list[Path], folder: Path) -> list[list[Candidate]]:
    """Sort files into those in the folder itself, those further down, and our own outputs."""
    parents = {path.parent for path in paths} - {folder}
    ours = set(filter(conversion_json.read_record, parents))
    places = ({folder}, parents - ours, ours)
    return [[candidate(path, folder) for path in paths if path.parent in tier] for tier in places]


def _nothing_in(folder: Path, shown: Path, paths: list[Path]) -> PortError:
    if (folder / "data.pkl").is_file():
        return CheckpointError(f"{shown} is an unzipped torch file. Zip the folder and pass that.")
    if error := next(filter(None, map(other_model, filter(_is_readable, paths))), None):
        return error
    if adapter := next(filter(is_adapter_file, paths), None):
        return adapter_as_base(adapter)
    if config := next((path for path in paths if path.name == ADAPTER_CONFIG), None):
        return CheckpointError(
            f"{config} has no adapter_model.safetensors beside it. Copy that there."
        )
    packed = [p.name for p in paths if _is_readable(p) and sniff(p) in (Kind.TAR, Kind.ZIP)]
    hint = f"Pass {packed[0]} itself." if packed else "Pass the folder that the trainer saved to."
    return CheckpointError(f"There is no checkpoint in {shown}. {hint}")


def _is_other(other: Candidate, taken: list[Path]) -> bool:
    path = other.path
    if path in taken or not other.looks_like_weights:
        return False
    return bool(other.convention or (path.is_file() and _is_readable(path) and sniff(path)))


def _walk(folder: Path, on_error: Callable[[Exception], None]) -> Iterator[Path]:
    seen, count = set(), 0
    for parent, folders, names in os.walk(folder, onerror=on_error, followlinks=True):
        here = Path(parent)
        is_new = here.resolve() not in seen
        seen.add(here.resolve())
        deeper = is_new and len(here.relative_to(folder).parts) < limits.SEARCH_DEPTH
        folders[:] = sorted(name for name in folders if deeper and not IRRELEVANT.fullmatch(name))
        count += len(names) + (here != folder)
        if count > limits.SEARCH_FILES:
            error = CheckpointError(
                f"{folder} has more than {limits.SEARCH_FILES:,} files, too many to search. "
                "Pass the checkpoint, or its own folder."
            )
            if here == folder:
                raise error
            on_error(error)
            return
        paths = (here / name for name in sorted(names) if is_new and not IRRELEVANT.fullmatch(name))
        yield from (path for path in paths if path.is_file() or not path.exists())  # a broken link


def _models(candidates: list[Candidate], files: SourceFiles, options: ReadOptions) -> list[Path]:
    """List the candidates that are models.

    One that is damaged or unreadable can count, or an older one would stand in unnoticed.
    """
    has_convention = any(each.convention for each in candidates)

    def could_be(path: Path) -> bool:
        if _is_readable(path):
            return is_model(path, files, options)
        return not has_convention and path.is_file() and path.suffix.lower() in WEIGHT_SUFFIXES

    return [c.path for c in candidates if c.convention or could_be(c.path)]


def _is_readable(path: Path) -> bool:
    return os.access(path, os.R_OK)


def is_model(path: Path, files: SourceFiles, options: ReadOptions) -> bool:
    """Tell whether a file can be read, and holds a model that a format or --model could take."""
    if not (path.is_file() and _is_readable(path)) or (kind := sniff(path)) in (None, Kind.TAR):
        return False
    if kind is Kind.PICKLE and not re.search(rb"torch|kernel", map_file(path)[: 2**16]):
        return False  # data, which is slow to read
    trial = SourceFiles(files.scratch)  # what is merely looked at is no part of the source
    try:
        state = open_weights(path, trial, options.get("weights"))
        if options.get("model") is not None:  # then any names will do, but an optimizer's
            return any("." in key and not key.startswith("state.") for key in state.tensors)
        return bool(detection.claimants(Source(path, state, trial, options)))
    except CheckpointError:
        return False
