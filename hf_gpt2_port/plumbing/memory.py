"""Memory for short-lived tensors, copies into it, and modules that are built without any."""

import ctypes
import math
import mmap
import platform
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

SMALL = 2**20
# What may lie unused while more is mapped. It covers the matrices of one block at any size.
SPARE = 96 * 2**20
STRIP = 256
CACHE_LINE = 64
_free_blocks: ContextVar[list[mmap.mmap] | None] = ContextVar("free blocks", default=None)


@contextmanager
def reusing_memory() -> Iterator[None]:
    """Keep freed blocks for the next tensor meanwhile: fresh pages cost more than a copy."""
    outer = _free_blocks.get()
    free = [] if outer is None else outer
    token = _free_blocks.set(free)
    try:
        yield
    finally:
        _free_blocks.reset(token)
        free.clear()


def allocate(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Return an empty tensor whose memory goes back to the system, where malloc would hoard it."""
    size, free = math.prod(shape) * dtype.itemsize, _free_blocks.get()
    if size < SMALL:
        return torch.empty(tuple(shape), dtype=dtype, device="cpu")
    if size > SPARE:
        trim_heap()
    block = _reused(size, free or []) or mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    lent = memoryview(block)  # the tensor keeps this alive for exactly as long as it needs it
    if free is not None:
        weakref.finalize(lent, free.append, block)
    return torch.frombuffer(lent, dtype=dtype).view(tuple(shape))


def trim_heap() -> None:
    """Give back the gaps that temporaries have left in glibc's heap: up to hundreds of MB."""
    if glibc := _glibc():
        glibc.malloc_trim(0)


@cache  # without glibc, asking searches the interpreter's file
def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def copy_into(target: Tensor, source: Tensor) -> Tensor:
    """Copy a tensor's values into another, and return that."""
    if source.ndim != 2 or source.stride(0) != 1 or source.stride(1) <= 1:
        return target.copy_(source)
    # torch transposes on one thread, and rows of a power of two collide in the cache. Going in
    # strips, through a buffer with slightly longer rows, is several times as fast.
    length = len(source)
    buffer = allocate((STRIP, length + CACHE_LINE // source.itemsize), source.dtype)[:, :length]
    for place, strip in zip(target.split(STRIP, 1), source.T.split(STRIP), strict=True):
        place.copy_(buffer[: len(strip)].copy_(strip).T)
    return target


def reshaped(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """Return a tensor in another shape, copying it only if no view has that."""
    try:
        return tensor.view(shape)
    except RuntimeError:
        return dense(tensor).view(shape)


def dense(tensor: Tensor) -> Tensor:
    """Return a tensor in row-major order, copying it only if it is not."""
    if tensor.is_contiguous():
        return tensor
    return copy_into(allocate(tensor.shape, tensor.dtype), tensor)


@contextmanager
def on_meta_device() -> Iterator[None]:
    """Build modules with no memory and no initial values, in this thread alone."""
    with torch.device("meta"), _NoInitialising():
        yield


class _NoInitialising(TorchFunctionMode):
    """Skips initialising, which on the meta device only makes torch import its compiler."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if getattr(func, "__module__", None) == "torch.nn.init" or func is Tensor.triu_:
            return args[0] if args else kwargs["tensor"]
        return func(*args, **(kwargs or {}))


def _reused(size: int, free: list[mmap.mmap]) -> mmap.mmap | None:
    for position, block in enumerate(free):
        if len(block) == size:
            return free.pop(position)
    # Give up as much as is about to be mapped, so that keeping blocks does not raise the peak.
    keep = max(SPARE, sum(map(len, free)) - size)
    while sum(map(len, free)) > keep:
        free.pop(0)
    return None
