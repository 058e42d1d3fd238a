"""Have the Linux kernel refuse writes, new programs and connections, whatever library asks."""

import ctypes
import os
import struct
import sys
from collections.abc import Iterable
from pathlib import Path

# System calls, which have these numbers on every processor that torch runs on.
CREATE_RULESET, ADD_RULE, RESTRICT_SELF = 444, 445, 446
ASK_VERSION, PATH_BENEATH, NO_NEW_PRIVILEGES = 1, 1, 38
# The first versions of Landlock that cover emptying a file, TCP, and signals to other processes.
TRUNCATION_VERSION, NETWORK_VERSION, SIGNALS_VERSION = 3, 4, 6
EXECUTE, WRITE_FILE, READ, TRUNCATE = 1, 1 << 1, 0b1100, 1 << 14
CHANGE = (2 * TRUNCATE - 1) & ~READ & ~EXECUTE
BIND_AND_CONNECT, SIGNALS = 0b11, 0b10


def version() -> int:
    """Return the version of Landlock on this system, or 0 if it has none that is of use."""
    found = _call(CREATE_RULESET, None, 0, ASK_VERSION) if sys.platform == "linux" else 0
    return found if found >= TRUNCATION_VERSION else 0


def restrict(writable: Iterable[Path], *, allow_network: bool) -> None:
    """Confine this thread, and all that it starts, for good. Does nothing without Landlock."""
    if not (found := version()):
        return
    network = BIND_AND_CONNECT if found >= NETWORK_VERSION and not allow_network else 0
    handled = struct.pack("QQQ", CHANGE | EXECUTE, network, SIGNALS * (found >= SIGNALS_VERSION))
    ruleset = _checked(_call(CREATE_RULESET, handled, len(handled), 0))
    rules = dict.fromkeys(writable, CHANGE) | {Path(os.devnull): WRITE_FILE | TRUNCATE}
    for path, rights in rules.items():
        opened = os.open(path, os.O_RDONLY)
        _checked(_call(ADD_RULE, ruleset, PATH_BENEATH, struct.pack("=Qi", rights, opened), 0))
        os.close(opened)
    _checked(_libc().prctl(NO_NEW_PRIVILEGES, *map(ctypes.c_long, (1, 0, 0, 0))))
    _checked(_call(RESTRICT_SELF, ruleset, 0))
    os.close(ruleset)


def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def _call(*arguments: int | bytes | None) -> int:
    return int(_libc().syscall(*(ctypes.c_long(a) if type(a) is int else a for a in arguments)))


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), f"Landlock: {os.strerror(ctypes.get_errno())}")
    return result
