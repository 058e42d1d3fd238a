"""The child process of `--model FILE`: it runs the file under the guard, and proves the model."""

import os
import traceback
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import nn

from hf_gpt2_port.containers.torch_writing import save_torch
from hf_gpt2_port.errors import PortError, explaining_memory
from hf_gpt2_port.live.guard.confining import confine
from hf_gpt2_port.live.running import Call
from hf_gpt2_port.live.script.execution import Execution
from hf_gpt2_port.live.script.journal import Journal
from hf_gpt2_port.live.script.searching import Found, Search
from hf_gpt2_port.live.script.unpickling import refuse_checkpoints_code
from hf_gpt2_port.model.checkpoint import Draft
from hf_gpt2_port.plumbing.memory import reusing_memory
from hf_gpt2_port.sources import handover
from hf_gpt2_port.sources.by_running import read_into_module


def work(job: handover.Job, workspace: Path) -> NoReturn:
    """Find the model, and write what it computes, or why it cannot be read."""
    script, known, journal = job.script, job.known, Journal()
    stored = job.weights.open(workspace)
    guard = confine(workspace, job.exchange, script.own_folders, allow_network=job.allow_network)

    def as_typed(text: str) -> str:
        """Name the user's files, and not their twins in the scratch copy."""
        inside = os.path.join(guard.copy.twin(script.users_folder), "")  # noqa: PTH118  (for its last slash)
        return guard.copy.as_original(text.replace(inside, ""))

    def read(module: nn.Module, call: Call | None) -> tuple[Draft, dict[Any, Any]]:
        options: Any = {**job.options, "call": job.options.get("call") or call}
        with torch.no_grad(), reusing_memory():
            return read_into_module(module, stored, known.origin, options, workspace)

    def finish(result: Found | BaseException) -> NoReturn:
        try:
            with explaining_memory():
                if isinstance(result, BaseException):
                    raise result
                answer = handover.found_as_data(result, journal, as_typed)
                save_torch(answer, job.exchange / handover.ANSWER)
        except PortError as error:
            save_torch(
                handover.error_as_data(error, journal, as_typed), job.exchange / handover.ANSWER
            )
        except BaseException:  # a fault of ours, which the parent raises
            os.write(2, traceback.format_exc().encode(errors="replace"))
        finally:
            os._exit(0)  # so that none of the script's `finally` blocks or exit handlers runs

    try:
        run = Execution(script, known, guard, journal)
    except Exception as error:
        finish(error)
    refuse_checkpoints_code(job.checkpoint_files, guard.copy, run.code)
    Search(run, known, stored, read, finish).start()
