"""Refuse weights that are not finite, and change their dtype on request."""

import math
from dataclasses import replace

import torch

from hf_gpt2_port.errors import CheckpointError, UsageError, grouped
from hf_gpt2_port.model.checkpoint import BaseCheckpoint, Checkpoint
from hf_gpt2_port.model.tensors import LazyTensor, dtype_name, in_memory_order
from hf_gpt2_port.plumbing import progress


def require_finite(checkpoint: BaseCheckpoint, dtype: torch.dtype | None = None) -> None:
    """Refuse a weight that is NaN or infinite, or that would overflow `dtype`."""
    largest = {n: _largest(t) for n, t in progress.track(checkpoint.tensors.items(), "Reading")}
    if broken := [name for name, value in largest.items() if not math.isfinite(value)]:
        raise CheckpointError(
            f"{checkpoint.origin} has NaN or infinite values in {grouped(broken)}. "
            "The training run probably diverged: use an earlier checkpoint."
        )
    if dtype and (large := [n for n, v in largest.items() if torch.tensor(v, dtype=dtype).isinf()]):
        raise UsageError(
            f"In {checkpoint.origin}, {grouped(large)} would overflow {dtype_name(dtype)}. "
            "Use a --dtype with a wider range, or none."
        )


def with_dtype(checkpoint: Checkpoint, dtype: torch.dtype | None) -> Checkpoint:
    """Cast every tensor, if a dtype is given."""
    if dtype is None or all(tensor.dtype == dtype for tensor in checkpoint.tensors.values()):
        return checkpoint
    tensors = {name: tensor.to(dtype) for name, tensor in checkpoint.tensors.items()}
    return replace(checkpoint, tensors=tensors).noting("steps", f"cast to {dtype_name(dtype)}")


def _largest(tensor: LazyTensor) -> float:
    """Return the largest magnitude, or NaN. Kept as a tensor, it would pin a gap in the heap."""
    # aminmax shows NaN and infinity too, and unlike isfinite it allocates nothing.
    parts = tensor.load_slabs() if tensor.load_slabs else [tensor.load()]
    ends = [end.item() for part in parts for end in in_memory_order(part).aminmax()]
    return torch.tensor(ends, dtype=torch.float64).abs().max().item()
