"""An export against its Checkpoint: the same when read back, and how far the trainer is from it."""

from hf_gpt2_port.errors import VerificationError
from hf_gpt2_port.model import probes, reference
from hf_gpt2_port.model.activations import canonical
from hf_gpt2_port.model.checkpoint import Checkpoint, Draft
from hf_gpt2_port.verification.tensors import compare_tensors


def require_same(checkpoint: Checkpoint, again: Draft) -> None:
    """Refuse an export that gave other tensors or another head count when it was read `again`."""
    problems = compare_tensors(checkpoint, again.tensors)
    if again.n_head != checkpoint.n_head:
        problems.append(f"the head count is {again.n_head}, not {checkpoint.n_head}")
    if problems:
        raise VerificationError(
            f"The export of {checkpoint.origin} did not read back the same, so it was not kept. "
            "Please report this, with these lines:",
            problems,
        )


def costs(exact: Checkpoint, checkpoint: Checkpoint, activation: str) -> dict[str, float]:
    """Measure how far a cast, and a trainer with this activation, move the log-probabilities."""
    changed = {"cast_error": checkpoint} if checkpoint.is_cast_of(exact) else {}
    if canonical(checkpoint.settings.activation_function) != activation:
        changed["gelu_error"] = exact.with_settings(activation_function=activation)
    measured: dict[str, float] = {"tensors_compared": len(checkpoint.tensors)}
    if not changed:
        return measured
    ids = probes.repeated_ids(exact)
    before = reference.logits(exact, ids)
    for key, other in changed.items():
        measured[key] = probes.largest_difference(exact, reference.logits(other, ids), before)
    return measured
