"""The arrangements of attention's weights that shapes cannot tell apart, tried on the user's data.

A better one refutes the model as it was read. It is never adopted: the truth may not be among them.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import permutations, product

import numpy as np
import torch
from torch import Tensor

from hf_gpt2_port.errors import RUN_IT, CheckpointError
from hf_gpt2_port.model.checkpoint import Checkpoint
from hf_gpt2_port.model.tensors import LazyTensor
from hf_gpt2_port.plumbing import progress
from hf_gpt2_port.tokenization.windows import Windows
from hf_gpt2_port.verification.loss import Losses, measure

PARTS = ("query", "key", "value")
WINDOW = 64
# All are tried on a few windows, fewer in a large model, and the best again on more.
FIRST_WINDOWS, FIRST_WORK, SECOND_WINDOWS = 8, 1e10, 32
# A right model that has hardly been trained can lose by 0.03, and by more on a few tokens.
MARGIN, MARGIN_FOR_ONE_TOKEN = 0.1, 4


@dataclass(frozen=True)
class Arrangement:
    """How attention's weights may really lie in the tensors. The default is as they were read."""

    order: tuple[str, ...] = PARTS
    is_by_head: bool = False
    are_inputs_transposed: bool = False
    is_output_transposed: bool = False

    def __str__(self) -> str:
        changes = {
            f"the order {', '.join(self.order)}": self.order != PARTS,
            "query, key and value stored head by head": self.is_by_head,
            "the query, key and value matrices transposed": self.are_inputs_transposed,
            "attn.c_proj.weight transposed": self.is_output_transposed,
        }
        return " and ".join(words for words, applies in changes.items() if applies)

    def applied(self, checkpoint: Checkpoint) -> Checkpoint:
        """Return the model that the tensors are, if they are arranged like this."""
        changed = {}
        for name, tensor in checkpoint.tensors.items():
            if ".attn.c_attn." in name:
                load = partial(self._fused, tensor, checkpoint.n_head)
                changed[name] = LazyTensor(tensor.shape, tensor.dtype, load)
            elif name.endswith(".attn.c_proj.weight") and self.is_output_transposed:
                changed[name] = tensor.transposed()
        return checkpoint.with_tensors(changed)

    def _fused(self, tensor: LazyTensor, heads: int) -> Tensor:
        groups = tensor.load().unflatten(-1, (heads if self.is_by_head else 1, 3, -1))
        parts = [groups[..., self.order.index(part), :].flatten(-2) for part in PARTS]
        return torch.cat([p.t() if self.are_inputs_transposed else p for p in parts], -1)


def require_best_arrangement(
    checkpoint: Checkpoint, windows: Windows, device: torch.device
) -> Checkpoint:
    """Refuse a model whose loss is clearly lower with its attention arranged in another way."""
    short = windows.thinned(SECOND_WINDOWS).cut(WINDOW)
    affordable = int(FIRST_WORK / checkpoint.parameters / WINDOW)
    first, second = (
        short.thinned(min(FIRST_WINDOWS, affordable) or 1),
        short.thinned(SECOND_WINDOWS),
    )

    def loss(arrangement: Arrangement, sample: Windows) -> Losses:
        with progress.showing(False):
            return measure(arrangement.applied(checkpoint), sample, device)

    rivals = list(_rivals())
    best = min(
        progress.track(rivals, "Trying other arrangements", ""), key=lambda a: loss(a, first).mean
    )
    as_read, theirs = loss(Arrangement(), second), loss(best, second).mean
    ours, margin = as_read.mean, max(MARGIN, MARGIN_FOR_ONE_TOKEN / math.sqrt(as_read.tokens))
    # On text that is foreign to a model, breaking it can help, since it is then less sure.
    if theirs < ours - margin and theirs < _loss_without_context(second, checkpoint.token_count):
        raise CheckpointError(
            f"As --rename has named its tensors, {checkpoint.origin} has a loss of {ours:.2f} on "
            f"{windows.path}, but with {best} it has {theirs:.2f}. So the names do not tell how "
            "its attention is stored.",
            RUN_IT,
        )
    return checkpoint.with_losses(arrangements_tried=len(rivals))


def _rivals() -> Iterator[Arrangement]:
    switches = product((False, True), repeat=3)
    for order, (is_by_head, inputs, output) in product(permutations(PARTS), switches):
        rival = Arrangement(order, is_by_head, inputs, output)
        # Only separate matrices can be transposed unnoticed, and those are not stored by head.
        if rival != Arrangement() and not (is_by_head and inputs):
            yield rival


def _loss_without_context(windows: Windows, tokens: int) -> float:
    """Return the loss of guessing each id from the counts of the others, smoothed."""
    ids = np.concatenate([windows.read(start)[1:] for start in windows.starts])
    counts = np.unique(ids, return_counts=True)[1]
    chances = (counts - 1 + len(counts) / tokens) / (len(ids) - 1 + len(counts))
    return float(-counts @ np.log(chances)) / len(ids)
