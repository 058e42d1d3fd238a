"""Time the catalogue's jobs through the command line and through Python, beside their floors."""

import shlex
import statistics
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import groupby
from pathlib import Path

from benchmarks.bench import TOOL, Bench
from benchmarks.catalogue import Job
from benchmarks.measuring import Cost, cost_of_call, cost_of_command
from benchmarks.weights import HEAD_SIZE, SIZES

IMPORTS = {
    "transformers": "transformers.models.gpt2.modeling_gpt2",
    "tensorflow": "torch, tensorflow",
}
COMMAND, PYTHON = "command", "Python"


@dataclass(frozen=True)
class Timing:
    """One run of a job, and the seconds that it cannot avoid."""

    job: Job
    size: str
    interface: str
    cost: Cost
    floor: float

    @property
    def gap(self) -> float:
        """The seconds above its floor."""
        return self.cost.seconds - self.floor


def survey(bench: Bench, jobs: Sequence[Job], size: str) -> Iterator[Timing]:
    """Run each job once in each way that it has."""
    copy, one_pass = _unit_costs(bench, size)
    width, layers = SIZES[size]
    for kind, of_kind in groupby(jobs, lambda job: job.kind):
        with bench.source(kind, size) as source:
            gaps = {"source": source, "out": bench.output, "sizes": (width, layers)}
            gaps["heads"] = width // HEAD_SIZE
            for job in of_kind:
                work = job.floor.copies * copy + job.floor.passes * one_pass
                for interface in [COMMAND, PYTHON] if job.command else [PYTHON]:
                    cost = _cost(bench, job, interface, source, gaps)
                    print(f"{job.name}, {size}, {interface}: {cost}", file=sys.stderr)
                    imports = _import_cost(job.floor.imports) if interface == COMMAND else 0
                    yield Timing(job, size, interface, cost, work + imports)


def _cost(bench: Bench, job: Job, interface: str, source: Path, gaps: dict[str, object]) -> Cost:
    if "hf:" in job.call:
        bench.serve(source)
    if job.command and interface == COMMAND:
        cost = cost_of_command([*TOOL, *(word.format(**gaps) for word in shlex.split(job.command))])
    else:
        cost = cost_of_call(job.setup.format(**gaps), job.call.format(**gaps))
    bench.tidy()
    return cost


def _unit_costs(bench: Bench, size: str) -> tuple[float, float]:
    """Return the seconds of copying the weights, and of one stock pass over the context."""
    with bench.source("safetensors", size) as source:
        copies = []
        for _ in range(3):
            copies.append(
                cost_of_command(["cp", "-r", "--reflink=never", source, bench.output]).seconds
            )
            bench.tidy()
        model = f"model = GPT2LMHeadModel.from_pretrained('{source}').requires_grad_(False)"
        return statistics.median(copies), cost_of_call(model, "model(IDS)").seconds


@cache
def _import_cost(library: str) -> float:
    code = f"import gc, os; gc.disable(); import {IMPORTS.get(library, library)}; os._exit(0)"
    return min(cost_of_command([sys.executable, "-c", code]).seconds for _ in range(2))
