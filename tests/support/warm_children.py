"""Children that start at once: forked from a server that has imported torch already.

A real child takes two seconds to import it. The tests that start one are marked `cold`.
"""

import io
import multiprocessing
import os
import sys
import tempfile
from pathlib import Path

from hf_gpt2_port.live.guard.child import ERRORS, serve

SERVER = multiprocessing.get_context("forkserver")
CHILDREN = [f"hf_gpt2_port.sources.{name}_child" for name in ("script", "tokenizer")]
SERVER.set_forkserver_preload([*CHILDREN, "torch._dynamo"])


class WarmChild:
    """As much of Popen as the guard uses."""

    stdin = None

    def __init__(self, module, workspace):
        self._arguments, self._process = (module, str(workspace)), None

    def communicate(self, job):
        surroundings = Path.cwd(), dict(os.environ)
        self._process = SERVER.Process(target=_serve, args=(job, *surroundings, *self._arguments))
        self._process.start()
        self._process.join()
        self.returncode = self._process.exitcode

    def kill(self):
        if self._process:
            self._process.kill()

    def wait(self):
        if self._process:
            self._process.join()


def _serve(job, folder, environment, module, workspace):
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = None
    os.dup2(os.open(Path(workspace, ERRORS), os.O_WRONLY | os.O_CREAT), 2)
    sys.stdin = io.TextIOWrapper(io.BytesIO(job))
    serve(module, workspace)
