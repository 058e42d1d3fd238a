"""The child process of `--model FILE`: it runs the file under the guard, and proves the model."""

import os
from pathlib import Path
from typing import Any

import torch

from hf_gpt2_port.containers.source_files import SourceFiles
from hf_gpt2_port.containers.torch_writing import save_torch
from hf_gpt2_port.errors import PortError, explaining_memory
from hf_gpt2_port.live.guard.child import end_after
from hf_gpt2_port.live.guard.confining import confine
from hf_gpt2_port.live.script.building import built_module
from hf_gpt2_port.sources import handover
from hf_gpt2_port.sources.by_running import read_into_module

PROOF_SECONDS = 3600


def work(job: dict[str, Any], workspace: Path) -> None:
    """Build the model, and write what it computes, or why it cannot be read."""
    exchange, options, here = job["exchange"], job["options"], Path.cwd()
    projects = [job["file"].resolve().parent, here]
    guard = confine(workspace, exchange, projects, allow_network=job["allow_network"])
    os.chdir(guard.copy.twin(here))
    stored = handover.read_tree(exchange / handover.WEIGHTS)
    end_after(job["time_limit"])
    answer: dict[str, Any]
    try:
        with explaining_memory(), built_module(job["model"], SourceFiles(workspace)) as built:
            end_after(PROOF_SECONDS)
            with torch.no_grad():
                draft, config = read_into_module(
                    built[0], stored, job["origin"], options, workspace
                )
        plain = {k: v for k, v in config.items() if isinstance(v, str | int | float | None)}
        answer = {"draft": handover.draft_as_data(draft), "config": plain, "how": built[1]}
    except PortError as error:
        error.args = (guard.copy.as_original(str(error)),)
        answer = {"error": handover.error_as_data(error)}
    save_torch(answer, exchange / handover.ANSWER)
