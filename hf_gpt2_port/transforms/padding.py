"""Pad the vocabulary with rows that no input can make likely.

Rows of zeros score 0 while real logits lie near -100, so they would take nearly all probability.
The final norm offers better: with scale g and bias b, its output h always has h.(1/g) = c, where
c = sum(b/g). So the row mean(rows) - K (1/g) / c scores exactly K below the mean logit.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from hf_gpt2_port import limits
from hf_gpt2_port.checkpoint import EMBEDDING, GPT2_VOCAB_SIZE, LM_HEAD, Checkpoint
from hf_gpt2_port.errors import UsageError
from hf_gpt2_port.tensors import LazyTensor, join

TARGET_LEAK = 1e-8
LARGEST_LEAK = 1e-6
# The nearer c is to zero, the larger the row, until float32 cannot compute its logit this well.
LARGEST_ROUNDING = 1e-3
ROWS_AT_ONCE = 2048


def with_padding(checkpoint: Checkpoint, wanted: int | bool | None) -> Checkpoint:
    """`wanted` is a number of rows, False for none, or None for the format's default."""
    rows, width = checkpoint.tensors[EMBEDDING].shape
    total = _target(checkpoint, wanted)
    if total <= rows:
        return checkpoint
    added = total - rows
    padding = {
        n: _mean_row(checkpoint.tensors[n].load())
        for n in (EMBEDDING, LM_HEAD)
        if n in checkpoint.tensors
    }
    step = f"padded the vocabulary from {rows:,} to {total:,} rows"
    if not checkpoint.is_classifier:
        name = checkpoint.head_name
        inert = _inert_row(checkpoint, padding[name], added)
        if inert is not None:
            padding[name], step = inert, f"{step}, with inert rows"
        else:
            step = f"{step}, with mean rows"
            checkpoint = checkpoint.noting(
                "limits",
                "the final norm has next to no bias, so the padding is not inert: generate() "
                "suppresses it, but it takes part in a loss; --no-pad-vocab leaves it out",
            )
    padded = {}
    for name, row in padding.items():
        tensor = checkpoint.tensors[name]
        padded[name] = join([tensor, LazyTensor.of(row.to(tensor.dtype).expand(added, width))], 0)
    return replace(checkpoint.with_tensors(padded), added_rows=added).noting("steps", step)


def ids_to_suppress(checkpoint: Checkpoint) -> list[int]:
    """The rows that have no token, unless they are inert."""
    rows = checkpoint.sizes.vocab_size
    tokens = checkpoint.vocabulary.size if checkpoint.vocabulary else checkpoint.trained_rows
    if checkpoint.is_classifier or tokens == rows:
        return []
    head = checkpoint.tensors[checkpoint.head_name].load()
    mean = _mean_row(head[:tokens])
    leaks = torch.cat(
        [_worst_leaks(checkpoint, part, mean, tokens) for part in head[tokens:].split(ROWS_AT_ONCE)]
    )
    # Inert rows are added last, so the end of the list is what can be spared.
    remaining = leaks.flip(0).cumsum(0).flip(0)
    return list(range(tokens, tokens + int((~(remaining <= LARGEST_LEAK)).sum())))


def _target(checkpoint: Checkpoint, wanted: int | bool | None) -> int:
    if wanted is None or wanted is False:
        return (checkpoint.default_padding or 0) if wanted is None else 0
    if wanted is True:
        return GPT2_VOCAB_SIZE
    rows = checkpoint.sizes.vocab_size
    if type(wanted) is not int or not rows <= wanted <= limits.AXIS_LENGTH:
        raise UsageError(
            f"--pad-vocab is {wanted}, but {checkpoint.origin} has {rows:,} rows, which are never "
            f"cut. Give a number from that up to {limits.AXIS_LENGTH:,}."
        )
    return wanted


def _inert_row(checkpoint: Checkpoint, mean: Tensor, count: int) -> Tensor | None:
    scale, bias = _final_norm(checkpoint)
    rows, dtype = checkpoint.sizes.vocab_size, checkpoint.tensors[checkpoint.head_name].dtype
    gap, constant = math.log(count / (rows * TARGET_LEAK)), (bias / scale).sum()
    # In bfloat16, rounding eats a share of the gap that grows as c shrinks. So widen it if we can.
    eaten = 2 * torch.finfo(torch.bfloat16).eps * math.sqrt(len(scale)) / constant.abs()
    for wanted in (gap * (1 + eaten.clamp(max=1)), gap):
        row = (mean - wanted / scale / constant).to(dtype).double()
        leak = count * _worst_leaks(checkpoint, row[None], mean, rows)
        rounding = torch.finfo(torch.float32).eps * (row * scale).norm() / 2
        if leak <= LARGEST_LEAK and rounding <= LARGEST_ROUNDING:
            return row
    return None


def _worst_leaks(checkpoint: Checkpoint, padding: Tensor, mean: Tensor, tokens: int) -> Tensor:
    """For each row, a bound on its probability that holds for every input.

    A normalised vector sums to zero and is at most sqrt(width) long, which bounds how far the row
    can score above the mean logit. And the real tokens together weigh at least tokens * exp(mean).
    """
    scale, bias = _final_norm(checkpoint)
    offset = padding.double() - mean
    scaled = offset * scale
    reach = math.sqrt(len(scale)) * (scaled - scaled.mean(1, keepdim=True)).norm(dim=1)
    bound: Tensor = (reach + offset @ bias).exp() / tokens
    return bound


def _final_norm(checkpoint: Checkpoint) -> list[Tensor]:
    return [checkpoint.tensors[f"ln_f.{part}"].load().double() for part in ("weight", "bias")]


def _mean_row(rows: Tensor) -> Tensor:
    sums = [part.sum(0, dtype=torch.float32) for part in rows.split(ROWS_AT_ONCE)]
    return torch.stack(sums).double().sum(0) / len(rows)
