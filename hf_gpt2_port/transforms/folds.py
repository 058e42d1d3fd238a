"""Fold what stock GPT-2 has no place for into its own tensors, with the same logits.

Folds are computed in float64 and kept in at least float32, since half precision would round them.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from hf_gpt2_port.checkpoint import EMBEDDING, LM_HEAD, Checkpoint
from hf_gpt2_port.errors import MissingSettingError
from hf_gpt2_port.layouts.importing import HEAD_BIAS, PROJECTIONS
from hf_gpt2_port.tensors import LazyTensor, same_bits, with_rows

# A larger shift of the final norm's bias would cost the hidden state its precision.
LARGEST_SHIFT = 100.0


def fold(checkpoint: Checkpoint) -> Checkpoint:
    """In this order: a classifier's head can have an adapter too."""
    return _tie(_fold_head_bias(_fold_projections(_fold_lora(checkpoint))))


def _fold_lora(checkpoint: Checkpoint) -> Checkpoint:
    scale = checkpoint.lora_scale
    if not checkpoint.lora:
        return checkpoint
    if scale is None:
        raise MissingSettingError(
            f"{checkpoint.origin} has LoRA adapters, but not their scale. Pass --lora-scale with "
            "the factor in the forward of its LoRALayer: alpha / rank in some versions of the "
            "book's code, and plain alpha in others."
        )

    def adapted(weight: LazyTensor, update: LazyTensor) -> LazyTensor:
        dtype = _precise(weight.dtype)
        return LazyTensor(
            weight.shape, dtype, lambda: weight.load().add(update.load(), alpha=scale).to(dtype)
        )

    changed = {name: adapted(checkpoint.tensors[name], u) for name, u in checkpoint.lora.items()}
    step = f"folded LoRA adapters into {len(changed)} matrices, at a scale of {scale:g}"
    return replace(checkpoint.with_tensors(changed), lora={}).noting("steps", step)


def _fold_projections(checkpoint: Checkpoint) -> Checkpoint:
    """transformer-lm can project its embeddings to another width, and back before the head."""
    if PROJECTIONS[0] not in checkpoint.unfolded:
        return checkpoint
    into, into_bias, back, back_bias = (checkpoint.unfolded[n].load().double() for n in PROJECTIONS)
    tokens, positions, width = (
        checkpoint.tensors[EMBEDDING],
        checkpoint.tensors["wpe.weight"],
        len(into),
    )
    checkpoint = checkpoint.with_tensors(
        {
            EMBEDDING: _by_rows(tokens, width, lambda rows, _: rows @ into.T),
            "wpe.weight": _by_rows(positions, width, lambda rows, _: rows @ into.T + into_bias),
        }
    ).noting("steps", "folded in_proj into the embeddings, and out_proj into an untied head")
    return _with_biased_head(checkpoint, LM_HEAD, tokens, lambda m, _: (m @ back, m @ back_bias))


def _fold_head_bias(checkpoint: Checkpoint) -> Checkpoint:
    if HEAD_BIAS not in checkpoint.unfolded:
        return checkpoint
    bias = checkpoint.unfolded[HEAD_BIAS].load().double()
    head, norm_bias = checkpoint.tensors[checkpoint.head_name], checkpoint.tensors["ln_f.bias"]
    if not bias.any():
        return replace(checkpoint, unfolded={}).noting("dropped", "the head's bias, which is zero")
    shift = _solve(head, bias) if checkpoint.is_classifier else None
    if shift is None:
        name = checkpoint.head_name if checkpoint.is_classifier else LM_HEAD
        checkpoint = checkpoint.noting("steps", "folded the head's bias into the head")
        return _with_biased_head(checkpoint, name, head, lambda rows, span: (rows, bias[span]))
    shifted = (norm_bias.load() + shift).to(_precise(norm_bias.dtype))
    return (
        replace(checkpoint.with_tensors({"ln_f.bias": LazyTensor.of(shifted)}), unfolded={})
        .noting("steps", "folded the classifier's bias into the final norm's")
        .noting("limits", "GPT2Model's last hidden state is shifted by a constant; logits are not")
    )


def _solve(head: LazyTensor, bias: Tensor) -> Tensor | None:
    """A small hidden vector that the head turns into `bias`, if there is one."""
    matrix = head.load().double()
    if not (matrix.isfinite().all() and bias.isfinite().all()):
        return None
    shift: Tensor = torch.linalg.pinv(matrix) @ bias
    is_exact = torch.allclose(matrix @ shift, bias, rtol=0, atol=1e-10)
    return shift if is_exact and shift.abs().max() < LARGEST_SHIFT else None


def _with_biased_head(
    checkpoint: Checkpoint,
    name: str,
    source: LazyTensor,
    head_and_bias: Callable[[Tensor, slice], tuple[Tensor, Tensor]],
) -> Checkpoint:
    """A normalised vector sums to zero, which leaves each row's mean free to carry a bias.

    The final norm's own scale and bias move into the head, and it becomes `normalised + 1`.
    """
    scale, shift = (checkpoint.tensors[f"ln_f.{part}"] for part in ("weight", "bias"))
    (width,) = scale.shape

    def carrying(rows: Tensor, span: slice) -> Tensor:
        head, bias = head_and_bias(rows, span)
        scaled, constant = head * scale.load(), head @ shift.load().double() + bias
        return scaled - scaled.mean(1, keepdim=True) + constant[:, None] / width

    ones = {
        f"ln_f.{p}": LazyTensor.of(torch.ones(width, dtype=scale.dtype)) for p in ("weight", "bias")
    }
    folded = checkpoint.with_tensors({name: _by_rows(source, width, carrying), **ones})
    note = "GPT2Model's last hidden state is the normalised vector plus one; logits are unchanged"
    return replace(folded, unfolded={}).noting("limits", note)


def _tie(checkpoint: Checkpoint) -> Checkpoint:
    """By value: a head may be an equal copy, or have drifted from the embedding in training."""
    tensors = dict(checkpoint.tensors)
    head = tensors.pop(LM_HEAD, None)
    if head is None or not same_bits(head.load(), tensors[EMBEDDING].load()):
        return checkpoint
    return replace(checkpoint, tensors=tensors).noting(
        "steps", "tied the head: it equals the embedding"
    )


def _by_rows(
    source: LazyTensor, width: int, compute: Callable[[Tensor, slice], Tensor]
) -> LazyTensor:
    dtype = _precise(source.dtype)

    def load_slabs() -> Iterator[Tensor]:
        return (compute(slab.double(), span).to(dtype) for span, slab in with_rows(source.slabs()))

    return LazyTensor.of_slabs((source.shape[0], width), dtype, load_slabs)


def _precise(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)
