"""What the reloaded model computes, against the forward pass of the module that it came from."""

import torch

from hf_gpt2_port.hf_folder.stock_model import Model
from hf_gpt2_port.live.matching import Match, Sample
from hf_gpt2_port.model import probes
from hf_gpt2_port.model.checkpoint import Checkpoint
from hf_gpt2_port.verification import outputs
from hf_gpt2_port.verification.folder import Findings


def compare_with_module(
    findings: Findings, checkpoint: Checkpoint, match: Match, *, is_cast: bool
) -> None:
    """Add how far the folder is from the module. After a cast, only the reference pass counts."""
    findings.measured["module_error"] = match.error
    if findings.model and not is_cast:
        error = max(_error(checkpoint, findings.model, sample) for sample in match.samples)
        findings.measured["module_log_prob_error"] = error
        if error > outputs.TOLERANCE:
            findings.problems.append(f"its outputs differ from the module's by {error:.2g}")


def _error(checkpoint: Checkpoint, model: Model, sample: Sample) -> float:
    _, positions, columns = sample.output.shape
    if sample.kind == "logits":
        found = outputs.model_logits(model, sample.ids)[:, -positions:, :columns]
        return probes.largest_difference(checkpoint, found, sample.output.float())
    hidden = model.transformer(sample.ids).last_hidden_state[:, -positions:]
    return torch.dist(hidden, sample.output.float(), torch.inf).item()
