"""Fold what stock GPT-2 has no place for into its own tensors, with the same logits.

Folds are computed in float64 and kept in at least float32, since half precision would round them.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from hf_gpt2_port.errors import grouped, not_gpt2
from hf_gpt2_port.model.checkpoint import EMBEDDING, HEAD_BIAS, LM_HEAD, LORA, PROJECTIONS, Draft
from hf_gpt2_port.model.tensors import LazyTensor, Tensors, same_bits, with_rows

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
    return _tie(replace(draft, unfolded={}))


def _fold_lora(draft: Draft, updates: Tensors) -> Draft:
    if (scale := draft.lora_scale) is None:
        return draft.asking(
            "--lora-scale",
            f"{draft.origin} has LoRA adapters, but not their scale. Pass --lora-scale with "
            "the factor in the forward of its LoRALayer: alpha / rank in some versions of the "
            "book's code, and plain alpha in others.",
        )

    def adapted(weight: LazyTensor, update: LazyTensor) -> LazyTensor:
        dtype = _precise(weight.dtype)
        return LazyTensor(
            weight.shape, dtype, lambda: weight.load().add(update.load(), alpha=scale).to(dtype)
        )

    names = (name.removesuffix(LORA) for name in updates)
    changed = {name: adapted(draft.tensors[name], updates[name + LORA]) for name in names}
    step = f"folded LoRA adapters into {len(changed)} matrices, at a scale of {scale:g}"
    return draft.with_tensors(changed).noting("steps", step)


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
    draft: Draft,
    name: str,
    source: LazyTensor,
    head_and_bias: Callable[[Tensor, slice], tuple[Tensor, Tensor]],
) -> Draft:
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


def _tie(draft: Draft) -> Draft:
    """Drop a head that equals the embedding bit for bit. One that has drifted in training stays."""
    tensors = dict(draft.tensors)
    head = tensors.pop(LM_HEAD, None)
    if head is None or not same_bits(head.load(), tensors[EMBEDDING].load()):
        return draft
    return replace(draft, tensors=tensors).noting("steps", "tied the head: it equals the embedding")


def _by_rows(
    source: LazyTensor, width: int, compute: Callable[[Tensor, slice], Tensor]
) -> LazyTensor:
    dtype = _precise(source.dtype)

    def load_slabs() -> Iterator[Tensor]:
        return (compute(slab.double(), span).to(dtype) for span, slab in with_rows(source.slabs()))

    return LazyTensor.of_slabs((source.shape[0], width), dtype, load_slabs)


def _precise(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)
