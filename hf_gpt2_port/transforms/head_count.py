"""Measure a head count that was never recorded: a trained model copies only with the right one."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from hf_gpt2_port.model import probes, reference
from hf_gpt2_port.model.checkpoint import EMBEDDING, HEAD_BIAS, Checkpoint, Draft
from hf_gpt2_port.transforms.folds import fold

ACCEPTED_HEAD_SIZES = range(16, 257)
# Other sizes compete too: if the truth is among them, its neighbour must not win by default.
SMALLEST_RIVAL_SIZE = 4
MARGIN = 0.75
FINALISTS = 4


def with_measured_head_count(draft: Draft, original: Draft) -> Draft:
    """Settle the head count, or ask for it. `original` is the same draft before its folds."""
    # Folding a classifier's bias shifts the hidden state, and spoils it for predicting tokens.
    rest = {name: tensor for name, tensor in original.unfolded.items() if name != HEAD_BIAS}
    probe = (fold(replace(original, unfolded=rest)) if draft.is_classifier else draft).trial(1)
    width = draft.sizes.n_embd
    counts = [count for count in divisors(width) if width // count >= SMALLEST_RIVAL_SIZE]
    first = _copy_losses(probe, counts, seed=0)
    best, finalists = _clear_winner(probe, first), list(first)[:FINALISTS]
    if best is None or best != _clear_winner(probe, _copy_losses(probe, finalists, seed=1)):
        return asking_for_head_count(draft)
    right, next_best = list(first.values())[:2]
    return replace(draft, n_head=best).noting(
        "steps",
        f"measured the head count, {best}: loss {right:.2f} on repeated tokens, "
        f"against {next_best:.2f} for the next best count",
    )


def divisors(width: int) -> list[int]:
    """List the head counts that a width allows."""
    return [count for count in range(1, width + 1) if width % count == 0]


def asking_for_head_count(draft: Draft) -> Draft:
    """Open the question of the head count."""
    return replace(draft, n_head=None).asking(
        "--n-head",
        f"{draft.origin} does not record its head count, and measuring did not settle it. "
        "Pass --n-head with the number in its training code. Do not guess: any number that "
        f"divides the width, {draft.sizes.n_embd}, loads without an error.",
    )


def _copy_losses(checkpoint: Checkpoint, counts: Sequence[int], seed: int) -> dict[int, float]:
    """Return each head count's loss on repeated tokens, the lowest first."""
    ids = probes.repeated_ids(checkpoint, seed)
    if len(counts) < 2:
        return {}
    hidden = reference.hidden_states(checkpoint, ids.expand(len(counts), -1), torch.float32, counts)
    # A classifier has lost its language-model head, but most began with it tied.
    head = checkpoint.tensors[EMBEDDING if checkpoint.is_classifier else checkpoint.head_name]
    logits = reference.project(probes.second_copy(hidden), head)
    losses = {n: probes.copy_loss(row[None], ids) for n, row in zip(counts, logits, strict=True)}
    finite = ((loss, n) for n, loss in losses.items() if loss is not None and math.isfinite(loss))
    return {count: loss for loss, count in sorted(finite)}


def _clear_winner(checkpoint: Checkpoint, losses: dict[int, float]) -> int | None:
    if len(losses) < 2:
        return None
    (count, loss), (_, next_best) = list(losses.items())[:2]
    copies = loss < math.log(checkpoint.sizes.vocab_size) / 4
    is_usual = checkpoint.sizes.n_embd // count in ACCEPTED_HEAD_SIZES
    return count if copies and is_usual and next_best - loss >= MARGIN else None
