"""A model's loss on windows of ids, and how far a sample of them may be from the whole."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hf_gpt2_port.containers.token_files import Ids
from hf_gpt2_port.errors import CheckpointError, UsageError, first_line
from hf_gpt2_port.model import reference
from hf_gpt2_port.model.checkpoint import Checkpoint
from hf_gpt2_port.plumbing import progress
from hf_gpt2_port.tokenization.windows import Windows

# On a GPU, each weight is sent once for each batch, so larger batches pay.
TOKENS_AT_ONCE, TOKENS_AT_ONCE_ON_GPU = 1024, 8192
LARGEST_EXPONENT = 700


@dataclass(frozen=True)
class Losses:
    """The mean loss of each window, and the number of tokens that were predicted in it."""

    means: NDArray[np.float64]
    counts: NDArray[np.int64]
    is_sample: bool

    @property
    def mean(self) -> float:
        """The loss for each token, in nats."""
        return float(self.means @ self.counts) / self.tokens

    @property
    def tokens(self) -> int:
        """How many were predicted in all."""
        return int(self.counts.sum())

    @property
    def spread(self) -> float:
        """The standard deviation between windows, or zero if there is only one."""
        return float(self.means.std(ddof=1)) if len(self.means) > 1 else 0.0

    def summary(self) -> dict[str, float]:
        """Return the result under a report's names. Only a sample has a standard error."""
        perplexity = math.exp(min(self.mean, LARGEST_EXPONENT))
        error = {"loss_error": self.spread / math.sqrt(len(self.means))} if self.is_sample else {}
        return {"loss": self.mean, "perplexity": perplexity, "tokens": self.tokens, **error}


def measure(
    checkpoint: Checkpoint, windows: Windows, device: torch.device = reference.CPU
) -> Losses:
    """Run a model on every window, a batch at a time, in float32."""
    means: list[float] = []
    counts: list[int] = []
    at_once = TOKENS_AT_ONCE if device == reference.CPU else TOKENS_AT_ONCE_ON_GPU
    with progress.bar("Measuring the loss", len(windows.starts), unit="window") as bar:
        for batch in _batches(checkpoint, windows, at_once):
            means += _window_losses(checkpoint, batch, device)
            counts += [batch.shape[1] - 1] * len(batch)
            bar.update(len(batch))
    if not means:
        raise CheckpointError(f"{windows.path} has fewer than two tokens. Pass a longer one.")
    if not all(map(math.isfinite, means)):
        raise CheckpointError(
            f"The loss of {checkpoint.origin} on {windows.path} is not a finite number.",
            "Its training may have diverged: use an earlier checkpoint.",
        )
    return Losses(np.array(means), np.array(counts), windows.is_sample)


def chosen_device(name: "str | torch.device | None") -> torch.device:
    """Return the device that the user names, or else a GPU if there is one."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    try:
        device = torch.device(name or accelerator or reference.CPU)
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = first_line(error)
        raise UsageError(
            f"The device {name or accelerator} cannot be used ({cause}). Pass --device cpu."
        ) from error
    return device


def _window_losses(checkpoint: Checkpoint, batch: Tensor, device: torch.device) -> list[float]:
    try:
        with progress.showing(False), torch.autocast(device.type, enabled=False):
            return reference.losses(checkpoint, batch, device).mean(1).tolist()
    except torch.OutOfMemoryError as error:
        raise UsageError(f"{device} is out of memory. Free some, or pass --device cpu.") from error


def _batches(checkpoint: Checkpoint, windows: Windows, at_once: int) -> Iterator[Tensor]:
    """Stack neighbouring windows of the same length, up to `at_once` ids."""
    held: list[Ids] = []
    rows = checkpoint.sizes.vocab_size
    for ids in (ids for ids in map(windows.read, windows.starts) if len(ids) > 1):
        if ids.min() < 0 or ids.max() >= rows:
            raise _foreign_id(checkpoint, windows, min(ids.min(), 0) or ids.max())
        if held and (len(ids) != len(held[0]) or (len(held) + 1) * len(ids) > at_once):
            yield torch.from_numpy(np.array(held, np.int64))
            held = []
        held.append(ids)
    if held:
        yield torch.from_numpy(np.array(held, np.int64))


def _foreign_id(checkpoint: Checkpoint, windows: Windows, number: int) -> CheckpointError:
    return CheckpointError(
        f"{windows.path} has the id {number}, but {checkpoint.origin} has "
        f"{checkpoint.sizes.vocab_size:,} tokens.",
        "Use ids from the model's own tokenizer. Those in a .bin file must have at least 16 bits.",
    )
