"""A tensor that is stored as boxes, as ranks and partitioned variables leave it."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product

import torch
from torch import Tensor

from hf_gpt2_port.model.tensors import LazyTensor, with_entry
from hf_gpt2_port.plumbing.memory import allocate, copy_into

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Tile:
    """A part of a tensor, and the index of its first entry in the whole."""

    start: Shape
    values: LazyTensor

    @property
    def spans(self) -> list[tuple[int, int]]:
        """Where it starts and stops along each axis."""
        return [(at, at + n) for at, n in zip(self.start, self.values.shape, strict=True)]


def covers(shape: Shape, tiles: Sequence[Tile]) -> bool:
    """Tell whether tiles fill a shape with no gap and no overlap.

    They do exactly when their corners, with alternating signs, cancel to those of the whole.
    """
    corners: Counter[Shape] = Counter()
    for weight, spans in ((-1, [(0, n) for n in shape]), *((1, tile.spans) for tile in tiles)):
        for ends in product((0, 1), repeat=len(spans)):
            corner = tuple(span[end] for span, end in zip(spans, ends, strict=True))
            corners[corner] += weight * (-1) ** sum(ends)
    return not any(corners.values())


def assembled(shape: Shape, dtype: torch.dtype, tiles: Sequence[Tile]) -> LazyTensor:
    """Return the tensor that tiles cover. Any part of it loads only the tiles that it touches."""
    tiles = sorted((t for t in tiles if math.prod(t.values.shape)), key=lambda tile: tile.start)
    if len(tiles) == 1:
        return tiles[0].values

    def load() -> Tensor:
        whole = allocate(shape, dtype)
        for tile in tiles:
            copy_into(whole[tuple(slice(*span) for span in tile.spans)], tile.values.load())
        return whole

    def narrow(axis: int, start: int, length: int) -> LazyTensor:
        parts = (_within(tile, axis, start, start + length) for tile in tiles)
        return assembled(with_entry(shape, axis, length), dtype, list(filter(None, parts)))

    def load_slabs() -> Iterator[Tensor]:
        return (slab for tile in tiles for slab in tile.values.slabs())

    is_by_rows = tiles and all(tile.values.shape[1:] == shape[1:] for tile in tiles)
    return LazyTensor(shape, dtype, load, load_slabs if is_by_rows else None, narrow)


def _within(tile: Tile, axis: int, start: int, stop: int) -> Tile | None:
    first, last = tile.spans[axis]
    low, high = max(first, start), min(last, stop)
    if low >= high:
        return None
    values = tile.values.narrowed(axis, low - first, high - low)
    return replace(tile, start=with_entry(tile.start, axis, low - start), values=values)
