"""Rank checkpoints by their names alone, which is all that there is of those still on the Hub."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from hf_gpt2_port.containers import distributed, zero
from hf_gpt2_port.errors import CheckpointError, UsageError, some
from hf_gpt2_port.formats.registry import all_formats
from hf_gpt2_port.formats.toolkit.format import RunFiles
from hf_gpt2_port.plumbing.paths import pointed_to

POINTERS = ("checkpoint", "latest", "latest_checkpointed_iteration.txt")
WEIGHT_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".safetensors", ".h5", ".msgpack", ".index")
NOT_A_MODEL = re.compile(
    r"(optim|sched|scaler|rng_state|training_args|openvino)[^.]*\..*|(train|val)\.bin"
    r"|(common|meta)\.pt"
)
BUNDLE_PART = re.compile(r"(.+)\.(meta|data-\d+-of-\d+)")
SHARD = re.compile(r"(.+)-\d{5}-of-(\d{5})(\.(safetensors|bin|h5|msgpack))")
KERAS_SHARD = re.compile(r"(.+)_\d{5}\.weights\.h5")
ADAPTER = re.compile(r"adapter_model\.(safetensors|bin)")
# Any trainer can save through these, so they belong to no format.
SHARDED_RUNS = [
    RunFiles(
        "DeepSpeed",
        [rf"(global_step(?P<step>\d+)/|(?P<run>[^/]+)/)?{zero.FIRST_FILES}"],
        lambda path: pointed_to(path.absolute().parent.parent / "latest") == path.parent.name,
    ),
    RunFiles(
        "torch", [r"(?<!optimizer_0/)((step|checkpoint)[_-]?(?P<step>\d+)/)?(__0)?\.metadata"]
    ),
]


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
    def step(self) -> int | None:
        """The step that its name gives, if it gives one."""
        return self.rank[1] if self.rank and not self.rank[0] else None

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


def entry_name(name: str, is_there: Callable[[str], object]) -> str:
    """Name the file that lists the others, given any file and a test for those beside it."""
    if part := BUNDLE_PART.fullmatch(name):
        is_v1 = is_there(part[1]) and not is_there(f"{part[1]}.index")
        return part[1] if is_v1 else f"{part[1]}.index"
    if (shard := SHARD.fullmatch(name)) and int(shard[2]) > 1:
        return f"{shard[1]}{shard[3]}.index.json"
    if (shard := KERAS_SHARD.fullmatch(name)) and is_there(f"{shard[1]}.weights.json"):
        return f"{shard[1]}.weights.json"
    if name in distributed.COMMON_FILES and is_there(".metadata"):
        return ".metadata"
    if distributed.RANK_FILE.fullmatch(name) or distributed.RANK_METADATA.fullmatch(name):
        return (
            "__0.metadata"
            if is_there("__0.metadata") and not is_there(".metadata")
            else ".metadata"
        )
    if zero.RANK_FILE.fullmatch(name):
        return zero.WHOLE_MODEL if is_there(zero.WHOLE_MODEL) else zero.rank_file(0, "model")
    return name


def is_adapter_file(path: Path) -> bool:
    """Tell whether a file is named as peft names an adapter's weights."""
    return bool(ADAPTER.fullmatch(path.name))


def of_kind(paths: Iterable[Path], *, adapter: bool | None) -> list[Path]:
    """Keep the adapters or all else, unless `adapter` leaves that open or nothing would be left."""
    paths = list(paths)
    return [path for path in paths if adapter in (None, is_adapter_file(path))] or paths


def models_first(paths: list[Path]) -> list[Path]:
    """Drop adapters from a choice that also has a model, which is then asked about them."""
    return of_kind(paths, adapter=False)


def candidate(path: Path, folder: Path) -> Candidate:
    """Place a file in its run, by the first trainer's convention that its name follows."""
    name = path.relative_to(folder).as_posix()
    for convention in (*(format.run_files for format in all_formats()), *SHARDED_RUNS):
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
    latest: dict[object, list[Candidate]] = {}
    for name, run in runs.items():
        last = max(run, key=lambda each: each.rank)
        # Under ZeRO-3, Trainer leaves its last step beside the folders of the earlier ones.
        is_zero = last.step is not None and re.fullmatch(zero.FIRST_FILES, last.path.name)
        latest.setdefault(name[0] if is_zero else name, []).append(last)
    return [max(run, key=lambda each: each.rank) for run in latest.values()]


def passed_over(candidates: Iterable[Candidate], chosen: Candidate, folder: Path) -> list[str]:
    """Name the other checkpoints, each once and the latest first."""
    saves: dict[object, str] = {}
    for each in sorted(candidates, key=lambda each: each.rank, reverse=True):
        is_beside = (
            each.path.parent == chosen.path.parent
            and each.path.name.removesuffix(".index.json") != chosen.path.name
            and each.path != chosen.path
        )
        if each.looks_like_weights and (each.save != chosen.save or is_beside):
            saves.setdefault(each.save, each.path.relative_to(folder).as_posix())
    return list(saves.values())


def several(shown: object, paths: Iterable[Path], folder: Path) -> CheckpointError:
    """Make the error for a folder in which nothing tells which checkpoint is meant."""
    names = some([path.relative_to(folder).as_posix() for path in paths], 12)
    return CheckpointError(f"{shown} holds several checkpoints: {names}. Pass one of them.")


def adapter_as_base(origin: object) -> UsageError:
    """Make the error for an adapter that was passed with --adapter or --no-adapter beside it."""
    return UsageError(f"{origin} is an adapter itself. Pass it alone, or its base with -i.")
