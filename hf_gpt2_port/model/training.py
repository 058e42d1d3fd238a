"""What a trainer recorded of a checkpoint, and the data on which its loss can be measured again."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Validation:
    """How the trainer measured one of its recorded losses, on these very weights."""

    key: str
    path: Path  # a file of token ids
    window: int  # the ids in each window, of which all but the first were predicted
    # How many windows it took, at the least. None for all that the file has.
    windows: int | None = None
    # Set if it read only this many ids, from the file's start.
    first_ids: int | None = None
    # Set if the window is a constant in the trainer's script, which people lower.
    may_be_shorter: bool = False


@dataclass(frozen=True)
class Training:
    """Where a checkpoint stands in its run."""

    # The `step`, and other counts and losses under the trainer's own names.
    recorded: Mapping[str, float] = field(default_factory=dict)
    validation: Validation | None = None
