"""The part of `convert` that needs transformers: save the folder, reload it, and compare."""

import gc
import os
from concurrent.futures import Future

import torch

from hf_gpt2_port import reference
from hf_gpt2_port.checkpoint import Checkpoint
from hf_gpt2_port.errors import VerificationError
from hf_gpt2_port.live.matching import Match
from hf_gpt2_port.output.pretrained import Model, quiet_transformers
from hf_gpt2_port.output.sampling import sample
from hf_gpt2_port.output.saving import save_folder
from hf_gpt2_port.output.staging import Stage
from hf_gpt2_port.verification import outputs
from hf_gpt2_port.verification.folder import check_folder
from hf_gpt2_port.verification.tensors import stored_tensors


def write_and_verify(
    checkpoint: Checkpoint,
    pending: Future[reference.Expected],
    match: Match | None,
    stage: Stage,
    shard_size: int,
    prompt: str | None,
) -> tuple[dict[str, float], str | None]:
    """What was measured, and the model's answer to `prompt`."""
    with quiet_transformers():
        save_folder(checkpoint, stage.folder, shard_size)
        expected, stored = pending.result(), stored_tensors(stage.folder, stage.scratch)
        findings = check_folder(checkpoint, stage.folder, stored, expected)
        measured = findings.measured
        if expected.cast_error is not None:
            measured["cast_error"] = expected.cast_error
        if match and findings.model:
            measured["module_error"] = match.error
            if expected.cast_error is None:
                error = _from_module(checkpoint, findings.model, match)
                measured["module_log_prob_error"] = error
                if error > outputs.TOLERANCE:
                    findings.problems.append(f"its outputs differ from the module's by {error:.2g}")
        if findings.problems or findings.gaps or findings.model is None:
            raise VerificationError(
                f"The folder made from {checkpoint.origin} failed verification, so it was not "
                "kept. Please report this, with these lines:",
                findings.problems + findings.gaps,
            )
        text = None
        if prompt is not None:
            text = sample(checkpoint, findings.model, findings.tokenizer, prompt)
    del findings, stored
    if os.name == "nt":  # Windows cannot rename a folder while a file in it is mapped
        gc.collect()
    return measured, text


def _from_module(checkpoint: Checkpoint, model: Model, match: Match) -> float:
    errors = []
    for each in match.samples:
        _, positions, columns = each.output.shape
        if each.kind == "logits":
            found = outputs.model_logits(model, each.ids)[:, -positions:, :columns]
            errors.append(reference.largest_difference(checkpoint, found, each.output.float()))
        else:
            hidden = model.transformer(each.ids).last_hidden_state[:, -positions:]
            errors.append(torch.dist(hidden, each.output.float(), torch.inf).item())
    return max(errors)
