"""Measure the affine map that a stretch of linear operations amounts to."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from hf_gpt2_port.live.precision import times_stored, widened
from hf_gpt2_port.live.tracing.graph import HUGE, ROUNDING, Stretch, close
from hf_gpt2_port.live.tracing.refusals import seen

ROWS_AT_ONCE = 512


@dataclass(frozen=True)
class Affine:
    """The map `rows @ matrix * factor + offsets`, with an offset for each position."""

    matrix: Tensor  # where it can be, a view of the module's own tensor
    factor: float
    offsets: Tensor

    @property
    def weight(self) -> Tensor:
        """The matrix with its factor."""
        return scaled(self.matrix, self.factor)

    @property
    def bias(self) -> Tensor:
        """The offset of any position."""
        return self.offsets[0]

    @property
    def is_identity(self) -> bool:
        """Whether the matrix changes nothing."""
        rows, columns = self.matrix.shape
        is_diagonal = rows == columns == int(self.matrix.count_nonzero())
        return is_diagonal and bool((self.matrix.diagonal() == 1).all())


def scaled(tensor: Tensor, factor: float) -> Tensor:
    """Multiply in float64, unless the factor is one."""
    return tensor if factor == 1 else widened(tensor) * factor


def read_affine(stretch: Stretch, *, has_positions: bool = False) -> Affine:
    """Measure a stretch. Unless it `has_positions`, it must treat all of them alike."""
    place, rows = stretch.targets[0].node.place, stretch.noise()
    offsets = stretch(0 * rows)
    if not has_positions and not close(offsets, offsets[:1]):
        raise seen("positions that are added inside a block", place)
    # So large that nothing is lost to the offsets.
    expected = (stretch(HUGE * rows) - offsets) / HUGE
    for matrix in _candidates(stretch, expected.shape[1]):
        found = times_stored(rows, matrix)
        factor = _tidied(((found * expected).sum() / found.square().sum()).item())
        if close(found * factor, expected, ROUNDING):
            return Affine(matrix, factor, offsets)
    matrix = _pushing_basis_vectors(stretch, offsets)
    if not close(rows @ matrix, expected):
        raise seen("a layer that mixes or rotates positions outside attention", place)
    return Affine(matrix, 1.0, offsets)


def _candidates(stretch: Stretch, columns: int) -> list[Tensor]:
    """List the matrices that a stretch is likely to be a multiple of."""
    constants = [t.squeeze() for n in stretch.nodes if n.is_projection for t in n.constants]
    if not constants and stretch.width == columns:
        return [torch.eye(columns, dtype=torch.float64)]
    return [matrix for matrix in constants if matrix.shape == (stretch.width, columns)]


def _pushing_basis_vectors(stretch: Stretch, offsets: Tensor) -> Tensor:
    step = ROWS_AT_ONCE // len(offsets) * len(offsets) or len(offsets)
    offsets, parts = offsets.repeat(step // len(offsets), 1), []
    for channels in torch.arange(stretch.width).split(step):
        basis = torch.nn.functional.one_hot(channels, stretch.width).double()
        parts.append((stretch(HUGE * basis) - offsets[: len(basis)]) / HUGE)
    return torch.cat(parts)


def _tidied(factor: float) -> float:
    short = float(f"{factor:.6g}")
    return short if math.isclose(factor, short, rel_tol=ROUNDING) else factor
