"""torch.distributed.checkpoint, as FSDP and Megatron Core write it.

A hidden file lists each tensor's chunks. Each chunk is a whole torch file, inside one rank's file.
"""

import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from torch import Tensor

from hf_gpt2_port.containers.contents import Contents, Opaque, expect, require_shape, torch_dtype
from hf_gpt2_port.containers.pickles import fields
from hf_gpt2_port.containers.source_files import SourceFiles
from hf_gpt2_port.containers.torch_file import read_zip
from hf_gpt2_port.containers.torch_pickles import read_legacy, read_plain
from hf_gpt2_port.containers.wrapped_settings import TRAINING_STATE
from hf_gpt2_port.errors import damaged, foreign_rank, parsing, unsupported
from hf_gpt2_port.model.tensors import LazyTensor
from hf_gpt2_port.model.tiles import Tile, assembled, covers
from hf_gpt2_port.plumbing import limits
from hf_gpt2_port.plumbing.paths import beside

RANK_METADATA = re.compile(r"__\d+\.metadata")  # with use_collectives=False, in place of .metadata
RANK_FILE = re.compile(r"__\d+_\d+\.distcp")
CONSOLIDATE_IT = "Make one file of it with torch.distributed.checkpoint.format_utils."
# What is not sharded, such as the settings. Megatron Core keeps it in this entry or in the first
# file, and Lightning in the second.
COMMON_ENTRY, COMMON_FILES = "common_state/shard_0_1", ("common.pt", "meta.pt")
OF_ONE_RANK = "/shard_"  # in its key for any other object, such as a random state


@dataclass(frozen=True)
class _Chunk:
    path: Path
    data: memoryview

    def read(self, key: str, files: SourceFiles) -> Any:
        if bytes(self.data[:1]) == b"\x80":
            return read_legacy(self.path, self.data)
        contents = read_zip(self.path, files, (key, self.data))
        if contents.verify_checksums:
            contents.verify_checksums()
        return contents.tree


Chunks = dict[tuple[str, Any], _Chunk]  # by the entry's key and, in a tensor, the chunk's start


def read_distributed(path: Path, files: SourceFiles) -> Contents:
    """Read the state dict as it was saved. A chunk is opened only once its values are needed."""
    if RANK_METADATA.fullmatch(path.name) and beside(path, "__1.metadata"):
        variant = "one of several ranks that saved by themselves (use_collectives=False)"
        raise unsupported(path, variant, "Load it in its trainer, and save it with the default.")
    metadata = fields(read_plain(path, files.map(path)))
    tree: dict[Any, Any] = {}
    with parsing(path, "the metadata of a distributed checkpoint"):
        chunks, entries = (
            _chunks(path, expect(metadata["storage_data"], dict), files),
            expect(metadata["state_dict_metadata"], dict),
        )
        for key, entry in entries.items():
            planned = fields(metadata.get("planner_data")).get(expect(key, str))
            place = expect(planned, tuple) if planned else _place(key)
            limits.enforce(path, "levels of nesting", len(place), limits.NESTING)
            node, names = tree, list(map(_name, place))
            while len(names) > 1 and not TRAINING_STATE.search(str(names[0])):
                node = expect(node.setdefault(names.pop(0), {}), dict)
            if len(names) > 1 or (OF_ONE_RANK in key and key != COMMON_ENTRY):
                node[str(names[0]).partition(OF_ONE_RANK)[0]] = None  # named, and never read
            elif "size" in fields(entry):
                node[names[0]] = _tensor(path, key, fields(entry), chunks, files)
            else:
                node[names[0]] = chunks[key, None].read(key, files)
        if file := next(filter(None, (beside(path, name) for name in COMMON_FILES)), None):
            common = read_zip(file, files)
        else:
            common = Contents(expect(tree.get(COMMON_ENTRY, [{}]), list)[0])
        tree.pop(COMMON_ENTRY, None)
        return Contents(fields(common.tree) | tree, common.verify_checksums)


