"""The .index file of a TensorFlow checkpoint: a sorted table of where each tensor's bytes lie."""

import mmap
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path, PureWindowsPath

import google_crc32c
import numpy as np

from hf_gpt2_port.containers.protobuf import Message, read_exactly, read_varint
from hf_gpt2_port.containers.sniffing import TABLE_MAGIC
from hf_gpt2_port.errors import damaged, parsing, unsupported
from hf_gpt2_port.plumbing import limits

FOOTER_SIZE = 48
WHOLE_AXIS = -1
# Other types (strings, variants) have their own framing and checksum rule, and are never weights.
DTYPE_NAMES = {
    1: "float32",
    2: "float64",
    14: "bfloat16",
    19: "float16",
    10: "bool",
    3: "int32",
    4: "uint8",
    5: "int16",
    6: "int8",
    9: "int64",
}
SAVE_AGAIN = "Restore it with TensorFlow and save it again."
Extents = tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class Entry:
    """One variable, or one slice of one."""

    dtype: str | None
    shape: tuple[int, ...]
    shard: int
    offset: int
    size: int
    checksum: int
    # A partitioned variable has no bytes of its own, only a start and a length on each axis.
    slices: tuple[Extents, ...]

    def is_intact(self, shard: mmap.mmap) -> bool:
        """Tell whether the entry's bytes in this data file pass their checksum."""
        stored = np.frombuffer(shard, np.uint8)[self.offset : self.offset + self.size]
        return len(stored) == self.size and masked_crc(stored) == self.checksum


@dataclass(frozen=True)
class Index:
    """A checkpoint's entries, and the number of its data files."""

    shard_count: int
    entries: dict[bytes, Entry]

    def shard_name(self, index_name: str, shard: int) -> str:
        """Return the name of one of the data files."""
        return f"{index_name.removesuffix('.index')}.data-{shard:05d}-of-{self.shard_count:05d}"


def read_index(path: Path) -> Index:
    """Read an .index file, and check its own checksums."""
    limits.enforce(path, "bytes", path.stat().st_size, limits.INDEX_BYTES)
    table = path.read_bytes()
    with parsing(path, "a TensorFlow index"):
        if len(table) < FOOTER_SIZE or not table.endswith(TABLE_MAGIC):
            raise ValueError("it has no footer")
        footer = BytesIO(table[-FOOTER_SIZE:])
        _metaindex, top = (_block(path, table, footer) for _ in range(2))
        values: dict[bytes, bytes] = {}
        for _, handle in _rows(path, top):
            for key, value in _rows(path, _block(path, table, BytesIO(handle))):
                if key in values:
                    raise ValueError("a name is listed twice")
                values[key] = value
                limits.enforce(path, "entries", len(values), limits.ENTRIES)
        header = Message(values.pop(b""))
        if header.integer(2):
            raise unsupported(path, "a big-endian checkpoint", SAVE_AGAIN)
        return Index(header.integer(1), {k: _entry(Message(v)) for k, v in values.items()})


def current_prefix(state_file: Path) -> str | None:
    """Return the name that a `checkpoint` file gives, less a folder that may be elsewhere."""
    if not state_file.is_file():
        return None
    with state_file.open(encoding="utf-8-sig", errors="replace") as file:
        named = re.search(r'^\s*model_checkpoint_path:\s*"(.*)"', file.read(2**16), re.MULTILINE)
    return PureWindowsPath(named[1]).name if named else None


def slice_key(name: bytes, extents: Extents) -> bytes:
    """Return the binary key under which one slice of a partitioned variable is stored."""
    numbers = b"".join(_ordered(number) for extent in extents for number in extent)
    return b"\x00" + name + b"\x00\x01\x01" + bytes([len(extents)]) + numbers


def masked_crc(data: object) -> int:
    """Return the CRC-32C of some bytes, in the rotated form that TensorFlow stores."""
    crc: int = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _block(path: Path, table: bytes, handle: BytesIO) -> bytes:
    offset, size = read_varint(handle), read_varint(handle)
    compression, checksum = struct.unpack_from("<BI", table, offset + size)
    if masked_crc(table[offset : offset + size + 1]) != checksum:
        raise damaged(path, "a block of the index fails its checksum")
    if compression:
        raise unsupported(path, "a Snappy-compressed index, from before TensorFlow 1.2", SAVE_AGAIN)
    return table[offset : offset + size]


def _rows(path: Path, block: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Yield a block's keys and values. A key leaves out what it shares with the one before."""
    (restarts,) = struct.unpack("<I", block[-4:])
    end, stream, key = len(block) - 4 * (restarts + 1), BytesIO(block), b""
    if end < 0:
        raise ValueError("a block is shorter than its trailer")
    while stream.tell() < end:
        shared, unshared, size = (read_varint(stream) for _ in range(3))
        key = key[:shared] + read_exactly(stream, unshared)
        limits.enforce(path, "characters in one name", len(key), limits.NAME_LENGTH)
        yield key, read_exactly(stream, size)


def _entry(message: Message) -> Entry:
    return Entry(
        dtype=DTYPE_NAMES.get(message.integer(1)),
        shape=tuple(axis.integer(1) for axis in message.message(2).messages(2)),
        shard=message.integer(3),
        offset=message.integer(4),
        size=message.integer(5),
        checksum=int.from_bytes(message.raw(6), "little"),
        slices=tuple(
            tuple((axis.integer(1), axis.integer(2, WHOLE_AXIS)) for axis in part.messages(1))
            for part in message.messages(7)
        ),
    )


def _ordered(number: int) -> bytes:
    """Encode a number so that bytes sort like it: a one bit for each byte, then seven a byte."""
    if number == WHOLE_AXIS:
        return b"\x7f"
    size = number.bit_length() // 7 + 1
    return (((1 << size) - 1) << (7 * size) | number).to_bytes(size, "big")
