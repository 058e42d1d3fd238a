"""Megatron-LM's tensor and pipeline ranks, merged into the state dict of a single one."""

import re
from pathlib import Path

from hf_gpt2_port.errors import CheckpointError, MissingSettingError, unsupported
from hf_gpt2_port.formats.toolkit import Source
from hf_gpt2_port.formats.toolkit.settings import whole_number
from hf_gpt2_port.model.tensors import LazyTensor, join
from hf_gpt2_port.plumbing import limits

RANK = re.compile(r"mp_rank_(\d\d)(?:_(\d\d\d))?")
LAYER = re.compile(r"(?<=\.layers\.)\d{1,4}(?=\.)")
# Whatever matches neither is the same on every rank.
SPLIT_ROWS = re.compile(r"word_embeddings(_for_head)?\.weight$|dense_h_to_4h\.")
SPLIT_COLUMNS = re.compile(r"\.(dense|dense_4h_to_h)\.weight$")
# By checkpoint_version, the axes that the rows of one rank's fused projection stand for.
QKV_ORDERS = {
    0: ("part", "head", "channel"),
    1: ("head", "channel", "part"),
    2: ("head", "part", "channel"),
    3: ("head", "part", "channel"),
}


def is_current(path: Path) -> bool:
    """Tell whether a rank's file is of the save that Megatron's tracker file names."""
    save = path.absolute().parent.parent
    tracker = save.parent / "latest_checkpointed_iteration.txt"
    if not tracker.is_file():
        return False
    with tracker.open(encoding="utf-8-sig", errors="replace") as file:
        latest = file.read(64).strip()
    return save.name in (latest, f"iter_{latest:0>7}")


def width(source: Source) -> int:
    """Count the tensor ranks."""
    return len(_rank_files(source)[0])


def merge(source: Source) -> tuple[dict[str, LazyTensor], list[str]]:
    """Return the tensors of all ranks merged, and the steps that were taken."""
    stages = [
        [source.open(path) if path else source for path in row] for row in _rank_files(source)
    ]
    version = source.state.beside.get("checkpoint_version", 0)
    if not isinstance(version, int | float) or version not in QKV_ORDERS:
        raise unsupported(source.origin, "an unknown checkpoint_version", "Use NVIDIA's own tools.")
    merged: dict[str, LazyTensor] = {}
    for ranks in stages:
        first_layer = len({found[0] for key in merged if (found := LAYER.search(key))})
        for rank in ranks:
            _require_same_save(source, ranks[0], rank)
        for key in ranks[0].tensors:
            name = _renumbered(key, first_layer)
            try:
                merged[name] = _joined(source, key, [r.tensors[key] for r in ranks], int(version))
            except ValueError as error:
                raise CheckpointError(
                    f"In {ranks[0].origin}, {key} has a shape that does not fit its heads or the "
                    "other ranks. Check that they all come from the same save."
                ) from error
    steps = []
    if source.companions:
        steps.append(f"merged {len(stages[0])} tensor and {len(stages)} pipeline ranks")
    if version:
        steps.append("put the fused rows in query, key, value order")
    return merged, steps


def _rank_files(source: Source) -> list[list[Path | None]]:
    """List the files by stage, then by tensor rank, with None for the one that is open."""
    args, where = source.entry("args"), f"args of {source.origin}"
    path = (source.path or Path()).absolute()
    own = RANK.fullmatch(path.parent.name)
    siblings = map(RANK.fullmatch, (p.name for p in path.parent.parent.iterdir())) if own else []
    seen = [(int(found[1]), int(found[2] or 0)) for found in siblings if found] or [(0, 0)]
    tensor_ranks = args.get("tensor_model_parallel_size", args.get("model_parallel_size", 1))
    tensor_ranks = whole_number(where, "tensor_model_parallel_size", tensor_ranks)
    stages = whole_number(
        where, "pipeline_model_parallel_size", args.get("pipeline_model_parallel_size", 1)
    )
    if not args:
        tensor_ranks, stages = (1 + max(numbers) for numbers in zip(*seen, strict=True))
    limits.enforce(source.origin, "ranks", tensor_ranks * stages, limits.SLICES)
    if tensor_ranks * stages <= 1:
        return [[None]]

    def locate(rank: int, stage: int) -> Path | None:
        folder = f"mp_rank_{rank:02d}" + (f"_{stage:03d}" if stages > 1 else "")
        file = path.parent.parent / folder / path.name
        if not file.is_file():
            raise CheckpointError(
                f"{source.origin} is one of {tensor_ranks * stages} ranks, and "
                f"{folder}/{path.name} is missing. Copy the whole iteration's folder."
            )
        return None if file == path else file

    return [[locate(rank, stage) for rank in range(tensor_ranks)] for stage in range(stages)]


def _require_same_save(source: Source, first: Source, rank: Source) -> None:
    saved_at = [each.state.beside.get("iteration") for each in (source, rank)]
    if rank.tensors.keys() != first.tensors.keys() or saved_at[0] != saved_at[1]:
        raise CheckpointError(
            f"{rank.origin} has other tensors or another iteration than the other ranks. "
            "Check that they all come from the same save."
        )


def _renumbered(key: str, first_layer: int) -> str:
    """Give a key its layer's number in the whole model. Each stage counts from zero."""
    return LAYER.sub(lambda number: str(int(number[0]) + first_layer), key)


def _joined(source: Source, key: str, shards: list[LazyTensor], version: int) -> LazyTensor:
    if ".query_key_value." in key:
        heads = _head_count(source) // len(shards) if version else 1  # version 0 needs no count
        thirds = [_thirds(shard, heads, QKV_ORDERS[version]) for shard in shards]
        return join([third for part in zip(*thirds, strict=True) for third in part], 0)
    if SPLIT_ROWS.search(key):
        return join(shards, 0)
    return join(shards, 1) if SPLIT_COLUMNS.search(key) else shards[0]


def _thirds(shard: LazyTensor, heads: int, order: tuple[str, ...]) -> list[LazyTensor]:
    rows, *rest = shard.shape
    lengths = {"part": 3, "head": heads, "channel": rows // (3 * max(heads, 1))}
    split = shard.reshaped(*(lengths[axis] for axis in order), *rest)
    return [split.narrowed(order.index("part"), n, 1).reshaped(rows // 3, *rest) for n in range(3)]


def _head_count(source: Source) -> int:
    count = source.entry("args").get("num_attention_heads") or source.options.get("n_head")
    if count is None:
        raise MissingSettingError(
            f"{source.origin} has no args, and the order of its attention rows depends on the "
            "head count. Pass --n-head."
        )
    return whole_number(source.origin, "num_attention_heads", count)
