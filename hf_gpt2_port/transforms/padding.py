"""Pad the vocabulary with rows that no input can make likely.

Rows of zeros score 0 while real logits lie near -100, so they would take nearly all probability.
The final norm offers better: with scale g and bias b, its output h always has h.(1/g) = c, where
c = sum(b/g). So the row mean(rows) - K (1/g) / c scores exactly K below the mean logit.
"""

import math
from collections import deque
from dataclasses import replace

import torch
from torch import Tensor

from hf_gpt2_port.errors import UsageError
from hf_gpt2_port.model.checkpoint import EMBEDDING, LM_HEAD, Checkpoint
from hf_gpt2_port.model.tensors import LazyTensor, join, with_rows
from hf_gpt2_port.model.vocabulary import GPT2_VOCAB_SIZE
from hf_gpt2_port.plumbing import limits

TARGET_LEAK = 1e-8
LARGEST_LEAK = 1e-6
# The nearer c is to zero, the larger the row. This still fits in float16.
LARGEST_ENTRY = 6e4
MUCH = 0.1


def with_padding(checkpoint: Checkpoint, wanted: int | bool | None, default: int) -> Checkpoint:
    """Pad the vocabulary to `wanted` rows: False for no padding, and None for the `default`."""
    rows, width = checkpoint.tensors[EMBEDDING].shape
    total = default if wanted is None else _target(checkpoint, wanted)
    if total <= rows:
        return checkpoint
    added = total - rows
    names = [name for name in (EMBEDDING, LM_HEAD) if name in checkpoint.tensors]
    padding = {name: _mean_row(checkpoint.tensors[name], rows) for name in names}
    head, inert = checkpoint.head_name, None
    if not checkpoint.is_classifier:
        inert = _inert_row(checkpoint, padding[head], added)
        if inert is None and wanted is None:
            note = "the vocabulary is not padded, since the final norm allows no inert rows"
            return checkpoint.noting("limits", note)
        for caveat in _caveats(checkpoint, inert, padding[head], added):
            checkpoint = checkpoint.noting("limits", f"{caveat}, or convert with --no-pad-vocab")
    if inert is not None:
        padding[head] = inert
    padded = {}
    for name, row in padding.items():
        tensor = checkpoint.tensors[name]
        padded[name] = join([tensor, LazyTensor.of(row.to(tensor.dtype).expand(added, width))], 0)
    kind = "mean" if inert is None else "inert"
    step = f"padded the vocabulary from {rows:,} to {total:,} rows, with {kind} rows"
    return replace(checkpoint.with_tensors(padded), added_rows=added).noting("steps", step)


def ids_to_suppress(checkpoint: Checkpoint) -> list[int]:
    """List the rows that have no token, unless they are few and inert even in bfloat16."""
    rows = checkpoint.sizes.vocab_size
    tokens = checkpoint.token_count
    if checkpoint.is_classifier or tokens == rows:
        return []
    # A new token starts at the mean of all rows, so teaching it lifts padding that dominates them.
    inert = 0 if rows - tokens > rows * MUCH else inert_tail(checkpoint, torch.bfloat16)
    return list(range(tokens, rows - inert))


def inert_tail(checkpoint: Checkpoint, dtype: torch.dtype) -> int:
    """Count the equal rows at the head's end that no input can make likely in `dtype`."""
    if checkpoint.is_classifier:
        return 0
    head, rows = checkpoint.tensors[checkpoint.head_name], 0
    last = deque(head.slabs(), maxlen=1).pop()[-1]
    for span, slab in with_rows(head.slabs()):
        if not slab[-1].equal(last):
            rows = span.stop
        elif differing := (slab != last).any(1).nonzero().flatten().tolist():
            rows = span.start + differing[-1] + 1
    if not rows:
        return 0
    count = head.shape[0] - rows
    leak = _worst_leak(checkpoint, last.double(), _mean_row(head, rows), rows, dtype)
    return count if count * leak <= LARGEST_LEAK else 0


