"""Every checkpoint in a run's folder, each under a name that stays the same as the run grows."""

import os
import re
from pathlib import Path

from hf_gpt2_port.containers.opening import open_weights
from hf_gpt2_port.containers.source_files import SourceFiles
from hf_gpt2_port.errors import CheckpointError
from hf_gpt2_port.options import ReadOptions
from hf_gpt2_port.sources.candidates import Candidate, of_kind
from hf_gpt2_port.sources.locating import Located, is_model, locate, searched, tiers

DIGITS = re.compile(r"\d+")
SUFFIX = re.compile(r"(\.(weights|safetensors|bin|h5|msgpack)(\.index)?)?\.[a-zA-Z]\w*$")


def every_checkpoint(folder: Path, files: SourceFiles, options: ReadOptions) -> dict[str, Located]:
    """Find the checkpoints, damaged ones too, in the order of their numbers."""
    closed: list[Exception] = []
    paths = searched(folder, closed.append)
    if closed:  # there could be checkpoints in there
        raise closed[0]
    adapter = None if options.get("adapter") is None else False
    inside, below, _ = tiers(of_kind(paths, adapter=adapter), folder)
    # The best first, and a file before a link to it such as latest.pt.
    ranked = sorted(
        (*inside, *below), key=lambda c: (not c.path.is_symlink(), c.rank), reverse=True
    )
    taken: dict[str, Candidate] = {}
    seen: set[object] = set()
    for each in _checkpoints(ranked, files, options):
        name, same = _name(each, folder), {each.save, os.path.realpath(each.path)}
        if name in taken and not each.convention:
            name += each.path.suffix
        if not seen & same:
            taken.setdefault(name, each)
        seen |= same
    if not taken:  # reading the likeliest file says what is wrong
        found = locate(folder, files, options)
        return {found.path.stem: found}
    names = sorted(taken, key=lambda name: DIGITS.sub(lambda number: number[0].zfill(20), name))
    return {name: Located(taken[name].path, folder, paths) for name in names}


def _checkpoints(
    found: list[Candidate], files: SourceFiles, options: ReadOptions
) -> list[Candidate]:
    """Keep the models, and the files that would be models if they could be read."""
    models = {c.path for c in found if c.convention or is_model(c.path, files, options)}
    series = {DIGITS.sub("0", str(path)) for path in models}
    return [
        each
        for each in found
        if DIGITS.sub("0", str(each.path)) in series or (models and _is_damaged(each, files))
    ]


def _is_damaged(candidate: Candidate, files: SourceFiles) -> bool:
    if not candidate.looks_like_weights or candidate.path.suffix == ".bin":  # may well be tokens
        return False
    try:
        open_weights(candidate.path, SourceFiles(files.scratch))
    except (CheckpointError, OSError):
        return True
    return False


def _name(candidate: Candidate, folder: Path) -> str:
    """Name a checkpoint by its path, up to the folder of its step and without its suffix."""
    path = candidate.path.relative_to(folder)
    own = path.as_posix().removeprefix(candidate.run[0])
    if candidate.step is not None and "/" in own:
        name = candidate.run[0] + own.partition("/")[0]
    else:
        name = SUFFIX.sub("", path.as_posix())
    return name.replace("/", "-").strip("-") or "model"
