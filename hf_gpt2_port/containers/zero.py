"""DeepSpeed's ZeRO checkpoints.

Up to stage 2 the first file has whole weights. In stage 3 it has only their shapes: of each
parameter in turn, each rank's optimizer holds the next ceil(size / ranks) values.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from hf_gpt2_port.containers.contents import Contents, expect, require_shape
from hf_gpt2_port.containers.pickles import fields
from hf_gpt2_port.containers.source_files import SourceFiles
from hf_gpt2_port.containers.state_dicts import walk
from hf_gpt2_port.containers.torch_file import read_zip
from hf_gpt2_port.errors import CheckpointError, foreign_rank, parsing, unsupported
from hf_gpt2_port.model.tensors import LazyTensor, join
from hf_gpt2_port.plumbing import limits
from hf_gpt2_port.plumbing.paths import beside

WHOLE_MODEL = "mp_rank_00_model_states.pt"
FIRST_FILES = rf"(zero_pp_rank_0_)?{re.escape(WHOLE_MODEL)}"
RANK_FILE = re.compile(r"(?:bf16_)?zero_pp_rank_(\d{1,6})_mp_rank_00_(model|optim)_states\.pt")
# What the ranks of one save agree on, besides the sizes of their tensors.
OF_ONE_SAVE = re.compile(r"(^|\.)(ds_config\..+|ds_version|partition_count|(global_)?steps?|lr)$")
# DeepSpeed's own bookkeeping, whose names could be taken for weights or for a model's settings.
OWN_ENTRIES = ("frozen_param_fragments", "frozen_param_shapes", "param_shapes", "shared_params")


def rank_file(rank: int, part: str) -> str:
    """Name the file with a rank's "model" or "optim" states."""
    return f"zero_pp_rank_{rank}_mp_rank_00_{part}_states.pt"


def is_deepspeed(tree: Any) -> bool:
    """Tell whether a torch file is one in which DeepSpeed saves the model."""
    return isinstance(tree, dict) and {"module", "dp_world_size", "mp_world_size"} <= tree.keys()


def with_whole_weights(path: Path, contents: Contents, files: SourceFiles) -> Contents:
    """Put the whole weights under `module`, from the other ranks if they are spread over those."""
    tree, checks = contents.tree, [contents.verify_checksums]
    if tree["mp_world_size"] != 1 or not fields(tree["module"]):
        variant = "a DeepSpeed checkpoint with tensor or pipeline parallelism"
        raise unsupported(path, variant, "Consolidate it with the tools of its trainer.")
    stored = fields(tree["module"])
    if any(isinstance(tensor, LazyTensor) and tensor.shape == (0,) for tensor in stored.values()):
        with parsing(path, "a ZeRO-3 checkpoint"):
            ranks = _ranks(path, tree, files)
            trees, count = [rank.tree for rank in ranks], tree["dp_world_size"]
            stored = _gathered(path, trees[:count], trees[count:])
        checks = [rank.verify_checksums for rank in ranks]

    def verify_checksums() -> None:
        for check in filter(None, checks):
            check()

    rest = {key: value for key, value in tree.items() if key not in (*OWN_ENTRIES, "ds_config")}
    return replace(contents, tree=rest | {"module": stored}, verify_checksums=verify_checksums)


def _ranks(path: Path, tree: dict[Any, Any], files: SourceFiles) -> list[Contents]:
    """Open each rank's model file, then each optimizer's. Refuse a missing or a foreign one."""
    count = expect(tree["dp_world_size"], int)
    limits.enforce(path, "ranks", count, limits.SLICES)
    for other in sorted(path.parent.iterdir()):
        if (found := RANK_FILE.fullmatch(other.name)) and int(found[1]) >= count:
            raise foreign_rank(other, f"{path.name} is one of only {count} ranks")
    ranks, marks = [], _marks(path, tree)
    for name in (rank_file(rank, part) for part in ("model", "optim") for rank in range(count)):
        file = beside(path, name) or beside(path, f"bf16_{name}")
        if file is None:
            raise CheckpointError(
                f"{path} is one of {count} ranks, and {name} is missing.",
                "In ZeRO stage 3, all of them hold weights: copy the step's whole folder.",
            )
        ranks.append(read_zip(file, files))
        own = _marks(file, ranks[-1].tree)
        if differing := [key for key, mark in own.items() if marks.setdefault(key, mark) != mark]:
            raise foreign_rank(file, f"its {differing[0]} is not that of the other ranks")
    return ranks


def _marks(path: Path, tree: Any) -> dict[str, Any]:
    marks: dict[str, Any] = {}
    for name, value in walk(path, tree):
        if isinstance(value, LazyTensor):
            is_step = OF_ONE_SAVE.search(name) and not value.shape
            marks[name] = value.load().item() if is_step else value.shape
        elif isinstance(value, str | int | float) and OF_ONE_SAVE.search(name):
            marks[name] = value
    return marks


def _gathered(path: Path, models: list[Any], optimizers: list[Any]) -> dict[Any, Any]:
    first, count = expect(models[0], dict), len(models)
    groups = first["param_shapes"] or []
    listed = groups if isinstance(groups, list) else [groups]  # one dict, until 2021
    shapes = {n: require_shape(path, s) for group in listed for n, s in expect(group, dict).items()}
    lengths = [-(-math.prod(shape) // count) for shape in shapes.values()]
    shares = []
    for rank, optimizer in enumerate(optimizers):
        stored = fields(fields(optimizer)["optimizer_state_dict"])["fp32_flat_groups"]
        flat = [expect(group, LazyTensor) for group in expect(stored, list)]
        if sum(math.prod(group.shape) for group in flat) != sum(lengths):
            file = path.with_name(rank_file(rank, "optim"))
            raise foreign_rank(file, f"its size is not that of the parameters in {path.name}")
        shares.append(_cut(flat, lengths))
    whole = {
        name: _joined(parts, shapes[name]) for name, *parts in zip(shapes, *shares, strict=True)
    }
    for name, shape in fields(first.get("frozen_param_shapes")).items():
        parts = [fields(fields(model)["frozen_param_fragments"])[name] for model in models]
        whole[name] = _joined(parts, require_shape(path, shape))
    shared = fields(first.get("shared_params"))
    whole |= {name: whole[str(twin)] for name, twin in shared.items() if str(twin) in whole}
    # The rest are buffers, which are whole, and placeholders of a tied head.
    kept = {n: v for n, v in fields(first["module"]).items() if getattr(v, "shape", None) != (0,)}
    return kept | whole


def _cut(groups: list[LazyTensor], lengths: list[int]) -> Iterator[LazyTensor]:
    """Cut one rank's groups into its share of each parameter. None spans two groups."""
    pending, at = list(groups), 0
    for length in lengths:
        while length and at == pending[0].shape[0]:
            del pending[0]
            at = 0
        if len(pending[0].shape) != 1 or at + length > pending[0].shape[0]:
            raise ValueError("a parameter reaches past the end of its group")
        yield pending[0].narrowed(0, at, length)
        at += length


def _joined(shares: list[LazyTensor], shape: tuple[int, ...]) -> LazyTensor:
    flat = join([expect(share, LazyTensor) for share in shares], 0)
    if flat.shape[1:] or not 0 <= flat.shape[0] - math.prod(shape) < len(shares):
        raise ValueError("the ranks' shares of a parameter do not add up to it")
    return flat.narrowed(0, 0, math.prod(shape)).reshaped(*shape)