def has_mean_padding(checkpoint: Checkpoint) -> bool:
    """Tell whether the added rows are the fallback for a norm that allows no inert ones."""
    head, rows = checkpoint.tensors[checkpoint.head_name], checkpoint.trained_rows
    mean = _mean_row(head, rows)
    return bool((head.load()[rows:] - mean).abs().max() <= mean.abs().max() / 100)


def _target(checkpoint: Checkpoint, wanted: int | bool) -> int:
    if isinstance(wanted, bool):
        return GPT2_VOCAB_SIZE if wanted else 0
    rows = checkpoint.sizes.vocab_size
    if not rows <= wanted <= limits.AXIS_LENGTH:
        raise UsageError(
            f"--pad-vocab is {wanted}, but {checkpoint.origin} has {rows:,} rows, which are never "
            f"cut. Give a number from that up to {limits.AXIS_LENGTH:,}."
        )
    return wanted


def _caveats(checkpoint: Checkpoint, inert: Tensor | None, mean: Tensor, count: int) -> list[str]:
    rows = checkpoint.sizes.vocab_size
    if inert is None:
        return [
            "the final norm has next to no bias, so the padding is not inert: leave it out of a "
            "loss, as generate() does"
        ]
    caveats = []
    if count * _worst_leak(checkpoint, inert, mean, rows, torch.bfloat16) > LARGEST_LEAK:
        caveats.append("in bfloat16 the padding may not stay inert outside generate(): use float32")
    if count > (rows + count) * MUCH:
        caveats.append(
            f"new tokens are learnt sooner if each starts at the mean of the first {rows:,} rows"
        )
    return caveats


def _inert_row(checkpoint: Checkpoint, mean: Tensor, count: int) -> Tensor | None:
    scale, bias = _final_norm(checkpoint)
    rows, dtype = checkpoint.sizes.vocab_size, checkpoint.tensors[checkpoint.head_name].dtype
    gap, constant = math.log(count / (rows * TARGET_LEAK)), (bias / scale).sum()
    # In bfloat16, rounding eats a share of the gap that grows as c shrinks, so it is widened.
    eaten = _rounding(torch.ones_like(scale), torch.bfloat16) / constant.abs()
    row = (mean - gap / (1 - eaten.clamp(max=0.5)) / scale / constant).to(dtype).double()
    leak = count * _worst_leak(checkpoint, row, mean, rows, torch.float32)
    return row if leak <= LARGEST_LEAK and row.abs().max() <= LARGEST_ENTRY else None


def _worst_leak(
    checkpoint: Checkpoint, row: Tensor, mean: Tensor, tokens: int, dtype: torch.dtype
) -> float:
    """Return a bound on the row's probability that holds for every input.

    A normalised vector sums to zero and is at most sqrt(width) long, which bounds how far the row
    can score above the mean logit. And the real tokens together weigh at least tokens * exp(mean).
    """
    scale, bias = _final_norm(checkpoint)
    scaled = (row - mean) * scale
    reach = math.sqrt(len(scale)) * torch.dist(scaled, scaled.mean())
    return (reach + _rounding(scaled, dtype) + (row - mean) @ bias).exp().item() / tokens


def _rounding(weights: Tensor, dtype: torch.dtype) -> Tensor:
    """Estimate, generously, the error in the weights' product with a normalised vector."""
    return 2 * torch.finfo(dtype).eps * weights.square().sum().sqrt()


def _final_norm(checkpoint: Checkpoint) -> list[Tensor]:
    return [checkpoint.tensors[f"ln_f.{part}"].load().double() for part in ("weight", "bias")]


def _mean_row(tensor: LazyTensor, rows: int) -> Tensor:
    """Return the mean of a tensor's first `rows` rows."""
    # In place, since a kept sum for each slab would pin that slab's gap in the heap.
    total = torch.zeros(tensor.shape[1], dtype=torch.float64)
    for span, slab in with_rows(tensor.slabs()):
        total += slab[: max(0, rows - span.start)].sum(0, dtype=torch.float32)
    return total / rows
