"""Find the checkpoint that a path means: a file, a TensorFlow prefix, a folder or an archive."""

import os
import re
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from hf_gpt2_port import limits, record
from hf_gpt2_port.containers import archives
from hf_gpt2_port.containers.opening import is_archive, open_weights
from hf_gpt2_port.errors import CheckpointError, some
from hf_gpt2_port.files import SourceFiles
from hf_gpt2_port.formats import detection
from hf_gpt2_port.formats.base import RunFiles, Source
from hf_gpt2_port.options import ReadOptions
from hf_gpt2_port.paths import beside
from hf_gpt2_port.sniffing import Kind, refuse_placeholder, sniff

POINTERS = ("checkpoint", "latest_checkpointed_iteration.txt")
WEIGHT_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".safetensors", ".h5", ".msgpack", ".index")
IRRELEVANT = re.compile(r"\..*|__MACOSX|__pycache__|node_modules|site-packages|lost\+found")
BUNDLE_PART = re.compile(r"(.+)\.(meta|data-\d+-of-\d+)")
SHARD = re.compile(r"(.+)-\d{5}-of-(\d{5})(\.(safetensors|bin|h5|msgpack))")


@dataclass(frozen=True)
class _Candidate:
    path: Path
    run: tuple[str, ...]  # the same for the checkpoints of one training run
    rank: tuple[int, ...] = ()  # within the run, the highest wins
    convention: RunFiles | None = None


def locate(path: Path, files: SourceFiles, options: ReadOptions) -> Path:
    if not _exists(path):
        if index := beside(path, f"{path.name}.index"):
            return index
        raise CheckpointError(
            f"{path} does not exist. Check the path; a model on the Hub is written hf:org/name."
        )
    if path.is_dir():
        return _search(path, path, files, options)
    if not path.is_file():
        raise CheckpointError(f"{path} is not a regular file. Save the checkpoint to one first.")
    if path.name in POINTERS and sniff(path) is None:
        return _search(path.parent, path.parent, files, options)
    if (entry := _entry_file(path)) != path:
        return entry
    refuse_placeholder(path)
    if not is_archive(path):
        return path
    folder = files.unpacking(path, Path(tempfile.mkdtemp(dir=files.scratch)))
    (archives.unpack_zip if sniff(path) is Kind.ZIP else archives.unpack_tar)(path, folder)
    return _search(folder, path, files, options)


def _exists(path: Path) -> bool:
    try:
        path.stat()
    except PermissionError:
        raise
    except (OSError, ValueError):  # also for a name that no file can have
        return False
    return True


def _entry_file(path: Path) -> Path:
    """For one of a checkpoint's several files, the one that lists the others."""
    if part := BUNDLE_PART.fullmatch(path.name):
        name = f"{part[1]}.index"
    elif (shard := SHARD.fullmatch(path.name)) and int(shard[2]) > 1:
        name = f"{shard[1]}{shard[3]}.index.json"
    else:
        return path
    return beside(path, name) or path.with_name(name)


def _search(folder: Path, shown: Path, files: SourceFiles, options: ReadOptions) -> Path:
    """A checkpoint in the folder itself comes before any further down, and ours come last."""
    closed: list[OSError] = []
    paths = list(dict.fromkeys(_entry_file(path) for path in _walk(folder, closed.append)))
    if any(path.suffix == ".distcp" or path.name == "common.pt" for path in paths):
        raise detection.distributed(shown)
    ours = {p for p in {path.parent for path in paths} if p != folder and record.read_record(p)}
    tiers = [
        [path for path in paths if path.parent == folder],
        [path for path in paths if path.parent != folder and path.parent not in ours],
        [path for path in paths if path.parent in ours],
    ]
    others: list[Path] = []
    for tier in tiers:
        if closed and tier is not tiers[0]:  # the latest checkpoint could be in there
            raise closed[0]
        latest = _latest_of_each_run([_candidate(path, folder) for path in tier])
        found = _models(latest, files, options)
        if len(set(map(os.path.realpath, found))) == 1:  # latest.pt may be a link to the other
            return found[0]
        if found:
            names = some([str(path.relative_to(folder)) for path in found], 12)
            raise CheckpointError(f"{shown} holds several checkpoints: {names}. Pass one of them.")
        others += [c.path for c in latest if c.path.suffix.lower() in WEIGHT_SUFFIXES]
    if others:  # reading the likeliest one says what is wrong with it
        return max(others, key=lambda path: path.stat().st_size if path.exists() else 0)
    if (folder / "data.pkl").is_file():
        raise CheckpointError(f"{shown} is an unzipped torch file. Zip the folder and pass that.")
    packed = [
        path.name for path in paths if _is_readable(path) and sniff(path) in (Kind.TAR, Kind.ZIP)
    ]
    hint = f"Pass {packed[0]} itself." if packed else "Pass the folder that the trainer saved to."
    raise CheckpointError(f"There is no checkpoint in {shown}. {hint}")


