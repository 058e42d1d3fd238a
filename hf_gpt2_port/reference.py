"""GPT-2's forward pass, written without transformers. It holds one weight at a time."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from hf_gpt2_port import progress
from hf_gpt2_port.activations import ACTIVATIONS, canonical
from hf_gpt2_port.checkpoint import EMBEDDING, Checkpoint
from hf_gpt2_port.tensors import LazyTensor, cast, with_rows

COPY_LENGTH = 24


@dataclass(frozen=True)
class Expected:
    """What a checkpoint computes for the repeated ids."""

    ids: Tensor
    logits: Tensor
    # How far a cast has moved them, if there was one.
    cast_error: float | None = None


def expect(checkpoint: Checkpoint, original: Checkpoint | None = None) -> Expected:
    """`original` is the same model before any cast and padding."""
    ids = repeated_ids(checkpoint)
    result = logits(checkpoint, ids)
    if original is None or not checkpoint.is_cast_of(original):
        return Expected(ids, result)
    exact = logits(original, ids)
    rounded = result[..., : exact.shape[-1]]
    return Expected(ids, result, largest_difference(checkpoint, rounded, exact))


def hidden_states(
    checkpoint: Checkpoint,
    ids: Tensor,
    dtype: torch.dtype = torch.float32,
    head_counts: Sequence[int] | None = None,
) -> Tensor:
    """The final norm's output. With `head_counts`, each row of `ids` is run with its own."""
    settings, tensors = checkpoint.settings, checkpoint.tensors
    activation = ACTIVATIONS[canonical(settings.activation_function)]
    counts = head_counts or [checkpoint.n_head] * len(ids)

    def parameters(layer: str) -> list[Tensor]:
        return [cast(tensors[f"{layer}.{part}"].load(), dtype) for part in ("weight", "bias")]

    def norm(x: Tensor, layer: str) -> Tensor:
        weight, bias = parameters(layer)
        return functional.layer_norm(x, x.shape[-1:], weight, bias, settings.layer_norm_epsilon)

    def linear(x: Tensor, layer: str) -> Tensor:
        weight, bias = parameters(layer)
        return x @ weight + bias

    def attend(qkv: Tensor, heads: int, block: int) -> Tensor:
        query, key, value = qkv.unflatten(-1, (3, heads, -1)).permute(1, 2, 0, 3)
        scores = query @ key.mT
        if settings.scale_attn_weights:
            scores /= math.sqrt(query.shape[-1])
        if settings.scale_attn_by_inverse_layer_idx:
            scores /= block + 1
        weights = scores.masked_fill(future, -math.inf).softmax(-1)
        return torch.matmul(weights, value).transpose(0, 1).flatten(1)

    length = ids.shape[1]
    future = torch.ones(length, length, dtype=torch.bool).triu(1)
    positions = tensors["wpe.weight"].load()[:length]
    x = _look_up(tensors[EMBEDDING], ids).to(dtype) + positions.to(dtype)
    for block in progress.track(range(checkpoint.sizes.n_layer), "Running the model", "block"):
        h = f"h.{block}"
        qkv = linear(norm(x, f"{h}.ln_1"), f"{h}.attn.c_attn")
        mixed = [attend(row, heads, block) for row, heads in zip(qkv, counts, strict=True)]
        x = x + linear(torch.stack(mixed), f"{h}.attn.c_proj")
        x = x + linear(activation(linear(norm(x, f"{h}.ln_2"), f"{h}.mlp.c_fc")), f"{h}.mlp.c_proj")
    return norm(x, "ln_f")


def project(hidden: Tensor, head: LazyTensor) -> Tensor:
    return torch.cat([hidden @ cast(slab, hidden.dtype).T for slab in head.slabs()], -1)


def logits(checkpoint: Checkpoint, ids: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    hidden = hidden_states(checkpoint, ids, dtype)
    return project(hidden, checkpoint.tensors[checkpoint.head_name])


def random_ids(checkpoint: Checkpoint, length: int, seed: int = 0) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(checkpoint.token_count, (1, length), generator=generator)


def repeated_ids(checkpoint: Checkpoint, seed: int = 0) -> Tensor:
    """Random ids, twice over. Only attention that is wired right can predict the second copy."""
    context = checkpoint.sizes.n_positions
    once = random_ids(checkpoint, max(1, min(COPY_LENGTH, context // 2)), seed)
    return once.repeat(1, 2)[:, :context]


def second_copy(sequence: Tensor) -> Tensor:
    """The positions from which the second copy can be predicted: all of it but its last."""
    return sequence[:, sequence.shape[1] // 2 : -1]


def copy_loss(second_copy_logits: Tensor, ids: Tensor) -> float | None:
    """None if the context is too short to hold a copy."""
    targets = ids[0, ids.shape[1] // 2 + 1 :]
    return functional.cross_entropy(second_copy_logits[0], targets).item() if len(targets) else None


def largest_difference(
    checkpoint: Checkpoint, left: Tensor, right: Tensor, columns: slice = slice(None)
) -> float:
    """In log-probabilities. A classifier may have a single output, so there it is in logits."""
    if not checkpoint.is_classifier:
        left, right = left.log_softmax(-1), right.log_softmax(-1)
    return (left - right)[..., columns].abs().nan_to_num(torch.inf).max().item()


def _look_up(embedding: LazyTensor, ids: Tensor) -> Tensor:
    found = torch.zeros(*ids.shape, embedding.shape[1], dtype=embedding.dtype)
    for rows, slab in with_rows(embedding.slabs()):
        inside = (ids >= rows.start) & (ids < rows.stop)
        found[inside] = slab[ids[inside] - rows.start]
    return found
