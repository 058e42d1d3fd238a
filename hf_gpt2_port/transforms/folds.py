"""Fold what stock GPT-2 has no place for into its own tensors, with the same logits.

Folds are computed in float64 and kept in at least float32, since half precision would round them.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from hf_gpt2_port.errors import grouped, not_gpt2
from hf_gpt2_port.model.checkpoint import (
    EMBEDDING,
    HEAD_BIAS,
    LM_HEAD,
    LORA,
    PROJECTIONS,
    AnyCheckpoint,
    Checkpoint,
    Draft,
)
from hf_gpt2_port.model.tensors import LazyTensor, Tensors, cast, holds, with_rows
from hf_gpt2_port.plumbing.memory import allocate, copy_into, dense

# A larger shift of the final norm's bias would cost the hidden state its precision.
LARGEST_SHIFT = 100.0


def fold(draft: Draft) -> Draft:
    """Give each of FOLDS the tensors that it claims, refuse any that are left, and tie the head."""
    rest = dict(draft.unfolded)
    for pattern, apply in FOLDS:
        if claimed := {name: rest.pop(name) for name in list(rest) if re.fullmatch(pattern, name)}:
            draft = apply(draft, claimed)
    if rest:
        raise not_gpt2(draft.origin, f"tensors that cannot be folded in ({grouped(rest)})")
    return tied(replace(draft, unfolded={}))


def tied(draft: Draft) -> Draft:
    """Drop a head that equals the embedding bit for bit. One that has drifted in training stays."""
    tensors = dict(draft.tensors)
    head = tensors.pop(LM_HEAD, None)
    if head is None or not holds(head.load(), tensors[EMBEDDING]):
        return draft
    return replace(draft, tensors=tensors).noting("steps", "tied the head: it equals the embedding")


def with_lora(draft: Draft, updates: Tensors, scale: float) -> Draft:
    """Add LoRA's updates to the tensors of the same names."""

    def adapted(weight: LazyTensor, update: LazyTensor) -> LazyTensor:
        dtype = _precise(weight.dtype)

        def load_slabs() -> Iterator[Tensor]:
            base = dense(weight.load())
            for rows, slab in with_rows(update.slabs()):
                precise = copy_into(allocate(slab.shape, slab.dtype), base[rows])
                yield cast(precise.add_(slab, alpha=scale), dtype)

        return LazyTensor.of_slabs(weight.shape, dtype, load_slabs)

    # Each of a tied pair has its own adapter, so the other keeps the weights that they shared.
    if updates.keys() & {EMBEDDING, LM_HEAD}:
        draft = _untied(draft)
    changed = {name: adapted(draft.tensors[name], update) for name, update in updates.items()}
    step = f"folded LoRA adapters into {len(changed)} matrices, at a scale of {scale:g}"
    return draft.with_tensors(changed).noting("steps", step)


def with_scaled_embedding(draft: Draft, factor: float) -> Draft:
    """Multiply the embedding by a factor that the trainer applies to it, and not to the head."""
    tokens = draft.tensors[EMBEDDING]
    scaled = _by_rows(tokens, tokens.shape[1], lambda rows, _: rows * factor)
    step = f"multiplied the embedding by {factor:.4g}, so the head is not tied to it"
    return _untied(draft).with_tensors({EMBEDDING: scaled}).noting("steps", step)


def with_scaled_queries(draft: Draft, factor: float) -> Draft:
    """Multiply the queries by the factor that a trainer's attention scale has over GPT-2's."""
    width = draft.sizes.n_embd
    factors = torch.tensor([factor, 1, 1], dtype=torch.float64).repeat_interleave(width)

    def scaled(tensor: LazyTensor) -> LazyTensor:
        dtype = _precise(tensor.dtype)
        return LazyTensor(tensor.shape, dtype, lambda: (tensor.load() * factors).to(dtype))

    changed = {name: scaled(t) for name, t in draft.tensors.items() if ".c_attn." in name}
    step = f"multiplied the queries by {factor:.4g}, for the attention scale"
    return draft.with_tensors(changed).noting("steps", step)


def with_constant_norm(checkpoint: Checkpoint) -> Checkpoint:
    """Move the final norm's scale and bias into an untied head, which makes inert rows possible."""
    head = checkpoint.tensors[checkpoint.head_name]
    folded = _with_biased_head(
        checkpoint, LM_HEAD, head, lambda rows, _: (rows, rows.new_zeros(()))
    )
    if checkpoint.proof and not all(sample.is_logits for sample in checkpoint.proof.samples):
        folded = replace(folded, proof=None)  # it is of the hidden state, which has now changed
    return folded.noting("steps", "folded the final norm's scale and bias into an untied head")


def _untied(draft: Draft) -> Draft:
    return (
        draft.with_tensors({LM_HEAD: draft.tensors[EMBEDDING]})
        if draft.head_name == EMBEDDING
        else draft
    )


