"""TensorFlow checkpoints (tensor bundles), mapped and read without TensorFlow."""

import mmap
from functools import cache
from pathlib import Path

from hf_gpt2_port.containers.contents import Contents, torch_dtype, view
from hf_gpt2_port.containers.source_files import SourceFiles
from hf_gpt2_port.containers.tf_index import WHOLE_AXIS, Entry, read_index, slice_key
from hf_gpt2_port.errors import damaged, parsing
from hf_gpt2_port.model.tensors import LazyTensor
from hf_gpt2_port.model.tiles import Tile, assembled, covers
from hf_gpt2_port.plumbing import limits, progress
from hf_gpt2_port.plumbing.paths import beside


def read_bundle(path: Path, files: SourceFiles) -> Contents:
    """Read the variables that an index lists, and assemble those that are sliced."""
    index = read_index(files.use(path))

    @cache
    def shard(number: int) -> tuple[Path, mmap.mmap]:
        name = index.shard_name(path.name, number)
        data = beside(path, name) or path.with_name(name)
        return data, files.map(data)

    def stored(entry: Entry) -> LazyTensor:
        tensor = view(*shard(entry.shard), entry.offset, entry.shape, torch_dtype(str(entry.dtype)))
        if tensor.nbytes != entry.size:
            raise ValueError("a tensor's shape and size disagree")
        return tensor

    def variable(key: bytes, entry: Entry) -> LazyTensor | None:
        if entry.dtype is None:
            return None
        if not entry.slices:
            return stored(entry)
        limits.enforce(path, "slices of one variable", len(entry.slices), limits.SLICES)
        limits.enforce(path, "axes in one tensor", len(entry.shape), limits.AXES)
        return _assembled(entry, [stored(index.entries[slice_key(key, s)]) for s in entry.slices])

    with parsing(path, "a TensorFlow index"):
        named = {k: entry for k, entry in index.entries.items() if not k.startswith(b"\0")}
        tree = {key.decode(): variable(key, entry) for key, entry in named.items()}

    def verify_checksums() -> None:
        for key, entry in progress.track(index.entries.items(), "Checking"):
            if entry.dtype and not entry.slices and not entry.is_intact(shard(entry.shard)[1]):
                name = key.lstrip(b"\0").partition(b"\0")[0].decode(errors="replace")
                raise damaged(shard(entry.shard)[0], f"{name} fails its checksum")

    return Contents(tree, verify_checksums)


def _assembled(entry: Entry, parts: list[LazyTensor]) -> LazyTensor:
    tiles = []
    for extents, part in zip(entry.slices, parts, strict=True):
        axes = zip(extents, entry.shape, strict=True)
        if part.shape != tuple(
            full if length == WHOLE_AXIS else length for (_, length), full in axes
        ):
            raise ValueError("a slice of a variable does not have its recorded shape")
        tiles.append(Tile(tuple(start for start, _ in extents), part))
    if not covers(entry.shape, tiles) or len({part.dtype for part in parts}) > 1:
        raise ValueError("the slices of a variable do not cover it exactly")
    return assembled(entry.shape, parts[0].dtype, tiles)
