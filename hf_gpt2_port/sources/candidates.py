"""Rank checkpoints by their names alone, which is all that there is of those still on the Hub."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from hf_gpt2_port.errors import CheckpointError, some
from hf_gpt2_port.formats.registry import all_formats
from hf_gpt2_port.formats.toolkit.format import RunFiles

POINTERS = ("checkpoint", "latest_checkpointed_iteration.txt")
WEIGHT_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".safetensors", ".h5", ".msgpack", ".index")
NOT_A_MODEL = re.compile(
    r"(optim|sched|scaler|rng_state|training_args|adapter_model|openvino)[^.]*\..*|(train|val)\.bin"
)
BUNDLE_PART = re.compile(r"(.+)\.(meta|data-\d+-of-\d+)")
SHARD = re.compile(r"(.+)-\d{5}-of-(\d{5})(\.(safetensors|bin|h5|msgpack))")


@dataclass(frozen=True)
class Candidate:
    """A file that may be a checkpoint, and what its name says of its place in a run."""

    path: Path
    run: tuple[str, ...]  # the same for the checkpoints of one training run
    rank: tuple[int, ...] = ()  # within the run, the highest wins
    convention: RunFiles | None = None

    @property
    def save(self) -> object:
        """What the files of one checkpoint, such as its ranks, have in common."""
        return self.run, self.rank

    @property
    def looks_like_weights(self) -> bool:
        """Whether its name is one that a model's weights would have."""
        has_suffix = self.path.suffix.lower() in WEIGHT_SUFFIXES
        return bool(self.convention or (has_suffix and not NOT_A_MODEL.fullmatch(self.path.name)))


@dataclass(frozen=True)
class Obtained:
    """Where an address's files are on this machine."""

    path: Path
    # Of a repository: how far up its files are the checkpoint's, and the others that it has.
    top: Path | None = None
    others: list[str] = field(default_factory=list)


def entry_name(name: str) -> str:
    """Name the file that lists the others, given any of a checkpoint's files."""
    if part := BUNDLE_PART.fullmatch(name):
        return f"{part[1]}.index"
    if (shard := SHARD.fullmatch(name)) and int(shard[2]) > 1:
        return f"{shard[1]}{shard[3]}.index.json"
    return name


def candidate(path: Path, folder: Path) -> Candidate:
    """Place a file in its run, by the first trainer's convention that its name follows."""
    name = path.relative_to(folder).as_posix()
    for convention in (format.run_files for format in all_formats()):
        for position, pattern in enumerate(convention.patterns if convention else ()):
            if convention and (match := re.search(rf"(?<![^/]){pattern}$", name)):
                groups = match.groupdict()
                run = (name[: match.start()], convention.trainer, groups.get("run") or "")
                # A trainer's final save has no step, and comes after all that have one.
                step = groups.get("step")
                return Candidate(path, run, (not step, int(step or 0), -position), convention)
    return Candidate(path, (name,))


def latest_of_each_run(candidates: list[Candidate]) -> list[Candidate]:
    """Take what the trainer's own pointer names, and otherwise the highest step."""
    current = [c for c in candidates if c.convention and c.convention.is_current(c.path)]
    settled = {each.run[:2] for each in current}
    runs: dict[tuple[str, ...], list[Candidate]] = {}
    for each in [*current, *(c for c in candidates if c.run[:2] not in settled)]:
        runs.setdefault(each.run, []).append(each)
    return [max(run, key=lambda each: each.rank) for run in runs.values()]


def passed_over(candidates: Iterable[Candidate], chosen: Candidate, folder: Path) -> list[str]:
    """Name the other checkpoints, each once and the latest first."""
    saves: dict[object, str] = {}
    for each in sorted(candidates, key=lambda each: each.rank, reverse=True):
        is_beside = each.path.parent == chosen.path.parent and each.path != chosen.path
        if each.looks_like_weights and (each.save != chosen.save or is_beside):
            saves.setdefault(each.save, each.path.relative_to(folder).as_posix())
    return list(saves.values())


def several(shown: object, paths: Iterable[Path], folder: Path) -> CheckpointError:
    """Make the error for a folder in which nothing tells which checkpoint is meant."""
    names = some([path.relative_to(folder).as_posix() for path in paths], 12)
    return CheckpointError(f"{shown} holds several checkpoints: {names}. Pass one of them.")
