"""HDF5 weight files. h5py reads the structure; the values are mapped."""

from pathlib import Path
from typing import Any

import h5py

from hf_gpt2_port.containers.contents import Contents, torch_dtype, view
from hf_gpt2_port.containers.source_files import SourceFiles
from hf_gpt2_port.errors import parsing, unsupported
from hf_gpt2_port.model.tensors import LazyTensor
from hf_gpt2_port.plumbing import limits


def read_hdf5(path: Path, files: SourceFiles) -> Contents:
    """Read every dataset of an HDF5 file, under its path."""
    buffer = files.map(path)
    tree: dict[str, LazyTensor | None] = {}

    def visit(name: str, node: Any) -> None:
        limits.enforce(path, "entries", len(tree) + 1, limits.ENTRIES)
        if not isinstance(node, h5py.Dataset):
            return
        dtype, offset = node.dtype, node.id.get_offset()
        if node.attrs.get("dtype") == "bfloat16":  # Keras stores it as opaque pairs of bytes
            dtype_name = "bfloat16"
        elif dtype.kind in "fiub" and node.size:
            dtype_name = dtype.name
        else:
            tree[name] = None
            return
        # Data that is not one plain run of this file could be a bomb, or another file's.
        if offset is None or node.external or not dtype.isnative:
            raise unsupported(
                path,
                f"an HDF5 file with compressed, chunked, big-endian or external data ({name})",
                "Rewrite it with `h5repack -l CONTI`.",
            )
        tree[name] = view(path, buffer, offset, node.shape, torch_dtype(dtype_name))

    with parsing(path, "an HDF5 file"), h5py.File(path, "r", locking=False) as file:
        file.visititems(visit)  # follows neither soft nor external links
    return Contents(tree)
