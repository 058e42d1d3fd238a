"""Files of token ids, mapped: nanoGPT's and llm.c's .bin, and NumPy's .npy."""

import struct
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hf_gpt2_port.containers.sniffing import Kind, refuse_placeholder, sniff
from hf_gpt2_port.errors import CheckpointError, damaged, parsing

Ids = NDArray[np.integer[Any]]
LLMC_HEADER = struct.Struct("<3i1012x")
LLMC_DTYPES = {20240520: "<u2", 20240801: "<u4"}  # by the header's first number
PROBES = 256
SAVE_AS_NPY = "Save the ids as one row of whole numbers with numpy.save, or pass a text to --text."


def open_tokens(path: Path, rows: int) -> Ids:
    """Map a file of ids for a model with this many `rows`. Only what is looked at is read."""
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


def _npy(path: Path) -> Ids:
    with parsing(path, "a .npy file of numbers"):
        ids: Ids = np.load(path, mmap_mode="r", allow_pickle=False).squeeze()
    if ids.ndim != 1 or ids.dtype.kind not in "iu":  # several rows could each end in padding
        raise CheckpointError(f"{path} holds {ids.dtype} in the shape {ids.shape}.", SAVE_AS_NPY)
    return ids


def _llmc(path: Path, header: bytes) -> Ids:
    with parsing(path, "one of llm.c's token files"):
        magic, _, count = LLMC_HEADER.unpack(header)
        return np.memmap(path, LLMC_DTYPES[magic], "r", LLMC_HEADER.size, (count,))


def _raw(path: Path, rows: int) -> Ids:
    """Map ids with no header, at the widest width at which they fit the model.

    nanoGPT's have 16 bits. Wider ones, read so, would pass for ids with zeros between them.
    """
    size = path.stat().st_size
    if size % 2:
        raise damaged(path, "it ends in the middle of a 16-bit id")
    for width in (8, 4):
        if size % width == 0:
            ids = np.memmap(path, f"<u{width}", "r")
            if ids[:: max(1, len(ids) // PROBES)].max() < rows:
                return ids
    return np.memmap(path, "<u2", "r")
