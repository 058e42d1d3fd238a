"""Check a module's outputs as a whole, before any of its parts is given a name."""

from contextlib import suppress

import torch
from torch import Tensor

from hf_gpt2_port.errors import some
from hf_gpt2_port.live.running import RunError
from hf_gpt2_port.live.tracing.attention import find_products, require_causal_mask
from hf_gpt2_port.live.tracing.graph import close
from hf_gpt2_port.live.tracing.refusals import A_BUG, NotGpt2Error, seen
from hf_gpt2_port.live.tracing.trace import Trace

# No trained logit is as low. People set one to -1e4, -1e9 or minus infinity.
FORBIDDEN_LOGIT = -5e3
SUPPRESS_IT = (
    "Take that line out of forward, and convert again. Then pass suppress_tokens=[...] to "
    "generate(), which forbids the same ids."
)
CHECK_THE_AXES = (
    "That is usually a bug, such as pe[:x.size(0)] where the batch comes first. No one GPT-2 "
    "computes what it did for every row in training. Correct it, and train again."
)


def require_ordinary(trace: Trace) -> None:
    """Refuse a module that is random, sees later tokens, or computes otherwise in a batch."""
    _require_no_forbidden_ids(trace)
    _require_repeatable(trace)  # before the rest, since dropout would pass for anything
    trace = trace.with_every_position or trace
    ids, others = trace.recorder.ids, trace.random_ids(64, seed=1)
    changed = torch.cat([ids[:-1], others[others != ids[-1]][:1]])
    result = trace.run(changed)
    if trace.output.length > 1 and not close(result[:-1], trace.result[:-1]):
        raise _leak(trace)
    _require_same_in_a_batch(trace, torch.stack([changed, ids]), torch.cat([result, trace.result]))


def _require_no_forbidden_ids(trace: Trace) -> None:
    is_forbidden = (trace.result < FORBIDDEN_LOGIT).all(0)
    if is_forbidden.any() and trace.result.nanmedian() > FORBIDDEN_LOGIT / 10:
        ids = some([str(number) for number in is_forbidden.nonzero().flatten().tolist()])
        feature = f"logits that are set to a huge negative number, to forbid the id {ids}"
        raise seen(feature, advice=SUPPRESS_IT)


def _require_repeatable(trace: Trace) -> None:
    if not trace.result.isfinite().all():
        raise seen("outputs that are NaN or infinite", advice="Check its masks and its weights.")
    if trace.recorder.dropout_places or not close(trace.run(trace.recorder.ids), trace.result):
        raise seen(
            "random results in evaluation mode",
            next(iter(trace.recorder.dropout_places), ""),
            "Make its dropout depend on self.training, as nn.Dropout does. The weights can stay.",
        )


def _leak(trace: Trace) -> NotGpt2Error:
    """Name the mask if it is the cause. Any other feature could be only an effect of the bug."""
    try:
        for products in find_products(trace):
            require_causal_mask(products)
    except NotGpt2Error as refusal:
        if refusal.advice == A_BUG:
            return refusal
    return seen("outputs that are not causal: the last token changes earlier ones", advice=A_BUG)


def _require_same_in_a_batch(trace: Trace, batch: Tensor, singly: Tensor) -> None:
    """Compare the sorted outputs, since a batch's may be laid out in any way."""
    with suppress(RunError):  # then it takes no batch, and was not trained on one
        together = trace.runner.run(batch)[trace.output_index].flatten()
        is_whole = len(together) == singly.numel()
        if is_whole and not close(together.sort().values, singly.flatten().sort().values):
            feature = "other outputs for a sequence in a batch than for the same sequence alone"
            raise seen(feature, advice=CHECK_THE_AXES)
