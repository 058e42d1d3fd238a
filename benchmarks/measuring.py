"""Wall time and peak private memory of a command, on Linux."""

import os
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

Command = Sequence[str | Path]


@dataclass(frozen=True)
class Cost:
    """What several runs of a command took."""

    seconds: float  # the median
    megabytes: int  # the worst

    def __str__(self) -> str:
        return f"{self.seconds:.1f} s, {self.megabytes:,} MB"


def measure(
    commands: Mapping[str, Command], output: Path, runs: int, rest: float
) -> dict[str, Cost]:
    """Run each command `runs` times, with `rest` idle seconds before each run.

    The commands take turns, so that a slow spell of the machine hits them all alike.
    """
    results: dict[str, list[tuple[float, int]]] = {name: [] for name in commands}
    for _ in range(runs):
        for name, command in commands.items():
            output.mkdir()
            os.sync()  # or this run would pay for the last one's writing
            time.sleep(rest)
            results[name].append(_run(command))
            shutil.rmtree(output)
    return {
        name: Cost(statistics.median(s for s, _ in costs), max(m for _, m in costs))
        for name, costs in results.items()
    }


def _run(command: Command) -> tuple[float, int]:
    with tempfile.TemporaryFile("w+") as log:
        start, peak = time.perf_counter(), 0
        process = subprocess.Popen(command, stdout=log, stderr=log)
        while process.poll() is None:
            peak = max(peak, _private_megabytes(process.pid))
            time.sleep(0.01)
        seconds = time.perf_counter() - start
        if process.returncode:
            log.seek(0)
            raise SystemExit(f"{command} failed:\n{log.read()[-2000:]}")
    return seconds, peak


def _private_megabytes(pid: int) -> int:
    """Return a process's memory, less pages mapped from a file, which the kernel can drop."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return (
        sum(int(line.split()[1]) for line in lines if line.startswith(("RssAnon", "RssShmem")))
        // 1024
    )
