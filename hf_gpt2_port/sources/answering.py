"""What every child process does around the user's file: confine itself, and write one answer."""

import os
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from hf_gpt2_port.containers.torch_writing import save_torch
from hf_gpt2_port.errors import PortError, explaining_memory
from hf_gpt2_port.live.guard.confining import confine
from hf_gpt2_port.live.script.execution import Execution
from hf_gpt2_port.live.script.journal import Journal
from hf_gpt2_port.live.script.unpickling import refuse_checkpoints_code
from hf_gpt2_port.sources import handover


class Answering:
    """A child at work on its job. Making one puts the process under the guard."""

    def __init__(self, job: handover.Job, workspace: Path) -> None:
        self._job, self._journal = job, Journal()
        folders = job.script.own_folders
        self._guard = confine(workspace, job.exchange, folders, allow_network=job.allow_network)

    def execution(self) -> Execution:
        """Prepare the run of the user's file. If it cannot even be parsed, that is the answer."""
        job = self._job
        try:
            run = Execution(job.script, job.known, self._guard, self._journal)
        except Exception as error:
            self.fail(error)
        refuse_checkpoints_code(job.checkpoint_files, self._guard.copy, run.code)
        return run

    def as_typed(self, text: str) -> str:
        """Name the user's files in a sentence, and not their twins in the scratch copy."""
        copy = self._guard.copy
        inside = os.path.join(copy.twin(self._job.script.users_folder), "")  # noqa: PTH118  (for its last slash)
        return copy.as_original(text.replace(inside, ""))

    def fail(self, error: BaseException) -> NoReturn:
        """End with an error as the answer."""

        def raising() -> NoReturn:
            raise error

        self.finish(raising)

    def finish(self, answer: Callable[[], dict[str, Any]]) -> NoReturn:
        """Write what `answer` returns, or the error that it raises, and end the process."""

        def write(data: dict[str, Any]) -> None:
            data |= handover.journal_as_data(self._journal, self.as_typed)
            save_torch(data, self._job.exchange / handover.ANSWER)

        try:
            with explaining_memory():
                write(answer())
        except PortError as error:
            write(handover.error_as_data(error, self.as_typed))
        except BaseException:  # a fault of ours, which the parent raises
            os.write(2, traceback.format_exc().encode(errors="replace"))
        finally:
            os._exit(0)  # so that none of the script's `finally` blocks or exit handlers runs
