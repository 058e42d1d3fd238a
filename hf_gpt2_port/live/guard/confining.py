"""Put the current process under every layer of the guard. There is no way back."""

import os
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from hf_gpt2_port.live.guard import landlock
from hf_gpt2_port.live.guard.audit import Audit
from hf_gpt2_port.live.guard.scratch_copy import ScratchCopy
from hf_gpt2_port.live.guard.writers import Writers

# Libraries keep downloads in these folders, and write locks and logs even to read them.
CACHES = (
    *("HOME", "USERPROFILE", "XDG_CACHE_HOME", "XDG_CONFIG_HOME", "MPLCONFIGDIR", "TORCH_HOME"),
    *("HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_DATASETS_CACHE", "HF_XET_CACHE"),
    *("TIKTOKEN_CACHE_DIR", "DATA_GYM_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "NLTK_DATA"),
)
# With these, libraries go straight to their caches, instead of failing to connect again and again.
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1"}
# The C library keeps the locks of multiprocessing here, and even a pool of threads needs them.
SHARED_MEMORY = Path("/dev/shm")


@dataclass(frozen=True)
class Guard:
    """What a confined process can ask of its guard."""

    copy: ScratchCopy
    audit: Audit


def confine(
    workspace: Path, exchange: Path, projects: Sequence[Path], *, allow_network: bool
) -> Guard:
    """Copy the `projects` into `workspace`, and allow changes only there and in `exchange`."""
    writable = [workspace.resolve(), exchange.resolve()]
    copy = ScratchCopy(writable[0] / "copy", writable)
    for folder in projects:
        copy.add_project(folder)
    _move_caches(copy, writable[0] / "tmp")
    os.environ.update({} if allow_network else OFFLINE)
    sys.dont_write_bytecode = True
    has_project = any(folder.is_relative_to(SHARED_MEMORY) for folder in projects)
    for_locks = [SHARED_MEMORY] if SHARED_MEMORY.is_dir() and not has_project else []
    landlock.restrict([*writable, *for_locks], allow_network=allow_network)
    audit = Audit(copy, allow_network=allow_network)
    audit.install()
    Writers(copy).install()
    return Guard(copy, audit)


def _move_caches(copy: ScratchCopy, temporary: Path) -> None:
    """Point libraries at the twins of their caches, which they can read and write."""
    os.environ.setdefault("DATA_GYM_CACHE_DIR", str(Path(tempfile.gettempdir(), "data-gym-cache")))
    for name in CACHES:
        if folder := os.environ.get(name):
            os.environ[name] = str(copy.own(Path(folder).expanduser()))
    temporary.mkdir()
    os.environ.update(dict.fromkeys(("TMPDIR", "TEMP", "TMP"), str(temporary)))
    tempfile.tempdir = None
