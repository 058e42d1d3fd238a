"""Prove a Draft against the forward pass of the module that it came from, in float64."""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from hf_gpt2_port.errors import some
from hf_gpt2_port.live.tracing.anatomy import Anatomy
from hf_gpt2_port.live.tracing.attention import find_products, require_causal_mask
from hf_gpt2_port.live.tracing.refusals import NotGpt2Error, seen
from hf_gpt2_port.live.tracing.trace import Trace
from hf_gpt2_port.model import probes, reference
from hf_gpt2_port.model.checkpoint import Checkpoint, Draft, Proof, Sample
from hf_gpt2_port.transforms.folds import fold

# Of the largest output. Both sides run in float64, but a module's constants may be float32.
RELATIVE_TOLERANCE = 1e-6
SHORT = 24
# A module that returns only its last position shows the others on shorter inputs.
PREFIXES = (2, 5, 11)
POSITIONS_AT_ONCE = 128
MOST_SPECIAL_IDS = 8


def agrees(draft: Draft, anatomy: Anatomy) -> bool:
    """Tell whether a draft computes what the module does on a short input."""
    ids = anatomy.trace.random_ids(_lengths(anatomy.trace, draft)[0])
    return _compared(_in_float64(draft), anatomy, ids)[2]


def proven(draft: Draft, anatomy: Anatomy) -> Draft:
    """Attach what the module returns on short inputs and on one that fills its context.

    Raise if the draft computes anything else.
    """
    trace, checkpoint = anatomy.trace, _in_float64(draft)
    samples, errors = [], []
    for length in _lengths(trace, draft):
        sample, error, is_same = _compared(checkpoint, anatomy, trace.random_ids(length, length))
        if not is_same:
            raise _refusal(trace, length, error)
        samples.append(sample)
        errors.append(error)
    draft = replace(draft, proof=Proof(samples, max(errors)))
    return draft.noting("limits", *_special_ids(checkpoint, anatomy), *trace.notes)


def _lengths(trace: Trace, draft: Draft) -> list[int]:
    context = draft.sizes.n_positions
    short = [SHORT, *(PREFIXES if trace.output.length == 1 else ())]
    return [*(n for n in short if n < context and not trace.has_fixed_length), context]


def _compared(checkpoint: Checkpoint, anatomy: Anatomy, ids: Tensor) -> tuple[Sample, float, bool]:
    """Run both sides. Return the module's output, their distance, and whether that is rounding."""
    output = anatomy.trace.run(ids)
    output = output.log() if anatomy.stream.returns_probabilities else output
    hidden = reference.hidden_states(checkpoint, ids[None], torch.float64)[0, -len(output) :]
    head, error = checkpoint.tensors[checkpoint.head_name], 0.0
    for rows, expected in zip(*(x.split(POSITIONS_AT_ONCE) for x in (hidden, output)), strict=True):
        found = reference.project(rows, head) if anatomy.has_head else rows
        error = max(error, _distance(checkpoint, found, expected, are_logits=anatomy.has_head))
    largest = max(1.0, *(abs(end.item()) for end in output.aminmax()))
    is_same = math.isfinite(largest) and error <= RELATIVE_TOLERANCE * largest
    return Sample(ids[None], output[None].float(), anatomy.has_head), error, is_same


def _distance(
    checkpoint: Checkpoint, found: Tensor, expected: Tensor, *, are_logits: bool
) -> float:
    if found.shape != expected.shape:
        return math.inf
    if are_logits:
        return probes.largest_difference(checkpoint, found, expected)
    return (found - expected).abs().nan_to_num(math.inf).max().item()


def _special_ids(checkpoint: Checkpoint, anatomy: Anatomy) -> Iterator[str]:
    """Name the ids that the module tests for, if its outputs on them are not GPT-2's."""
    trace, special = anatomy.trace, []
    for number in trace.special_ids[:MOST_SPECIAL_IDS]:
        ids = trace.random_ids(min(trace.length, checkpoint.sizes.n_positions))
        ids[-2] = number
        special += [] if _compared(checkpoint, anatomy, ids)[2] else [str(number)]
    if special:
        yield (
            f"the module treats the id {some(special)} specially, as with a padding mask, and the "
            "result does not; they agree on inputs without it, so hide it with attention_mask"
        )


def _refusal(trace: Trace, length: int, error: float) -> NotGpt2Error:
    """Look for the mask that differs on a longer input, and otherwise say what was measured."""
    try:
        for products in find_products(trace.again(length)):
            require_causal_mask(products)
    except NotGpt2Error as refusal:
        return refusal
    return seen(
        f"outputs that differ by {error:.2g} on {length} tokens from those of the GPT-2 that it "
        f"was on {trace.length}, so something in it depends on the input's length or its ids"
    )


def _in_float64(draft: Draft) -> Checkpoint:
    """Fold a draft without rounding."""
    if draft.unfolded:
        draft = draft.with_tensors({n: t.to(torch.float64) for n, t in draft.tensors.items()})
    return fold(draft).trial(draft.n_head)
