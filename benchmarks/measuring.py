"""Wall time and peak private memory of a command or of a call, on Linux."""

import multiprocessing
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Command = Sequence[str | Path]
# Each call gets a process of its own, forked from one that has done the imports and nothing else.
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["benchmarks.calls"])


@dataclass(frozen=True)
class Cost:
    """What a run took."""

    seconds: float
    megabytes: int

    def __str__(self) -> str:
        return f"{self.seconds:.1f} s, {self.megabytes:,} MB"


def cost_of_command(command: Command) -> Cost:
    """Measure a whole process."""
    with tempfile.TemporaryFile("w+") as log:
        start = time.perf_counter()
        process = subprocess.Popen(command, stdout=log, stderr=log)
        peak = _peak(process.pid, lambda: process.poll() is None)
        seconds = time.perf_counter() - start
        if process.returncode:
            log.seek(0)
            raise SystemExit(f"{command} failed:\n{log.read()[-2000:]}")
    return Cost(seconds, peak)


def cost_of_call(setup: str, call: str) -> Cost:
    """Time a statement with the names of benchmarks.calls. The memory includes its `setup`."""
    seconds = FORKS.Value("d")
    process = FORKS.Process(target=_time, args=(setup, call, seconds))
    process.start()
    peak = _peak(process.pid, process.is_alive)
    if process.exitcode:
        raise SystemExit(f"{call} failed")
    return Cost(seconds.value, peak)


def _time(setup: str, call: str, seconds: Any) -> None:
    from benchmarks import calls

    exec(setup, vars(calls))
    start = time.perf_counter()
    exec(call, vars(calls))
    seconds.value = time.perf_counter() - start


def _peak(pid: int | None, is_running: Callable[[], bool]) -> int:
    """Return the most MB of a process and its children, less pages mapped from a file.

    The kernel can drop those.
    """
    peak = 0
    while is_running():
        with suppress(OSError):  # it has just ended
            family = [pid, *Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]
            lines = "".join(Path(f"/proc/{n}/status").read_text() for n in family).splitlines()
            private = (line for line in lines if line.startswith(("RssAnon", "RssShmem")))
            peak = max(peak, sum(int(line.split()[1]) for line in private) // 1024)
        time.sleep(0.01)
    return peak
