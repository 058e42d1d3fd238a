"""Megatron-LM's tensor and pipeline ranks, merged into the state dict of a single one."""

import re
from pathlib import Path

from hf_gpt2_port.containers.sniffing import Kind
from hf_gpt2_port.errors import CheckpointError, MissingSettingError, unsupported
from hf_gpt2_port.formats.toolkit import Source
from hf_gpt2_port.formats.toolkit.settings import whole_number
from hf_gpt2_port.model.tensors import LazyTensor, join
from hf_gpt2_port.plumbing import limits
from hf_gpt2_port.plumbing.paths import pointed_to

RANK = re.compile(r"mp_rank_(\d\d)(?:_(\d\d\d))?")
LAYER = re.compile(r"(?<=\.layers\.)\d{1,4}(?=\.)")
# Whatever matches neither is the same on every rank.
SPLIT_ROWS = re.compile(
    r"word_embeddings(_for_head)?\.weight$|dense_h_to_4h\.|output_layer\.weight$|linear_fc1\.(weight|bias)$"
)
SPLIT_COLUMNS = re.compile(r"\.(dense|dense_4h_to_h|linear_proj|linear_fc2)\.weight$")
FUSED = re.compile(r"\.(query_key_value|linear_qkv)\.(weight|bias)$")
# In a distributed checkpoint, one tensor has every layer along its first axis.
STACKED = re.compile(r"(?<=\.layers\.)(?=\D)")
# By checkpoint_version, the axes that the rows of one rank's fused projection stand for.
QKV_ORDERS = {
    0: ("part", "head", "channel"),
    1: ("head", "channel", "part"),
    2: ("head", "part", "channel"),
    3: ("head", "part", "channel"),
}


def is_current(path: Path) -> bool:
    """Tell whether a rank's file is of the save that Megatron's tracker file names."""
    folder = path.absolute().parent
    save = folder.parent if RANK.fullmatch(folder.name) else folder
    latest = pointed_to(save.parent / "latest_checkpointed_iteration.txt")
    return latest is not None and save.name in (latest, f"iter_{latest:0>7}")


def width(source: Source) -> int:
    """Count the tensor ranks."""
    return _counts(source)[0]


def merge(source: Source) -> tuple[dict[str, LazyTensor], list[str]]:
    """Return the tensors of all ranks merged, and the steps that were taken."""
    stages = [
        [source.open(path) if path else source for path in row] for row in _rank_files(source)
    ]
    # Where the weights were taken out of their file, this name still dates them after version 2.
    usual = 3 if any(".self_attention." in key for key in source.tensors) else 0
    version = source.state.beside.get("checkpoint_version", usual)
    if not isinstance(version, int | float) or version not in QKV_ORDERS:
        raise unsupported(source.origin, "an unknown checkpoint_version", "Use NVIDIA's own tools.")
    merged: dict[str, LazyTensor] = {}
    for ranks in stages:
        first_layer = len({found[0] for key in merged if (found := LAYER.search(key))})
        for rank in ranks:
            _require_same_save(source, ranks[0], rank)
        shards = [_unstacked(rank) for rank in ranks]
        for key in shards[0]:
            name = _renumbered(key, first_layer)
            try:
                merged[name] = _joined(source, key, [each[key] for each in shards], int(version))
            except (KeyError, ValueError) as error:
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


def _counts(source: Source) -> tuple[int, int]:
    """Count the tensor ranks and the pipeline stages that the model was trained on."""
    args, where = source.entry("args"), f"args of {source.origin}"
    if not args:
        folder = (source.path or Path()).absolute().parent
        names = (p.name for p in folder.parent.iterdir()) if RANK.fullmatch(folder.name) else ()
        seen = [(int(f[1]), int(f[2] or 0)) for f in map(RANK.fullmatch, names) if f] or [(0, 0)]
        last_rank, last_stage = map(max, zip(*seen, strict=True))
        return last_rank + 1, last_stage + 1
    tensor, pipeline = "tensor_model_parallel_size", "pipeline_model_parallel_size"
    return (
        whole_number(where, tensor, args.get(tensor, args.get("model_parallel_size", 1))) or 1,
        whole_number(where, pipeline, args.get(pipeline, 1)) or 1,
    )


def _rank_files(source: Source) -> list[list[Path | None]]:
    """List the files by stage, then by tensor rank, with None for the one that is open."""
    path, (tensor_ranks, stages) = (source.path or Path()).absolute(), _counts(source)
    limits.enforce(source.origin, "ranks", tensor_ranks * stages, limits.SLICES)
    if tensor_ranks * stages == 1 or source.state.kind is Kind.DISTRIBUTED:  # that one is whole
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


def _unstacked(rank: Source) -> dict[str, LazyTensor]:
    tensors = {}
    for key, tensor in rank.tensors.items():
        if not (STACKED.search(key) and tensor.shape):
            tensors[key] = tensor
            continue
        limits.enforce(rank.origin, "blocks", tensor.shape[0], limits.LAYERS)
        for n in range(tensor.shape[0]):
            tensors[STACKED.sub(f"{n}.", key)] = tensor.narrowed(0, n, 1).reshaped(
                *tensor.shape[1:]
            )
    return tensors


def _renumbered(key: str, first_layer: int) -> str:
    """Give a key its layer's number in the whole model. Each stage counts from zero."""
    return LAYER.sub(lambda number: str(int(number[0]) + first_layer), key)


def _joined(source: Source, key: str, shards: list[LazyTensor], version: int) -> LazyTensor:
    if FUSED.search(key):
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