def _walk(folder: Path, on_error: Callable[[OSError], None]) -> Iterator[Path]:
    seen, count = set(), 0
    for parent, folders, names in os.walk(folder, onerror=on_error, followlinks=True):
        here = Path(parent)
        is_new = here.resolve() not in seen
        seen.add(here.resolve())
        deeper = is_new and len(here.relative_to(folder).parts) < limits.SEARCH_DEPTH
        folders[:] = sorted(name for name in folders if deeper and not IRRELEVANT.fullmatch(name))
        count += len(names) + 1
        if count > limits.SEARCH_FILES:
            raise CheckpointError(
                f"{folder} has more than {limits.SEARCH_FILES:,} files, too many to search. "
                "Pass the checkpoint, or its own folder."
            )
        paths = (here / name for name in sorted(names) if is_new and not IRRELEVANT.fullmatch(name))
        yield from (path for path in paths if path.is_file() or not path.exists())  # a broken link


def _candidate(path: Path, folder: Path) -> _Candidate:
    name = path.relative_to(folder).as_posix()
    for convention in (format.run_files for format in detection.FORMATS.values()):
        for position, pattern in enumerate(convention.patterns if convention else ()):
            if convention and (match := re.search(rf"(?<![^/]){pattern}$", name)):
                groups = match.groupdict()
                run = (name[: match.start()], convention.trainer, groups.get("run") or "")
                # A trainer's final save has no step, and comes after all that have one.
                step = groups.get("step")
                return _Candidate(path, run, (not step, int(step or 0), -position), convention)
    return _Candidate(path, (name,))


def _latest_of_each_run(candidates: list[_Candidate]) -> list[_Candidate]:
    current = [c for c in candidates if c.convention and c.convention.is_current(c.path)]
    settled = {candidate.run[:2] for candidate in current}
    runs: dict[tuple[str, ...], list[_Candidate]] = {}
    for candidate in [*current, *(c for c in candidates if c.run[:2] not in settled)]:
        runs.setdefault(candidate.run, []).append(candidate)
    return [max(run, key=lambda candidate: candidate.rank) for run in runs.values()]


def _models(candidates: list[_Candidate], files: SourceFiles, options: ReadOptions) -> list[Path]:
    """One that is damaged or unreadable can count, or an older one would stand in unnoticed."""
    has_convention = any(candidate.convention for candidate in candidates)

    def could_be(path: Path) -> bool:
        if _is_readable(path):
            return _is_model(path, files, options)
        return not has_convention and path.is_file() and path.suffix.lower() in WEIGHT_SUFFIXES

    return [c.path for c in candidates if c.convention or could_be(c.path)]


def _is_readable(path: Path) -> bool:
    return os.access(path, os.R_OK)


def _is_model(path: Path, files: SourceFiles, options: ReadOptions) -> bool:
    if not path.is_file() or sniff(path) in (None, Kind.TAR, Kind.PICKLE):
        return False
    trial = SourceFiles(files.scratch)  # what is merely looked at is no part of the source
    try:
        return bool(detection.claimants(Source(path, open_weights(path, trial), trial, options)))
    except CheckpointError:
        return False
