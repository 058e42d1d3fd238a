"""Files of token ids: nanoGPT's and llm.c's .bin, and NumPy's .npy."""

import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from hf_gpt2_port.containers.sniffing import Kind, refuse_placeholder, sniff
from hf_gpt2_port.errors import CheckpointError, damaged, parsing

Ids = NDArray[np.integer[Any]]
LLMC_HEADER = struct.Struct("<3i1012x")
LLMC_DTYPES = {20240520: "<u2", 20240801: "<u4"}  # by the header's first number
PROBES, PROBE_LENGTH = 16, 256
SAVE_AS_NPY = "Save the ids as one row of whole numbers with numpy.save, or pass a text to --text."


@dataclass(frozen=True)
class TokenFile:
    """Ids that stay on disk. They are read and not mapped, so that none stays in memory either."""

    path: Path
    dtype: np.dtype[Any]
    offset: int
    count: int

    def read(self, start: int, length: int) -> Ids:
        """Read ids from `start` on, or as many as are left."""
        offset = self.offset + start * self.dtype.itemsize
        return np.fromfile(self.path, self.dtype, min(length, self.count - start), offset=offset)


def open_tokens(path: Path, rows: int) -> TokenFile:
    """Open a file of ids for a model with this many `rows`."""
    refuse_placeholder(path)
    with path.open("rb") as file:
        start = file.read(LLMC_HEADER.size)
    if start.startswith(np.lib.format.MAGIC_PREFIX):
        return _npy(path)
    if int.from_bytes(start[:4], "little") in LLMC_DTYPES:
        return _llmc(path, start)
    if path.suffix.lower() != ".bin" or sniff(path) in (Kind.ZIP, Kind.TORCH_LEGACY, Kind.RAW):
        raise CheckpointError(f"{path} is no .bin or .npy file of token ids.", SAVE_AS_NPY)
    return _raw(path, rows)


def raw_tokens(path: Path, dtype: DTypeLike) -> TokenFile:
    """Open a file that holds nothing but ids of this type."""
    return TokenFile(path, np.dtype(dtype), 0, path.stat().st_size // np.dtype(dtype).itemsize)


def _npy(path: Path) -> TokenFile:
    with parsing(path, "a .npy file of numbers"):
        ids = np.load(path, mmap_mode="r", allow_pickle=False)
    if ids.size not in ids.shape or ids.dtype.kind not in "iu":  # each row could end in padding
        raise CheckpointError(f"{path} holds {ids.dtype} in the shape {ids.shape}.", SAVE_AS_NPY)
    return TokenFile(path, ids.dtype, ids.offset, ids.size)


def _llmc(path: Path, header: bytes) -> TokenFile:
    with parsing(path, "one of llm.c's token files"):
        magic, _, count = LLMC_HEADER.unpack(header)
    dtype = np.dtype(LLMC_DTYPES[magic])
    if path.stat().st_size != LLMC_HEADER.size + count * dtype.itemsize:
        raise damaged(path, f"it is truncated, or has other than the {count:,} ids of its header")
    return TokenFile(path, dtype, LLMC_HEADER.size, count)


def _raw(path: Path, rows: int) -> TokenFile:
    """Open ids with no header, at the widest width at which they fit the model.

    nanoGPT's have 16 bits. Wider ones, read so, would pass for ids with zeros between them.
    """
    size = path.stat().st_size
    if size % 2:
        raise damaged(path, "it ends in the middle of a 16-bit id")
    for ids in (raw_tokens(path, f"<u{width}") for width in (8, 4) if size % width == 0):
        probes = (ids.read(n * ids.count // PROBES, PROBE_LENGTH) for n in range(PROBES))
        if all(probe.max() < rows for probe in probes):
            return ids
    return raw_tokens(path, "<u2")
