"""What a container gives: a tree of lazy tensors and plain values."""

import math
import mmap
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch

from hf_gpt2_port.errors import damaged
from hf_gpt2_port.model.tensors import LazyTensor
from hf_gpt2_port.plumbing import host, limits

Buffer = mmap.mmap | memoryview
Kind = TypeVar("Kind")


@dataclass(eq=False)
class Opaque:
    """Something that a file names and that we never run: a class, a function, or a call to one."""

    name: str
    args: tuple[Any, ...] = ()
    state: Any = None
    items: dict[Any, Any] = field(default_factory=dict)
    elements: list[Any] = field(default_factory=list)

    def __repr__(self) -> str:  # the fields may hold cycles, or megabytes
        return f"<{self.name}>"


@dataclass(frozen=True)
class Contents:
    """A file's tree, and what else its container knows of it."""

    tree: Any
    # Apart from opening, because it reads every byte and a search opens many files.
    verify_checksums: Callable[[], None] | None = None
    # Of a torch file: whether it has the record of that name, which torch has written since 2.1.
    has_byteorder: bool = False
    # Of a safetensors file: the library that says it wrote it, such as "pt" or "mlx".
    writer: str = ""
    # Of a torch file: "cuda" or "mps" if it says that tensors were on such a device.
    saved_from: str = "cpu"
    # Of a safetensors file: what else its writer has noted in it.
    metadata: dict[str, Any] = field(default_factory=dict)


def view(
    file: object, buffer: Buffer, offset: int, shape: Sequence[int], dtype: torch.dtype
) -> LazyTensor:
    """Return the row-major tensor that starts at `offset` of a mapped file."""
    shape = require_shape(file, shape)
    count = math.prod(shape)
    end = offset + count * dtype.itemsize
    if offset < 0 or end > len(buffer):
        raise damaged(file, f"it is truncated, with {len(buffer):,} bytes of at least {end:,}")
    if count == 0:
        return LazyTensor.of(torch.empty(shape, dtype=dtype))
    with host.patching, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given buffer is not writable")  # nor do we write
        flat = torch.frombuffer(buffer, dtype=dtype, count=count, offset=offset)
    return LazyTensor.of(flat.view(shape))


def require_shape(file: object, shape: Any) -> tuple[int, ...]:
    """Return what a file gives as a shape, or as an index into one, if it can be one."""
    if not isinstance(shape, list | tuple):
        raise damaged(file, "a tensor has no shape")
    limits.enforce(file, "axes in one tensor", len(shape), limits.AXES)
    if not all(type(length) is int and 0 <= length < 2**48 for length in shape):
        raise damaged(file, "a tensor has an impossible shape")
    return tuple(shape)


def with_twins(tensors: dict[str, LazyTensor], metadata: Any) -> dict[str, LazyTensor]:
    """Restore tied tensors that were stored once, whose other name is in the file's metadata."""
    pairs = metadata.items() if isinstance(metadata, dict) else ()
    twins = {name: tensors.get(str(stored)) for name, stored in pairs}
    return tensors | {name: t for name, t in twins.items() if t and name not in tensors}


def expect(value: Any, kind: type[Kind]) -> Kind:
    """Return a value from a file if it is of this kind. `parsing` reports any other as damage."""
    if not isinstance(value, kind):
        raise ValueError(f"it has a {type(value).__name__} where a {kind.__name__} belongs")
    return value


def torch_dtype(name: str) -> torch.dtype:
    """Return torch's dtype of this name."""
    dtype = vars(torch).get(name)  # getattr could import a submodule of the file's choosing
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"unknown dtype {name}")
    return dtype