def _name(key: Any) -> str | int:
    if not isinstance(key, str | int):
        raise ValueError("a key is not a name")
    return key


def _place(key: str) -> list[str]:
    """Set the optimizer's state apart in a state dict that was saved flat."""
    found = re.fullmatch(r"(?:chained_\d+\.)?(optimizer)\..+", key)
    return [found[1], key] if found else [key]


def _chunks(path: Path, stored: dict[Any, Any], files: SourceFiles) -> Chunks:
    """Find every chunk, and refuse a rank's file that its chunks do not fill exactly."""
    limits.enforce(path, "chunks", len(stored), limits.ENTRIES)
    ranks: dict[str, list[tuple[int, int, dict[Any, Any]]]] = {}
    for index, place in ((fields(index), fields(place)) for index, place in stored.items()):
        if place.get("transform_descriptors"):
            raise unsupported(path, "a compressed distributed checkpoint", CONSOLIDATE_IT)
        if not RANK_FILE.fullmatch(name := expect(place["relative_path"], str)):
            raise ValueError("it names a file that is not a rank's")
        offset, length = (expect(place[key], int) for key in ("offset", "length"))
        ranks.setdefault(name, []).append((offset, length, index))
    limits.enforce(path, "ranks", len(ranks), limits.SLICES)
    for other in sorted(path.parent.glob("__*.distcp")):
        if other.name not in ranks and other.stat().st_size:
            raise foreign_rank(other, f"{path.name} does not list it")
    chunks = {}
    for name, spans in ranks.items():
        file = beside(path, name) or path.with_name(name)
        buffer, end = memoryview(files.map(file)), 0
        if bytes(buffer[8:9]) == b"{":
            raise unsupported(path, "a distributed checkpoint in safetensors", CONSOLIDATE_IT)
        for offset, length, index in sorted(spans, key=lambda span: span[:2]):
            if offset != end or length < 0:
                raise ValueError(f"the chunks of {name} do not follow each other")
            end, start = offset + length, index.get("offset")
            start = start if start is None else require_shape(path, start)
            chunks[str(_name(index["fqn"])), start] = _Chunk(file, buffer[offset:end])
        if end != len(buffer):
            raise foreign_rank(file, f"it has {len(buffer):,} bytes, and {path.name} says {end:,}")
    return chunks


def _tensor(
    path: Path, key: str, entry: dict[Any, Any], chunks: Chunks, files: SourceFiles
) -> LazyTensor:
    properties, shape = entry["properties"], require_shape(path, entry["size"])
    # Its state has been a tuple since torch 2.2.
    named = fields(properties).get("dtype") or expect(expect(properties, Opaque).state, tuple)[0]
    dtype = torch_dtype(expect(named, Opaque).name.removeprefix("torch."))

    def tile(start: tuple[int, ...], sizes: tuple[int, ...]) -> Tile | None:
        if 0 in sizes or (chunk := chunks.pop((key, start), None)) is None:
            return None

        @cache
        def load() -> Tensor:
            found = chunk.read(key, files)
            if not isinstance(found, LazyTensor) or (found.shape, found.dtype) != (sizes, dtype):
                raise foreign_rank(chunk.path, f"its part of {key} has another shape or dtype")
            return found.load()

        values = LazyTensor(sizes, dtype, load)
        if values.nbytes > len(chunk.data):
            raise ValueError(f"a chunk of {key} is larger than its bytes")
        return Tile(start, values)

    listed = (fields(chunk) for chunk in expect(entry["chunks"], list))
    found = (tile(*(require_shape(path, c[part]) for part in ("offsets", "sizes"))) for c in listed)
    tiles = list(filter(None, found))
    if not covers(shape, tiles):
        raise damaged(path, f"the chunks of {key} leave a gap or overlap")
    return assembled(shape, dtype, tiles)
