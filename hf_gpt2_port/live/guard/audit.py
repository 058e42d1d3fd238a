"""Watch what Python itself is asked to do: prepare the copy for a change, or refuse it."""

import errno
import os
import socket
import sys
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, NoReturn

from hf_gpt2_port.live.guard.scratch_copy import ScratchCopy

WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
# These events change the file that their first argument leads to.
CHANGES = {
    *("os.truncate", "os.chmod", "os.chown", "os.chflags", "os.utime"),
    *("os.setxattr", "os.removexattr", "sqlite3.connect"),
}
# These change a folder's entries. For each entry: where its path is, and its folder's descriptor.
ENTRY_CHANGES = {
    "os.remove": [(0, 1)],
    "os.rmdir": [(0, 1)],
    "os.mkdir": [(0, 2)],
    "os.symlink": [(1, 2)],
    "os.link": [(1, 3)],
    "os.rename": [(0, 2), (1, 3)],
    "shutil.rmtree": [(0, 1)],
}
PROGRAMS = {
    *("subprocess.Popen", "os.system", "os.exec", "os.posix_spawn", "os.spawn", "os.startfile"),
    *("os.fork", "os.forkpty", "os.killpg"),
}
NETWORK = {
    *("socket.connect", "socket.bind", "socket.sendto", "socket.sendmsg", "socket.getaddrinfo"),
    *("socket.gethostbyname", "socket.gethostbyaddr", "socket.getnameinfo"),
}
MOST_LEVELS = 256


class RefusedError(PermissionError):
    """The guard did not let the user's code do something."""

    def __init__(self, what: str) -> None:
        super().__init__(errno.EACCES, what)

    def __str__(self) -> str:
        return str(self.strerror)


class NoProgramsError(RefusedError):
    """The code tried to start another program, or to signal one."""

    def __init__(self, command: str) -> None:
        super().__init__("it may not start other programs or worker processes")
        self.command = command


class NoNetworkError(RefusedError):
    """The code tried to use the network."""

    def __init__(self) -> None:
        super().__init__("it may not use the network")


class Audit:
    """The audit hook. `on_refusal` hears of each refusal, which the user's code may swallow."""

    def __init__(self, copy: ScratchCopy, *, allow_network: bool) -> None:
        self._copy, self._allow_network = copy, allow_network
        self.on_refusal: Callable[[RefusedError], None] = lambda error: None
        self._handlers: dict[str, Callable[[str, tuple[Any, ...]], None]] = {
            "open": self._opening,
            **dict.fromkeys(("os.listdir", "os.scandir"), self._listing),
            **dict.fromkeys(CHANGES, self._changing),
            **dict.fromkeys(ENTRY_CHANGES, self._changing_entries),
            **dict.fromkeys((*PROGRAMS, "os.kill"), self._starting),
            **dict.fromkeys(NETWORK, self._connecting),
        }

    def install(self) -> None:
        """Start watching, for the rest of the process's life."""
        sys.addaudithook(self._hook)
        # multiprocessing starts its workers in a way that raises no event.
        BaseProcess.start = lambda process: self._refuse(NoProgramsError(""))  # type: ignore[method-assign, assignment]

    def _hook(self, event: str, arguments: tuple[Any, ...]) -> None:
        if (handler := self._handlers.get(event)) and not self._copy.thread.is_busy:
            handler(event, arguments)

    def _opening(self, event: str, arguments: tuple[Any, ...]) -> None:
        file, _, flags = arguments
        if isinstance(file, int):
            return
        if flags & WRITING:
            self._prepare(os.fsdecode(file), keeps_contents=not flags & os.O_TRUNC)
        else:
            self._copy.reveal(os.fsdecode(file))

    def _listing(self, event: str, arguments: tuple[Any, ...]) -> None:
        # Every import lists the script's folder, and needs none of a crowd of data files.
        is_import = "importlib" in sys._getframe(2).f_globals.get("__name__", "")
        if not is_import and not isinstance(arguments[0], int):
            self._copy.reveal(os.fsdecode(arguments[0] or "."), with_entries=True)

    def _changing(self, event: str, arguments: tuple[Any, ...]) -> None:
        if not isinstance(arguments[0], int):
            path = os.fsdecode(arguments[0])
            if event == "sqlite3.connect":
                path = path.removeprefix("file:").partition("?")[0]
            self._prepare(path, keeps_contents=True)

    def _prepare(self, path: str, *, keeps_contents: bool) -> None:
        if path == os.devnull:
            return
        if self._copy.holds(path):
            self._copy.own(path, keeps_contents=keeps_contents)
        if not self._copy.is_writable(path):
            self._refuse(RefusedError(f"it may not change {path}"))

    def _changing_entries(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "os.link":  # or the original could be changed under its new name
            self._changing(event, arguments)
        for position, descriptor in ENTRY_CHANGES[event]:
            path, folder = os.fsdecode(arguments[position]), arguments[descriptor]
            if folder not in (None, -1) and not Path(path).is_absolute():
                is_harmless = Path(path).name == path and self._is_open_inside(folder)
            else:
                is_harmless = self._prepare_entry(event, path)
            if not is_harmless:
                self._refuse(RefusedError(f"it may not change {path}"))

    def _prepare_entry(self, event: str, path: str) -> bool:
        if self._copy.holds(path):
            twin = self._copy.own_parents(path)
            if event in ("shutil.rmtree", "os.rmdir"):  # neither takes a link
                self._copy.forget(self._copy.own(twin, keeps_contents=False))
        if event == "shutil.rmtree" and not self._copy.is_writable(path):
            return False
        return self._copy.is_writable(Path(path).parent)

    def _is_open_inside(self, descriptor: int) -> bool:
        """Tell whether an open folder, as shutil.rmtree works with, is a writable one."""
        tops = [folder.stat() for folder in self._copy.writable]
        above = (os.stat("./" + "../" * n, dir_fd=descriptor) for n in range(MOST_LEVELS))
        return any(os.path.samestat(folder, top) for folder in above for top in tops)

    def _starting(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "os.kill" and arguments[0] == os.getpid():
            return
        words = arguments[1] if event == "subprocess.Popen" else arguments[:1]
        words = words if isinstance(words, list | tuple) else [words]
        self._refuse(NoProgramsError(" ".join(map(str, words))))

    def _connecting(self, event: str, arguments: tuple[Any, ...]) -> None:
        # urllib3 binds a socket when it is imported, only to see whether there is IPv6.
        is_probe = event == "socket.bind" and arguments[0].family == socket.AF_INET6
        if not self._allow_network:
            if is_probe:
                raise NoNetworkError
            self._refuse(NoNetworkError())

    def _refuse(self, error: RefusedError) -> NoReturn:
        self.on_refusal(error)
        raise error
