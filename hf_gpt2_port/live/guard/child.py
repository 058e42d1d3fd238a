"""Start a child process for the user's code, send it a job, and make sure that it ends."""

import faulthandler
import gc
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import NoReturn

ERRORS = "errors.txt"


@dataclass(frozen=True)
class Child:
    """A process that is importing its libraries, or waiting for its job."""

    process: "subprocess.Popen[bytes]"
    workspace: Path

    def run(self, job: bytes) -> int:
        """Send the pickled job, wait for the child to end, and return its exit status."""
        self.process.communicate(job)
        return self.process.returncode

    @property
    def errors(self) -> str:
        """What native code, or Python as it ended, has printed to standard error."""
        return (self.workspace / ERRORS).read_text(encoding="utf-8", errors="replace")


@contextmanager
def started(module: str) -> Iterator[Child]:
    """Start a child that will call `work(job, workspace)` of a module. It ends with the block."""
    with tempfile.TemporaryDirectory(prefix="gpt2-port-", ignore_cleanup_errors=True) as name:
        process = _start(module, Path(name))
        try:
            yield Child(process, Path(name))
        finally:
            process.kill()
            process.wait()
            with suppress(OSError):
                process.stdin and process.stdin.close()


def end_after(seconds: float) -> None:
    """In the child: end the process then, whatever it is doing. This replaces an earlier limit."""
    faulthandler.dump_traceback_later(seconds, exit=True, file=2)


def serve(module: str, workspace: str) -> NoReturn:
    """In the child: import the module while the parent prepares the job, then do the job."""
    gc.disable()  # importing torch would set it off for a second, to no end
    work = import_module(module).work
    gc.freeze()
    gc.enable()
    if job := sys.stdin.buffer.read():  # there is none if the parent has died
        work(pickle.loads(job), Path(workspace))
    os._exit(0)


def _start(module: str, workspace: Path) -> "subprocess.Popen[bytes]":
    # The child must find the very libraries that this process has, however it came by them.
    folders = os.pathsep.join(os.path.abspath(folder) for folder in sys.path)  # noqa: PTH100
    with (workspace / ERRORS).open("wb") as errors:
        return subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, module, str(workspace)],
            env=os.environ | {"PYTHONPATH": folders, "CUDA_VISIBLE_DEVICES": ""},
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=errors,
            start_new_session=True,  # with no terminal to read a password from
        )


if __name__ == "__main__":
    serve(*sys.argv[1:])
