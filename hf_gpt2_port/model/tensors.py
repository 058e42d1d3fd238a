"""Lazy tensors: a shape and a dtype now, the values only while someone needs them."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor

from hf_gpt2_port.plumbing.memory import allocate, copy_into, dense, reshaped

FLOAT_DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
SLAB_ROWS = 2048


@dataclass(frozen=True, eq=False)
class LazyTensor:
    """A tensor whose `load` maps or computes its values anew each time. Never write to them."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    load: Callable[[], Tensor]
    # Set where some rows can be had without computing the others.
    load_slabs: Callable[[], Iterable[Tensor]] | None = None
    # Set where `narrowed` need not load the whole.
    narrow: Callable[[int, int, int], "LazyTensor"] | None = None

    @staticmethod
    def of(tensor: Tensor) -> "LazyTensor":
        """Wrap a tensor that is already there, on any device."""
        return LazyTensor(tuple(tensor.shape), tensor.dtype, tensor.detach().cpu)

    @staticmethod
    def zeros(shape: tuple[int, ...], dtype: torch.dtype) -> "LazyTensor":
        """Return a tensor of zeros."""
        return LazyTensor(shape, dtype, lambda: torch.zeros(shape, dtype=dtype))

    @staticmethod
    def of_slabs(
        shape: tuple[int, ...], dtype: torch.dtype, load_slabs: Callable[[], Iterable[Tensor]]
    ) -> "LazyTensor":
        """Return a tensor that is computed some rows at a time."""

        def load() -> Tensor:
            whole = allocate(shape, dtype)
            for rows, slab in with_rows(load_slabs()):
                copy_into(whole[rows], slab)
            return whole

        return LazyTensor(shape, dtype, load, load_slabs)

    @property
    def nbytes(self) -> int:
        """The size of its values."""
        return math.prod(self.shape) * self.dtype.itemsize

    def slabs(self) -> Iterable[Tensor]:
        """Yield the values some rows at a time, so that an embedding need not be held whole."""
        return self.load_slabs() if self.load_slabs else self.load().split(SLAB_ROWS)

    def transposed(self) -> "LazyTensor":
        """Return the transpose of a matrix."""
        if len(self.shape) != 2:
            raise ValueError("only a matrix has a transpose")
        return LazyTensor(self.shape[::-1], self.dtype, lambda: self.load().T)

    def reshaped(self, *shape: int) -> "LazyTensor":
        """Return the same values in another shape."""
        if math.prod(shape) != math.prod(self.shape):
            raise ValueError(f"{self.shape} does not fill {shape}")
        return LazyTensor(shape, self.dtype, lambda: reshaped(self.load(), shape))

    def narrowed(self, axis: int, start: int, length: int) -> "LazyTensor":
        """Return `length` entries along an axis, from `start` on."""
        shape = with_entry(self.shape, axis, length)
        if self.narrow:
            return self.narrow(axis, start, length)
        return LazyTensor(shape, self.dtype, lambda: self.load().narrow(axis, start, length))

    def to(self, dtype: torch.dtype) -> "LazyTensor":
        """Return the values cast to a dtype."""
        if dtype == self.dtype:
            return self
        return LazyTensor(
            self.shape,
            dtype,
            lambda: cast(self.load(), dtype),
            lambda: (cast(slab, dtype) for slab in self.slabs()),
        )

    def owned(self) -> Tensor:
        """Load a contiguous copy into ordinary memory, which outlives the source."""
        return copy_into(torch.empty(self.shape, dtype=self.dtype, device="cpu"), self.load())


Tensors = Mapping[str, LazyTensor]


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Cast a tensor, into memory that goes back to the system once it is freed."""
    if tensor.dtype == dtype:
        return tensor
    if _is_transposed(tensor):  # keep the order in memory: transposing costs more than casting
        return cast(tensor.T, dtype).T
    return copy_into(allocate(tensor.shape, dtype), tensor)


def join(parts: Sequence[LazyTensor], axis: int) -> LazyTensor:
    """Concatenate tensors along an axis, in the widest of their dtypes."""
    if len(parts) == 1:
        return parts[0]
    if len({with_entry(part.shape, axis, 0) for part in parts}) != 1:
        raise ValueError("the parts have different shapes")
    lengths = [part.shape[axis] for part in parts]
    shape, dtype = with_entry(parts[0].shape, axis, sum(lengths)), widest(parts)

    def load() -> Tensor:
        whole = allocate(shape, dtype)
        for place, part in zip(whole.split(lengths, axis), parts, strict=True):
            copy_into(place, part.load())
        return whole

    def load_slabs() -> Iterator[Tensor]:
        return (slab for part in parts for slab in part.to(dtype).slabs())

    return LazyTensor(shape, dtype, load, load_slabs if axis == 0 else None)


def with_rows(slabs: Iterable[Tensor]) -> Iterator[tuple[slice, Tensor]]:
    """Yield each slab with the rows of the whole that it holds."""
    start = 0
    for slab in slabs:
        yield slice(start, start + len(slab)), slab
        start += len(slab)


def widest(tensors: Sequence[LazyTensor]) -> torch.dtype:
    """Return the narrowest dtype that holds them all exactly."""
    return reduce(torch.promote_types, {tensor.dtype for tensor in tensors})


def same_bits(left: Tensor, right: Tensor) -> bool:
    """Tell whether two tensors are equal bit for bit, in the same dtype."""
    if left.shape != right.shape or left.dtype != right.dtype:
        return False
    if _is_transposed(left) and _is_transposed(right):
        left, right = left.T, right.T
    return torch.equal(_bits(left), _bits(right))


def holds(found: Tensor, expected: LazyTensor) -> bool:
    """Tell whether a tensor equals a lazy one bit for bit, comparing a slab at a time."""
    return found.shape == expected.shape and all(
        same_bits(found[rows], slab) for rows, slab in with_rows(expected.slabs())
    )


def in_memory_order(tensor: Tensor) -> Tensor:
    """Return a view in the order of memory, over which a reduction is much faster."""
    return tensor.T if _is_transposed(tensor) else tensor


def dtype_name(dtype: torch.dtype) -> str:
    """Return a dtype's name, such as float32."""
    return str(dtype).removeprefix("torch.")


def raw_bytes(tensor: Tensor) -> Tensor:
    """Return a tensor's bytes, in row-major order."""
    return dense(tensor).as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def with_entry(shape: tuple[int, ...], axis: int, entry: int) -> tuple[int, ...]:
    """Return a shape or an index with another entry for one axis."""
    if not -len(shape) <= axis < len(shape):
        raise ValueError(f"{shape} has no axis {axis}")
    changed = list(shape)
    changed[axis] = entry
    return tuple(changed)


def _bits(tensor: Tensor) -> Tensor:
    raw = raw_bytes(tensor)
    whole_words = raw.numel() % 8 == 0 and raw.storage_offset() % 8 == 0
    return raw.view(torch.int64) if whole_words and raw.numel() else raw


def _is_transposed(tensor: Tensor) -> bool:
    return tensor.ndim == 2 and not tensor.is_contiguous() and tensor.T.is_contiguous()
