"""The folder that `convert` has just saved, which is kept only if nothing at all differs."""

from hf_gpt2_port.errors import VerificationError
from hf_gpt2_port.model.checkpoint import Checkpoint
from hf_gpt2_port.plumbing.staging import Stage
from hf_gpt2_port.verification.folder import Findings, check_folder
from hf_gpt2_port.verification.live_module import compare_with_module
from hf_gpt2_port.verification.tensors import stored_tensors


def verify_written(checkpoint: Checkpoint, exact: Checkpoint, stage: Stage) -> Findings:
    """Run every check on the stage's folder. `exact` is the model before any cast and padding."""
    stored = stored_tensors(stage.folder, stage.scratch)
    findings = check_folder(checkpoint, stage.folder, stored, exact=exact)
    compare_with_module(findings, checkpoint, exact)
    if differences := findings.problems + findings.gaps + findings.flaws:
        raise VerificationError(
            f"The folder made from {checkpoint.origin} failed verification, so it was not "
            "kept. Please report this, with these lines:",
            differences,
        )
    return findings
