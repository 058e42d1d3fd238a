"""Memory for short-lived tensors, and copies into it."""

import math
import mmap
from collections.abc import Sequence

import torch
from torch import Tensor

SMALL = 2**20
STRIP = 64


def allocate(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Like torch.empty, but freed memory goes back to the system, where malloc would hoard it."""
    size = math.prod(shape) * dtype.itemsize
    if size < SMALL:
        return torch.empty(tuple(shape), dtype=dtype)
    block = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    return torch.frombuffer(block, dtype=dtype).view(tuple(shape))


def copy_into(target: Tensor, source: Tensor) -> Tensor:
    if source.ndim == 2 and source.stride(0) < source.stride(1):
        # torch transposes on one thread. Strips that fit the cache are several times as fast.
        for place, strip in zip(target.split(STRIP, 1), source.split(STRIP, 1), strict=True):
            place.copy_(strip)
        return target
    return target.copy_(source)


def dense(tensor: Tensor) -> Tensor:
    if tensor.is_contiguous():
        return tensor
    return copy_into(allocate(tensor.shape, tensor.dtype), tensor)