def _fold_lora(draft: Draft, updates: Tensors) -> Draft:
    if draft.lora_scale is None:
        return draft.asking(
            "--lora-scale",
            f"{draft.origin} has LoRA adapters, but not their scale. Pass --lora-scale with the "
            "factor that training put on them: alpha / rank in peft and loralib, and either that "
            "or plain alpha in the book's LoRALayer. If the weights were saved with them merged "
            "in, as loralib's are by eval() unless merge_weights=False, pass 0.",
        )
    return with_lora(draft, {n.removesuffix(LORA): t for n, t in updates.items()}, draft.lora_scale)


def _fold_projections(draft: Draft, projections: Tensors) -> Draft:
    """Fold transformer-lm's projections of its embeddings to another width, and back."""
    into, into_bias, back, back_bias = (projections[name].load().double() for name in PROJECTIONS)
    tokens, positions, width = draft.tensors[EMBEDDING], draft.tensors["wpe.weight"], len(into)
    draft = draft.with_tensors(
        {
            EMBEDDING: _by_rows(tokens, width, lambda rows, _: rows @ into.T),
            "wpe.weight": _by_rows(positions, width, lambda rows, _: rows @ into.T + into_bias),
        }
    ).noting("steps", "folded in_proj into the embeddings, and out_proj into an untied head")
    return _with_biased_head(draft, LM_HEAD, tokens, lambda m, _: (m @ back, m @ back_bias))


def _fold_head_bias(draft: Draft, claimed: Tensors) -> Draft:
    bias = claimed[HEAD_BIAS].load().double()
    head, norm_bias = draft.tensors[draft.head_name], draft.tensors["ln_f.bias"]
    if not bias.any():
        return draft.noting("dropped", "the head's bias, which is zero")
    shift = _solve(head, bias) if draft.is_classifier else None
    if shift is None:
        name = draft.head_name if draft.is_classifier else LM_HEAD
        draft = draft.noting("steps", "folded the head's bias into the head")
        return _with_biased_head(draft, name, head, lambda rows, span: (rows, bias[span]))
    shifted = (norm_bias.load() + shift).to(_precise(norm_bias.dtype))
    return (
        draft.with_tensors({"ln_f.bias": LazyTensor.of(shifted)})
        .noting("steps", "folded the classifier's bias into the final norm's")
        .noting("limits", "GPT2Model's last hidden state is shifted by a constant; logits are not")
    )


# A regex for the unfolded tensors that each claims. In this order: a head can have an adapter, and
# the head that the projections make can have a bias.
FOLDS: list[tuple[str, Callable[[Draft, Tensors], Draft]]] = [
    (rf".+{re.escape(LORA)}", _fold_lora),
    ("|".join(PROJECTIONS), _fold_projections),
    (HEAD_BIAS, _fold_head_bias),
]


def _solve(head: LazyTensor, bias: Tensor) -> Tensor | None:
    """Find a small hidden vector that the head turns into `bias`, if there is one."""
    matrix = head.load().double()
    if not (matrix.isfinite().all() and bias.isfinite().all()):
        return None
    shift: Tensor = torch.linalg.pinv(matrix) @ bias
    is_exact = torch.allclose(matrix @ shift, bias, rtol=0, atol=1e-10)
    return shift if is_exact and shift.abs().max() < LARGEST_SHIFT else None


def _with_biased_head(
    draft: AnyCheckpoint,
    name: str,
    source: LazyTensor,
    head_and_bias: Callable[[Tensor, slice], tuple[Tensor, Tensor]],
) -> AnyCheckpoint:
    """Make a head without a bias that gives the logits of one with it.

    A normalised vector sums to zero, which leaves each row's mean free to carry a bias. The final
    norm's own scale and bias move into the head, and it becomes `normalised + 1`.
    """
    scale, shift = (draft.tensors[f"ln_f.{part}"] for part in ("weight", "bias"))
    (width,) = scale.shape

    def carrying(rows: Tensor, span: slice) -> Tensor:
        head, bias = head_and_bias(rows, span)
        scaled, constant = head * scale.load(), head @ shift.load().double() + bias
        return scaled - scaled.mean(1, keepdim=True) + constant[:, None] / width

    ones = {
        f"ln_f.{p}": LazyTensor.of(torch.ones(width, dtype=scale.dtype)) for p in ("weight", "bias")
    }
    folded = draft.with_tensors({name: _by_rows(source, width, carrying), **ones})
    note = "GPT2Model's last hidden state is the normalised vector plus one; logits are unchanged"
    return folded.noting("limits", note)


def _by_rows(
    source: LazyTensor, width: int, compute: Callable[[Tensor, slice], Tensor]
) -> LazyTensor:
    dtype = _precise(source.dtype)

    def load_slabs() -> Iterator[Tensor]:
        return (compute(slab.double(), span).to(dtype) for span, slab in with_rows(source.slabs()))

    return LazyTensor.of_slabs((source.shape[0], width), dtype, load_slabs)


def _precise(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)
