"""A stored attention mask is evidence: it may be dropped only if it is the causal one."""

import torch

from hf_gpt2_port.errors import not_gpt2
from hf_gpt2_port.model.tensors import LazyTensor

CAUSAL_MASKS = "causal masks"
# Trainers give hidden scores -1e4 or less, which bfloat16 rounds a little.
HIDDEN = -9e3
ROWS_AT_ONCE = 256


def require_causal(origin: str, key: str, mask: LazyTensor) -> None:
    """Refuse a mask that shows a position anything but itself and all that come before it."""
    if not _is_causal(mask):
        seen = f"an attention mask that is not the causal one ({key}), as with a sliding window"
        raise not_gpt2(origin, seen)


def _is_causal(mask: LazyTensor) -> bool:
    values, size = mask.load(), mask.shape[-1] if mask.shape else 1
    if not values.numel() or values.is_complex():
        return False
    if not mask.shape:  # transformers once stored the score that hidden positions get
        return values.item() <= HIDDEN
    if mask.shape[-2:] != (size, size):
        return False
    shown, hidden = values.flatten(end_dim=-2)[0, [0, -1]] if size > 1 else (0, 1)
    # Trainers differ in whether a one shows or hides, and some add the mask to the scores.
    if {float(shown), float(hidden)} != {0, 1} and not (shown == 0 and float(hidden) <= HIDDEN):
        return False
    return size == 1 or all(
        bool((rows == torch.where(_past(start, rows.shape[-2], size), shown, hidden)).all())
        for start, rows in zip(
            range(0, size, ROWS_AT_ONCE), values.split(ROWS_AT_ONCE, -2), strict=True
        )
    )


def _past(start: int, rows: int, size: int) -> torch.Tensor:
    return torch.ones(rows, size, dtype=torch.bool).tril(start)
