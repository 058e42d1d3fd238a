"""The trainer's own validation loss, against ours on the same data.

It is the one check of a file that shares nothing with our tables. It can refute, never confirm.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from hf_gpt2_port.containers.token_files import TokenFile, open_tokens
from hf_gpt2_port.errors import RUN_IT, CheckpointError
from hf_gpt2_port.model.checkpoint import Checkpoint, Draft
from hf_gpt2_port.model.training import Validation
from hf_gpt2_port.tokenization.windows import random_windows
from hf_gpt2_port.verification.loss import Losses, measure

# The first sample: at most this many tokens, and this many times the parameters.
FIRST_TOKENS, FIRST_WORK = 8192, 4e10
ROUNDS, GROWTH = 4, 4
# In standard errors. Above the first a larger sample is taken, and only the second refuses.
DOUBT, CERTAINTY = 2, 5
# Fewer windows do not show their own spread. In real runs it is 0.2 to 0.7.
FEW_WINDOWS, USUAL_SPREAD = 16, 0.5
# Either sample may have this many windows of boilerplate too many, or too few, at a loss of zero.
EASY_WINDOWS = 2
ROUNDING = 0.01  # trainers measure in half precision
SHORTEST_WINDOW = 32


@dataclass(frozen=True)
class Comparison:
    """Our sample beside the trainer's number, which is a sample too."""

    ours: Losses
    recorded: float
    their_windows: int

    @property
    def gap(self) -> float:
        """How much worse ours is."""
        return self.ours.mean - self.recorded

    @property
    def looks_worse(self) -> bool:
        """Whether the gap is large enough to look into."""
        return self.gap > DOUBT * self.noise

    @property
    def is_settled(self) -> bool:
        """Whether a larger sample of ours would tell no more."""
        is_ample = len(self.ours.means) >= max(FEW_WINDOWS, GROWTH * self.their_windows)
        return is_ample or self.gap > self.margin or not self.looks_worse

    @property
    def margin(self) -> float:
        """The largest gap that chance could explain."""
        if len(self.ours.means) < FEW_WINDOWS:
            return math.inf
        return ROUNDING + CERTAINTY * self.noise + EASY_WINDOWS * self.ours.mean * self._shares

    @property
    def noise(self) -> float:
        """The standard error of the gap."""
        spread = max(self.ours.spread, USUAL_SPREAD * (len(self.ours.means) < FEW_WINDOWS))
        return spread * math.sqrt(self._shares)

    @property
    def _shares(self) -> float:
        """What one window counts for in our mean, plus what it does in the trainer's."""
        return 1 / len(self.ours.means) + 1 / self.their_windows


def with_trainers_loss_checked(draft: Draft, ignored: list[str]) -> Draft:
    """Measure the recorded loss again, and ask about one that is clearly better than ours."""
    validation = draft.training.validation
    if validation is None or draft.questions or draft.is_classifier:
        return draft
    key, checkpoint = validation.key, draft.finished()
    if key in ignored:
        return draft.noting("assumptions", f"by --ignore-setting, {key} was not checked")
    if validation.window > draft.sizes.n_positions + 1:
        return draft.noting("limits", f"{key} was not checked, since the context is now shorter")
    try:
        found = min(_comparisons(checkpoint, validation), key=lambda each: each.gap)
    except (CheckpointError, OSError) as error:
        cause = error.finding if isinstance(error, CheckpointError) else str(error)
        return draft.noting("notices", f"{key} was not checked: {cause}")
    if found.gap > found.margin:
        return draft.asking("--ignore-setting", _refusal(draft, validation, found))
    if (predicted := int(found.ours.counts[0])) < validation.window - 1:
        note = f"{key} fits windows of {predicted:,} tokens, so later positions may be untrained"
        draft = draft.noting("limits", note)
    return draft.with_losses(
        validation_loss=found.ours.mean,
        validation_tokens=found.ours.tokens,
        validation_noise=found.noise,
        recorded_loss=found.recorded,
    )


def _comparisons(checkpoint: Checkpoint, validation: Validation) -> Iterator[Comparison]:
    """Compare at the trainer's window and, while ours looks worse, at any that people prefer."""
    ids, predicted = _ids(checkpoint, validation), validation.window - 1
    while True:
        yield (found := _compared(checkpoint, validation, ids, predicted + 1))
        predicted //= 2
        if not (validation.may_be_shorter and found.looks_worse and predicted >= SHORTEST_WINDOW):
            return


def _compared(
    checkpoint: Checkpoint, validation: Validation, ids: TokenFile, window: int
) -> Comparison:
    """Measure a small sample, and larger ones for as long as the result is in doubt."""
    recorded = checkpoint.training.recorded[validation.key]
    theirs = validation.windows or ids.count // window
    count = max(1, int(min(FIRST_TOKENS, FIRST_WORK / checkpoint.parameters) / window))
    for _ in range(ROUNDS):
        ours = measure(checkpoint, random_windows(ids, window, count))
        found = Comparison(ours, recorded, theirs)
        if found.is_settled:
            break
        count *= GROWTH
    return found


def _ids(checkpoint: Checkpoint, validation: Validation) -> TokenFile:
    ids = open_tokens(validation.path, checkpoint.sizes.vocab_size)
    if ids.count < validation.window:
        raise CheckpointError(f"{validation.path} is shorter than one window.")
    return replace(ids, count=min(ids.count, validation.first_ids or ids.count))


def _refusal(draft: Draft, validation: Validation, found: Comparison) -> str:
    if draft.proof:
        code = "If it was trained with other code than that in --model, name that code."
    else:
        code = f"If the trainer's code was changed, GPT-2 computes something else. {RUN_IT}"
    return (
        f"{draft.origin} records {validation.key}={found.recorded:.3f}, but its loss on "
        f"{validation.path} is {found.ours.mean:.3f}. Chance explains at most {found.margin:.3f} "
        f"of that.\n  {code}\n  Only if the data has changed since, or that loss is of other "
        f"weights, pass --ignore-setting {validation.key}."
    )
