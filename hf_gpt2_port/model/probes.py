"""The inputs that models are tried on, and the measures of what comes out."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from hf_gpt2_port.model import reference
from hf_gpt2_port.model.checkpoint import BaseCheckpoint, Checkpoint

COPY_LENGTH = 24


@dataclass(frozen=True)
class Expected:
    """What a checkpoint computes for the repeated ids."""

    ids: Tensor
    logits: Tensor
    # How far a cast has moved them, if there was one.
    cast_error: float | None = None


def expect(checkpoint: Checkpoint, original: Checkpoint | None = None) -> Expected:
    """Run the reference pass, and measure how far a cast has moved it from the `original`."""
    ids = repeated_ids(checkpoint)
    result = reference.logits(checkpoint, ids)
    if original is None or not checkpoint.is_cast_of(original):
        return Expected(ids, result)
    exact = reference.logits(original, ids)
    rounded = result[..., : exact.shape[-1]]
    return Expected(ids, result, largest_difference(checkpoint, rounded, exact))


def random_ids(checkpoint: BaseCheckpoint, length: int, seed: int = 0) -> Tensor:
    """Return one sequence of random ids that all have a token and a trained row."""
    generator = torch.Generator().manual_seed(seed)
    tokens = min(checkpoint.token_count, checkpoint.trained_rows)
    return torch.randint(tokens, (1, length), generator=generator)


def repeated_ids(checkpoint: BaseCheckpoint, seed: int = 0) -> Tensor:
    """Return random ids twice over. Only attention that is wired right can predict the copy."""
    context = checkpoint.sizes.n_positions
    once = random_ids(checkpoint, max(1, min(COPY_LENGTH, context // 2)), seed)
    return once.repeat(1, 2)[:, :context]


def second_copy(sequence: Tensor) -> Tensor:
    """Keep the positions from which the second copy can be predicted: all of it but its last."""
    return sequence[:, sequence.shape[1] // 2 : -1]


def copy_loss(second_copy_logits: Tensor, ids: Tensor) -> float | None:
    """Return the loss on the second copy, or None if the context is too short to hold one."""
    targets = ids[0, ids.shape[1] // 2 + 1 :]
    return functional.cross_entropy(second_copy_logits[0], targets).item() if len(targets) else None


def largest_difference(
    checkpoint: Checkpoint, left: Tensor, right: Tensor, columns: slice = slice(None)
) -> float:
    """Return the largest difference in log-probabilities, or in a classifier's logits.

    A classifier may have a single output, whose log-probability is always zero.
    """
    if not checkpoint.is_classifier:
        left, right = left.log_softmax(-1), right.log_softmax(-1)
    return (left - right)[..., columns].abs_().max().nan_to_num(torch.inf).item()
