"""Flax's msgpack files. The msgpack library would copy every array, so the maps are walked here."""

import mmap
from pathlib import Path
from typing import Any

import msgpack

from hf_gpt2_port.containers.contents import Contents, expect, torch_dtype, view
from hf_gpt2_port.containers.source_files import SourceFiles
from hf_gpt2_port.errors import parsing
from hf_gpt2_port.model.tensors import LazyTensor, join
from hf_gpt2_port.plumbing import limits

MAP_TAGS = {*range(0x80, 0x90), 0xDE, 0xDF}
# By tag, how many bytes give the length that follows.
EXTENSION_TAGS = {0xC7: 1, 0xC8: 2, 0xC9: 4, 0xD7: 0, 0xD8: 0}
BINARY_TAGS = {0xC4: 1, 0xC5: 2, 0xC6: 4}
ARRAY_EXTENSIONS = (1, 3)
TRIPLE = 0x93
CHUNKED = "__msgpack_chunked_array__"


def read_msgpack(path: Path, files: SourceFiles) -> Contents:
    """Read a Flax msgpack file, whose arrays stay mapped."""
    walker = _Walker(path, files.map(path))
    with parsing(path, "a Flax msgpack file"):
        tree = walker.value(0)
        if walker.stream.read(1):
            raise ValueError("bytes follow its end")
    return Contents(tree)


class _Walker:
    def __init__(self, path: Path, stream: mmap.mmap) -> None:
        self.path, self.stream, self.visited = path, stream, 0

    def value(self, depth: int) -> Any:
        self.visited += 1
        limits.enforce(self.path, "entries", self.visited, limits.ENTRIES)
        limits.enforce(self.path, "levels of nesting", depth, limits.NESTING)
        tag = self.stream[self.stream.tell()]
        if tag in EXTENSION_TAGS:
            return self.array()
        if tag not in MAP_TAGS:
            return self.small(msgpack.Unpacker.unpack)
        count = self.small(msgpack.Unpacker.read_map_header)
        limits.enforce(self.path, "entries", count, limits.ENTRIES)
        entries = {self.name(): self.value(depth + 1) for _ in range(count)}
        return _joined(entries) if CHUNKED in entries else entries

    def name(self) -> str:
        return expect(self.small(msgpack.Unpacker.unpack), str)

    def array(self) -> LazyTensor:
        """Read an extension that holds [shape, dtype name, bytes]."""
        self.length(EXTENSION_TAGS)
        if self.stream.read_byte() not in ARRAY_EXTENSIONS or self.stream.read_byte() != TRIPLE:
            raise ValueError("an extension that is not an array")
        shape, dtype = self.small(msgpack.Unpacker.unpack), self.name()
        size = self.length(BINARY_TAGS)
        tensor = view(self.path, self.stream, self.stream.tell(), shape, torch_dtype(dtype))
        if tensor.nbytes != size:
            raise ValueError("an array's shape and size disagree")
        self.stream.seek(self.stream.tell() + size)
        return tensor

    def length(self, tags: dict[int, int]) -> int:
        return int.from_bytes(self.stream.read(tags[self.stream.read_byte()]), "big")

    def small(self, read: Any) -> Any:
        start, unpacker = self.stream.tell(), msgpack.Unpacker(max_buffer_size=limits.NAME_LENGTH)
        unpacker.feed(self.stream.read(limits.NAME_LENGTH))
        value = read(unpacker)
        self.stream.seek(start + unpacker.tell())
        return value


def _joined(entries: dict[str, Any]) -> LazyTensor:
    """Join the flat chunks of an array above 1 GiB. Flax writes lists as maps from "0" up."""
    lists = (expect(entries[key], dict) for key in ("chunks", "shape"))
    chunks, shape = ([each[str(n)] for n in range(len(each))] for each in lists)
    if not all(type(length) is int and length > 0 for length in shape):
        raise ValueError("an array has an impossible shape")
    return join([expect(chunk, LazyTensor) for chunk in chunks], 0).reshaped(*shape)
