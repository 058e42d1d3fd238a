"""`make benchmark`: every job beside its floor, and the main ones beside their rivals."""

import compileall
import re
import tempfile
from argparse import ArgumentParser
from collections.abc import Iterable, Sequence
from pathlib import Path

from benchmarks.bench import Bench
from benchmarks.catalogue import JOBS
from benchmarks.chart import draw
from benchmarks.contests import Contest, contests
from benchmarks.measuring import Cost
from benchmarks.survey import Timing, survey
from benchmarks.weights import SIZES

# Larger than these, only the jobs whose memory is bounded are run.
FIT_IN_MEMORY = ("tiny", "124M", "142M", "355M")
CHART = Path("build/benchmark.svg")


def print_contests(results: Iterable[Contest]) -> None:
    """Print every run, and the ratio of the times in each round."""
    _row("Job", "Each run", "Held against", "Each run", "Times as long", is_header=True)
    for each in results:
        ratios = (a.seconds / b.seconds for a, b in zip(each.ours, each.theirs, strict=True))
        shown = ", ".join(f"{ratio:.2f}" for ratio in ratios)
        _row(each.name, _runs(each.ours), each.rival, _runs(each.theirs), shown)


def print_timings(timings: Sequence[Timing]) -> None:
    """Print a row for each job, with the widest gap to its floor first."""
    columns = list(dict.fromkeys((timing.size, timing.interface) for timing in timings))
    _row("Job", *(", ".join(column) for column in columns), is_header=True)
    for job in dict.fromkeys(t.job for t in sorted(timings, key=lambda t: -t.gap)):
        cells = {
            (
                t.size,
                t.interface,
            ): f"{t.cost.seconds:.1f} s ({t.floor:.1f}), {t.cost.megabytes:,} MB"
            for t in timings
            if t.job == job
        }
        _row(job.name, *(cells.get(column, "") for column in columns))


def _runs(costs: Sequence[Cost]) -> str:
    seconds = ", ".join(f"{cost.seconds:.1f}" for cost in costs)
    return f"{seconds} s; {max(cost.megabytes for cost in costs):,} MB"


def _row(*cells: object, is_header: bool = False) -> None:
    line = "| " + " | ".join(map(str, cells)) + " |"
    print(f"\n{line}\n{'|---' * len(cells)}|" if is_header else line, flush=True)


def main() -> None:
    """Run the benchmark, and print Markdown tables. Floors are in brackets."""
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="*", choices=list(SIZES), default=["tiny", "142M"])
    parser.add_argument("--only", metavar="REGEX", help="these jobs, and nothing side by side")
    parser.add_argument("--baselines", help="a Python with benchmarks/baselines.txt")
    arguments = parser.parse_args()
    compileall.compile_dir("hf_gpt2_port", quiet=1)  # as installing it would
    Path("build").mkdir(exist_ok=True)  # on a real disk, which /tmp may not be
    with tempfile.TemporaryDirectory(dir="build") as work:
        bench = Bench(Path(work).absolute())
        results = [] if arguments.only else list(contests(bench, arguments.baselines))
        jobs = [job for job in JOBS if re.search(arguments.only or "", job.name)]
        timings: list[Timing] = []
        for size in arguments.sizes:
            fitting = [job for job in jobs if size in FIT_IN_MEMORY or not job.holds_model]
            timings += survey(bench, fitting, size)
    if results:
        print_contests(results)
    print_timings(timings)
    if arguments.baselines:
        draw([each for each in results if not each.is_against_ourselves], timings, CHART)


if __name__ == "__main__":
    main()
