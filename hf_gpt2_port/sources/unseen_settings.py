"""Settle the settings that a checkpoint's shapes do not show, when a script has built the model.

The weights load just as well into a model with another head count. So the script's count is taken
only if nothing speaks against it, or if something else confirms it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from hf_gpt2_port.errors import CheckpointError, UsageError
from hf_gpt2_port.formats.toolkit.arithmetic import ACTIVATION, words
from hf_gpt2_port.formats.toolkit.records import Record
from hf_gpt2_port.formats.toolkit.source import Source
from hf_gpt2_port.live.script.script import Known
from hf_gpt2_port.model.checkpoint import Draft
from hf_gpt2_port.model.tensors import Tensors
from hf_gpt2_port.transforms.folds import fold
from hf_gpt2_port.transforms.head_count import with_measured_head_count

SET_IT = (
    "Set the trained count in the script, in its arguments (at the end of the command, after --), "
    "or in the expression."
)
MOST_DOUBTS = 4


def with_heads_settled(draft: Draft, known: Known, doubts: list[str], stored: Tensors) -> Draft:
    """Check the model's head count against --n-head or a measurement, and ask if it is in doubt."""
    count, reasons = draft.n_head, [f"- {doubt}" for doubt in doubts[:MOST_DOUBTS]]
    if known.given_heads not in (None, count):
        finding = f"--n-head is {known.given_heads}, but the model in --model has {count} heads."
        raise UsageError("\n  ".join([finding, *reasons]), SET_IT)
    if known.n_head or "--ignore-setting" in draft.questions or _shapes_show_heads(draft, stored):
        return draft
    measured = with_measured_head_count(replace(fold(draft), n_head=None), draft)
    if measured.n_head == count:
        return draft.noting("steps", measured.notes.steps[-1])
    if measured.n_head:
        raise CheckpointError(
            f"The model in --model has {count} heads, but {draft.origin} was trained with "
            f"{measured.n_head}: we {measured.notes.steps[-1]}.",
            SET_IT,
        )
    if not doubts:
        return draft
    lines = [
        f"{draft.origin} does not record its head count. The model in --model has {count} heads, "
        "but it may have had another number in training:",
        *reasons,
        "Pass --n-head with the number that it was trained with. Do not guess: a wrong number "
        "loads without an error.",
    ]
    return draft.asking("--n-head", "\n  ".join(lines))


def asking_about_activation(
    draft: Draft, source: Source, records: Sequence[Record], defaults: Mapping[str, Any]
) -> Draft:
    """Ask for the activation if the script takes it as an argument that was not passed."""
    keys = (key for record in records for key in record.values)
    if source.options.get("activation") or any(ACTIVATION.fullmatch(words(key)) for key in keys):
        return draft
    for flag, value in defaults.items():
        if ACTIVATION.fullmatch(words(flag)):
            return draft.asking(
                "--activation",
                f"{draft.origin} does not record its activation, and the script's argument {flag} "
                f"was left at its default, {value}. Add that argument at the end of the command, "
                "after --, with the value that it had in training.",
            )
    return draft


def _shapes_show_heads(draft: Draft, stored: Tensors) -> bool:
    """Tell whether each head has matrices of its own, or the heads have an axis of their own."""
    count, sizes = draft.n_head or 1, draft.sizes
    one_head = sorted([sizes.n_embd, sizes.n_embd // count])
    shapes = [sorted(tensor.shape) for tensor in stored.values()]
    heads = shapes.count(one_head) + count * shapes.count(sorted([count, *one_head]))
    return count > 1 and heads >= 3 * count * sizes.n_layer
