"""What the reloaded model computes, against the forward pass of the module that it came from."""

import torch

from hf_gpt2_port.hf_folder.stock_model import Model
from hf_gpt2_port.model import probes
from hf_gpt2_port.model.checkpoint import Checkpoint, Sample
from hf_gpt2_port.verification import outputs
from hf_gpt2_port.verification.folder import Findings


def compare_with_module(findings: Findings, checkpoint: Checkpoint, exact: Checkpoint) -> None:
    """Add how far the folder is from a live module, unless it is a cast of the `exact` model."""
    findings.measured |= checkpoint.measured
    if checkpoint.proof and findings.model and not checkpoint.is_cast_of(exact):
        error = max(_error(checkpoint, findings.model, each) for each in checkpoint.proof.samples)
        findings.measured["module_log_prob_error"] = error
        if error > outputs.TOLERANCE:
            findings.problems.append(f"its outputs differ from the module's by {error:.2g}")


def _error(checkpoint: Checkpoint, model: Model, sample: Sample) -> float:
    positions = sample.output.shape[1]
    if sample.is_logits:
        found = outputs.model_logits(model, sample.ids, sample.columns)[:, -positions:]
        return probes.largest_difference(checkpoint, found, sample.output)
    hidden = model.transformer(sample.ids)[0][:, -positions:]
    return torch.dist(hidden, sample.output, torch.inf).item()
