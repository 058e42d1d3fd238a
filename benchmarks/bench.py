"""Where jobs run: a folder for their files, and a Hub and a mirror on loopback."""

import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import hf_hub_download

from benchmarks.catalogue import REPOSITORY
from benchmarks.measuring import cost_of_call
from hf_gpt2_port.model.checkpoint import GPT2_REPOSITORY
from hf_gpt2_port.tokenization.byte_level import HF_NAMES
from tests.support.hub import Hub
from tests.support.mirror import Mirror

TOOL = [sys.executable, "-m", "hf_gpt2_port"]


class Bench:
    """Sets this process's environment, so that its children use the servers and the folder."""

    def __init__(self, work: Path) -> None:
        self.work, self.output = work, work / "out"
        self._hub, self._mirror = Hub(), Mirror(work)
        files = {name: Path(hf_hub_download(GPT2_REPOSITORY, name)) for name in HF_NAMES}
        self._hub.put(GPT2_REPOSITORY, {name: path.read_bytes() for name, path in files.items()})
        os.environ.update(
            HF_ENDPOINT=self._hub.url,
            HF_TOKEN=self._hub.token,
            HF_HUB_CACHE=str(work / "hub"),
            HF_HUB_DISABLE_XET="1",
            XDG_CACHE_HOME=str(work / "cache"),
            GPT2_PORT_BASE_URL=self._mirror.url,
            TF_ENABLE_ONEDNN_OPTS="0",  # or TensorFlow announces it
            NO_PROXY="127.0.0.1",
        )

    @contextmanager
    def source(self, kind: str, size: str) -> Iterator[Path]:
        """Generate a checkpoint, and delete it afterwards."""
        folder = self._mirror.folder = self.work / kind / size
        cost_of_call("from pathlib import Path", f"generate({kind!r}, {size!r}, Path('{folder}'))")
        if size not in ("tiny", "142M"):  # which are gone before the kernel writes them out
            os.sync()  # or the next run would pay for that
        yield folder
        shutil.rmtree(folder)

    def serve(self, folder: Path) -> None:
        """Put a folder's files on the Hub, until the next `tidy`."""
        self._hub.put(f"{REPOSITORY}-source", {p.name: p.read_bytes() for p in folder.iterdir()})

    def tidy(self) -> None:
        """Remove all that a run has written, uploaded or downloaded, but for GPT-2's tokenizer."""
        self._hub.reset()
        cached = (self.work / "hub").glob(f"models--{self._hub.user}--*")
        for folder in (self.output, self.work / "cache", *cached):
            shutil.rmtree(folder, ignore_errors=True)
