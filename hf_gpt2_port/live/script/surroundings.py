"""What a script finds around it: no keyboard, no screen, and perhaps not all of its files."""

import io
import os
import sys
from collections.abc import Callable
from functools import wraps
from typing import Any

import tqdm

from hf_gpt2_port.live.guard.audit import NoNetworkError, NoProgramsError, RefusedError
from hf_gpt2_port.live.guard.confining import Guard
from hf_gpt2_port.live.script.journal import Journal
from hf_gpt2_port.live.script.names import is_settings_file
from hf_gpt2_port.live.script.own_code import OwnCode
from hf_gpt2_port.live.script.shell import could_change_settings

# Installed plotting and logging libraries then need no screen, no account and no other process.
QUIET = {
    "MPLBACKEND": "Agg",
    "WANDB_MODE": "disabled",
    "TOKENIZERS_PARALLELISM": "false",
    "GIT_PYTHON_REFRESH": "quiet",
}
FILE_HELPERS = ("os", "genericpath", "posixpath", "ntpath", "pathlib", "codecs")


class Output(io.RawIOBase):
    """Takes what the script prints, and keeps only the end, which may say why it gave up."""

    name = "<output>"

    def __init__(self) -> None:
        self._end = b""

    @property
    def last_line(self) -> str:
        """The last line that is not empty."""
        return self._end.decode(errors="replace").strip().rpartition("\n")[2]

    def close(self) -> None:
        """Stay open, since a script may drop one of the two streams that lead here."""

    def writable(self) -> bool:
        """Say that it is."""
        return True

    def fileno(self) -> int:
        """Return the real standard output, which leads nowhere."""
        return 1

    def write(self, data: Any) -> int:
        """Keep the end."""
        self._end = (self._end + bytes(data))[-300:]
        return len(data)


class _Keyboard(io.RawIOBase):
    def __init__(self, on_read: Callable[[], None]) -> None:
        self._on_read = on_read

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._on_read()
        return 0


def without_terminal(on_input: Callable[[], None]) -> Output:
    """Replace the standard streams. `on_input` is called whenever the script reads a line."""
    output = Output()
    sys.stdin = io.TextIOWrapper(io.BufferedReader(_Keyboard(on_input)), "utf-8")
    sys.stdout, sys.stderr = (
        io.TextIOWrapper(output, "utf-8", "replace", write_through=True) for _ in range(2)
    )
    os.environ.update(QUIET)
    sys.modules["tqdm.notebook"] = tqdm  # its bars need Jupyter's widgets
    return output


def note_refusals(guard: Guard, code: OwnCode, journal: Journal) -> None:
    """Note what the guard refuses, since the script may catch the error and go on otherwise."""

    def note(error: RefusedError) -> None:
        if isinstance(error, NoNetworkError):
            journal.skip(f"{code.place()} needs the network", could_change_settings=True)
        elif isinstance(error, NoProgramsError) and code.is_calling("subprocess", "os"):
            matters = could_change_settings(error.command)
            journal.skip(f"{code.place()} could not start a program", could_change_settings=matters)

    guard.audit.on_refusal = note


def note_files(guard: Guard, code: OwnCode, journal: Journal) -> None:
    """Note the files that the script reads, and those that it looks for in vain."""
    stat = os.stat

    def note(path: str, *, exists: bool = False) -> None:
        if guard.copy.thread.is_busy or not code.is_calling(*FILE_HELPERS):
            return
        if exists:
            journal.read_paths.add(os.path.abspath(path))  # noqa: PTH100
            return
        if not os.path.isabs(path) and path not in journal.missed_paths[-100:]:  # noqa: PTH117
            journal.missed_paths.append(path)
        if is_settings_file(path):
            journal.skip(f"{code.place()} found no {path}", could_change_settings=True)

    @wraps(stat)
    def looking(path: Any, *args: Any, **kwargs: Any) -> os.stat_result:
        is_path = isinstance(path, str | os.PathLike) and kwargs.get("dir_fd") is None
        if is_path and not guard.copy.thread.is_busy:
            guard.copy.reveal(os.fsdecode(path))
        try:
            return stat(path, *args, **kwargs)
        except FileNotFoundError:
            if is_path:
                note(os.fsdecode(path))
            raise

    def opening(event: str, arguments: tuple[Any, ...]) -> None:
        is_read = event == "open" and not arguments[2] & os.O_CREAT
        if is_read and not isinstance(arguments[0], int):
            note(os.fsdecode(arguments[0]), exists=os.access(arguments[0], os.F_OK))

    os.stat = looking
    sys.addaudithook(opening)
