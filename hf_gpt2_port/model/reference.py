"""GPT-2's forward pass, written without transformers. It holds one weight at a time."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from hf_gpt2_port.model.activations import ACTIVATIONS, canonical
from hf_gpt2_port.model.checkpoint import EMBEDDING, Checkpoint
from hf_gpt2_port.model.tensors import LazyTensor, cast, with_rows
from hf_gpt2_port.plumbing import progress
from hf_gpt2_port.plumbing.products import product

CPU = torch.device("cpu")


def hidden_states(
    checkpoint: Checkpoint,
    ids: Tensor,
    dtype: torch.dtype = torch.float32,
    head_counts: Sequence[int] | None = None,
    device: torch.device = CPU,
) -> Tensor:
    """Compute the final norm's output. With `head_counts`, each row of `ids` has its own."""
    settings, tensors = checkpoint.settings, checkpoint.tensors
    activation = ACTIVATIONS[canonical(settings.activation_function)]

    def parameters(layer: str) -> list[Tensor]:
        parts = (tensors[f"{layer}.{part}"].load() for part in ("weight", "bias"))
        return [cast(part, dtype).to(device) for part in parts]

    def norm(x: Tensor, layer: str) -> Tensor:
        weight, bias = parameters(layer)
        return functional.layer_norm(x, x.shape[-1:], weight, bias, settings.layer_norm_epsilon)

    def linear(x: Tensor, layer: str) -> Tensor:
        weight, bias = parameters(layer)
        return product(x, weight).add_(bias)

    def attend(qkv: Tensor, heads: int, block: int) -> Tensor:
        query, key, value = qkv.unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4)
        scale = 1 / math.sqrt(query.shape[-1]) if settings.scale_attn_weights else 1.0
        scale /= block + 1 if settings.scale_attn_by_inverse_layer_idx else 1
        mixed = functional.scaled_dot_product_attention(
            query, key, value, is_causal=True, scale=scale
        )
        return mixed.transpose(1, 2).flatten(2)

    counts = head_counts or [checkpoint.n_head]
    positions = tensors["wpe.weight"].load()[: ids.shape[1]]
    x = (_look_up(tensors[EMBEDDING], ids).to(dtype) + positions.to(dtype)).to(device)
    for block in progress.track(range(checkpoint.sizes.n_layer), "Running the model", "block"):
        h = f"h.{block}"
        qkv = linear(norm(x, f"{h}.ln_1"), f"{h}.attn.c_attn").chunk(len(counts))
        mixed = [attend(rows, heads, block) for rows, heads in zip(qkv, counts, strict=True)]
        x = x + linear(torch.cat(mixed), f"{h}.attn.c_proj")
        x = x + linear(activation(linear(norm(x, f"{h}.ln_2"), f"{h}.mlp.c_fc")), f"{h}.mlp.c_proj")
    return norm(x, "ln_f")


def project(hidden: Tensor, head: LazyTensor) -> Tensor:
    """Multiply hidden states by a head, a slab of its rows at a time."""
    result = hidden.new_empty(*hidden.shape[:-1], head.shape[0])
    for rows, slab in with_rows(head.slabs()):
        result[..., rows] = product(hidden, cast(slab, hidden.dtype).T)
    return result


def logits(checkpoint: Checkpoint, ids: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Compute the logits at every position."""
    hidden = hidden_states(checkpoint, ids, dtype)
    return project(hidden, checkpoint.tensors[checkpoint.head_name])


def losses(checkpoint: Checkpoint, ids: Tensor, device: torch.device = CPU) -> Tensor:
    """Compute the loss on each id but the first of its row, with a slab of the logits at a time."""
    head = checkpoint.tensors[checkpoint.head_name]
    hidden = hidden_states(checkpoint, ids[:, :-1], device=device)
    losses = torch.full_like(hidden[..., 0], -math.inf)
    for slab in head.slabs():
        scores = product(hidden, slab.to(device, hidden.dtype).T)
        torch.logaddexp(losses, scores.logsumexp(-1), out=losses)
    return losses - (hidden * _look_up(head, ids[:, 1:]).to(device, hidden.dtype)).sum(-1)


def _look_up(embedding: LazyTensor, ids: Tensor) -> Tensor:
    found = torch.zeros(*ids.shape, embedding.shape[1], dtype=embedding.dtype)
    for rows, slab in with_rows(embedding.slabs()):
        inside = (ids >= rows.start) & (ids < rows.stop)
        found[inside] = slab[ids[inside] - rows.start]
    return found
