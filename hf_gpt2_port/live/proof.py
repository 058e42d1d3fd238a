"""Prove a Draft against the forward pass of the module that it came from."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from hf_gpt2_port.errors import some
from hf_gpt2_port.live.running import RunError
from hf_gpt2_port.live.tracing.anatomy import Anatomy
from hf_gpt2_port.live.tracing.attention import find_products, require_causal_mask
from hf_gpt2_port.live.tracing.refusals import NotGpt2Error, seen
from hf_gpt2_port.live.tracing.trace import Trace
from hf_gpt2_port.model import probes, reference
from hf_gpt2_port.model.checkpoint import Checkpoint, Draft, Proof, Sample
from hf_gpt2_port.transforms.folds import fold

# Of the largest output. In float64, a module's constants may still be float32. In float32, this is
# about twice what rounding alone gives, and whatever exceeds it is judged in float64.
RELATIVE_TOLERANCES = {torch.float64: 1e-6, torch.float32: 3e-6}
# Parameters times ids. From here on, a pass that fills the context takes seconds in float64.
COSTLY = 2 * 10**10
SHORT = 24
# A module that returns only its last position shows the others on shorter inputs.
PREFIXES = (2, 5, 11)
POSITIONS_AT_ONCE = 128
MOST_SPECIAL_IDS = 8
# Of a long input's logits, for the check of the folder. Any hidden state shows in so many.
COLUMNS_PER_CHANNEL = 2


@dataclass(frozen=True)
class Comparison:
    """What a module returned, how far the reference pass is from it, and if that is rounding."""

    sample: Sample
    error: float
    is_same: bool


def agrees(draft: Draft, anatomy: Anatomy) -> bool:
    """Tell whether a draft computes what the module does on a short input."""
    ids = anatomy.trace.random_ids(_lengths(anatomy.trace, draft)[0])
    return _compared(_in_float64(draft), anatomy, ids).is_same


def proven(draft: Draft, anatomy: Anatomy) -> Draft:
    """Attach what the module returns on short inputs and on one that fills its context.

    Raise if the draft computes anything else.
    """
    trace, checkpoint = anatomy.trace, _in_float64(draft)
    samples, errors = [], list[float]()
    for length in _lengths(trace, draft):
        ids = trace.random_ids(length, length)
        # Only once float64 has shown the arithmetic, so that what is left to see is the length.
        is_long = bool(errors) and length > SHORT
        if is_long and (sample := _agreeing_in_float32(checkpoint, anatomy, ids)):
            samples.append(sample)
            continue
        found = _compared(checkpoint, anatomy, ids)
        if not found.is_same:
            raise _refusal(trace, length, found.error)
        samples.append(found.sample)
        errors.append(found.error)
    draft = replace(draft, proof=Proof(samples, max(errors)))
    return draft.noting("limits", *_special_ids(checkpoint, anatomy), *trace.notes)


def _lengths(trace: Trace, draft: Draft) -> list[int]:
    context = draft.sizes.n_positions
    short = [SHORT, *(PREFIXES if trace.output.length == 1 else ())]
    return [*(n for n in short if n < context and not trace.has_fixed_length), context]


def _agreeing_in_float32(checkpoint: Checkpoint, anatomy: Anatomy, ids: Tensor) -> Sample | None:
    """Return the module's output if float64 would be costly, and float32 leaves no doubt."""
    if checkpoint.parameters * len(ids) >= COSTLY:
        with suppress(RunError):
            found = _compared(checkpoint, anatomy, ids, torch.float32)
            return found.sample if found.is_same else None
    return None


def _compared(
    checkpoint: Checkpoint, anatomy: Anatomy, ids: Tensor, precision: torch.dtype = torch.float64
) -> Comparison:
    """Run both sides, and compare all of their outputs."""
    output = anatomy.trace.run(ids, precision)
    output = output.log() if anatomy.stream.returns_probabilities else output
    hidden = reference.hidden_states(checkpoint, ids[None], precision)[0, -len(output) :]
    head, error = checkpoint.tensors[checkpoint.head_name], 0.0
    for rows, expected in zip(*(x.split(POSITIONS_AT_ONCE) for x in (hidden, output)), strict=True):
        found = reference.project(rows, head) if anatomy.has_head else rows
        error = max(error, _distance(checkpoint, found, expected, are_logits=anatomy.has_head))
    largest = max(1.0, *(abs(end.item()) for end in output.aminmax()))
    is_same = math.isfinite(largest) and error <= RELATIVE_TOLERANCES[precision] * largest
    width = output.shape[1]
    step = width // (COLUMNS_PER_CHANNEL * anatomy.width) if len(output) > SHORT else 1
    columns = slice(0, width, max(1, step))
    kept = output[None, :, columns].to(torch.float32, copy=True)
    return Comparison(Sample(ids[None], kept, anatomy.has_head, columns), error, is_same)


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
        special += [] if _compared(checkpoint, anatomy, ids).is_same else [str(number)]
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
