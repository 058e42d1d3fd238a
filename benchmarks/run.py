"""`make benchmark`: us beside today's ways, and us at every size. Prints Markdown tables."""

import compileall
import math
import shutil
import subprocess
import sys
import tempfile
from argparse import ArgumentParser
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from benchmarks.chart import draw
from benchmarks.measuring import Command, Cost, measure
from benchmarks.sources import SIZES, ZIP_NAME, sizes

JOBS = Path(__file__).with_name("jobs.py")
TF_SCRIPT = "transformers.models.gpt2.convert_gpt2_original_tf_checkpoint_to_pytorch"
# What is converted at every size, and with which flags.
SOURCES = {
    "transformer-lm": [],
    "transformer-lm-2019": [],
    "openai-tf": [],
    "scratch": ["--dtype", "bfloat16"],
    "nanogpt": [],
}
OTHER_CONTAINERS = ("safetensors", "peft", "fsdp", "zero3", "hdf5", "msgpack", "llmc", "zip")


@dataclass(frozen=True)
class Bench:
    """A folder to work in, and how often each command runs."""

    work: Path
    runs: int

    @property
    def output(self) -> Path:
        """Where the commands write."""
        return self.work / "out"

    @contextmanager
    def source(self, kind: str, size: str) -> Iterator[Path]:
        """Generate a checkpoint, and delete it afterwards."""
        folder = self.work / kind / size
        command = [sys.executable, "-m", "benchmarks.sources", kind, size, str(folder)]
        subprocess.run(command, check=True, capture_output=True)
        yield folder / ZIP_NAME if kind == "zip" else folder
        shutil.rmtree(folder)

    def converting(self, folder: Path, *flags: str) -> Command:
        """Return the command that converts a folder."""
        command = [sys.executable, "-m", "hf_gpt2_port", "convert"]
        return [*command, "-i", folder, "-o", self.output, *flags]

    def measure(self, size: str, **commands: Command) -> dict[str, Cost]:
        """Measure the commands, with a rest before each run that grows with the model's size.

        A virtual machine may hand free memory to its host, and be slow to get it back. Without a
        rest, a run would gain from whatever the one before it freed.
        """
        return measure(commands, self.output, self.runs, rest=4 + 2.5 * _gigabytes(size))


def against_baselines(bench: Bench, baselines: str) -> dict[str, dict[str, Cost]]:
    """Measure and print each job beside today's way of doing it."""
    python, out, jobs = sys.executable, bench.output, {}
    with (
        bench.source("transformer-lm", "355M") as run,
        bench.source("safetensors", "355M") as stock,
    ):
        jobs["transformer-lm 355M to Hugging Face"] = bench.measure(
            "355M",
            theirs=[python, JOBS, "usual_script", run / "model.pt", stock, out],
            ours=bench.converting(run),
            floor=[python, JOBS, "floor", run / "model.pt", out],
        )
    with bench.source("openai-tf", "124M") as release:
        script = [
            "-m",
            TF_SCRIPT,
            "--gpt2_checkpoint_path",
            str(release),
            "--pytorch_dump_folder_path",
            str(out),
        ]
        jobs["OpenAI 124M to Hugging Face"] = bench.measure(
            "124M",
            theirs=[baselines, *script],
            ours=bench.converting(release),
            floor=[python, JOBS, "floor", release / "model.ckpt.data-00000-of-00001", out],
        )
        loaders = bench.measure(
            "124M",
            theirs=[baselines, JOBS, "books_loader", release],
            ours=[python, JOBS, "our_loader", release],
            direct=[python, JOBS, "from_checkpoint", release],
            floor=[python, "-c", "import torch"],
        )
    jobs["OpenAI 124M into GPTModel"] = loaders
    jobs["the same, by from_checkpoint"] = loaders | {"ours": loaders["direct"]}
    _row("Job", "Today's way", "hf-gpt2-port", "Times as fast", "Floor", is_header=True)
    for job, costs in jobs.items():
        ratio = costs["theirs"].seconds / costs["ours"].seconds
        _row(job, costs["theirs"], costs["ours"], f"{ratio:.1f}", f"{costs['floor'].seconds:.1f} s")
    return jobs


def at_every_size(
    bench: Bench, kinds: Sequence[str], wanted: Sequence[str]
) -> dict[str, dict[str, Cost]]:
    """Measure and print the conversion of each kind of source at each size."""
    costs: dict[str, dict[str, Cost]] = {}
    _row("Source", "Start-up", *wanted, "Seconds per GB: " + ", ".join(wanted), is_header=True)
    for kind in kinds:
        rows: dict[str, dict[str, Cost]] = {}
        for size in ("tiny", *wanted):
            with bench.source(kind, size) as folder:
                commands = {kind: bench.converting(folder, *SOURCES[kind])}
                if kind == "transformer-lm":  # shows how the machine itself scales
                    commands["cp of the same file"] = ["cp", folder / "model.pt", bench.output]
                for name, cost in bench.measure(size, **commands).items():
                    rows.setdefault(name, {})[size] = cost
        for name, row in rows.items():
            start_up = row.pop("tiny").seconds
            rates = [f"{(cost.seconds - start_up) / _gigabytes(s):.1f}" for s, cost in row.items()]
            _row(
                " ".join([name, *SOURCES.get(name, [])]),
                f"{start_up:.1f} s",
                *row.values(),
                ", ".join(rates),
            )
        costs[kind] = rows[kind]
    return costs


def other_containers(bench: Bench, kinds: Sequence[str], size: str) -> None:
    """Measure and print the conversion of each other kind of file, at one size."""
    _row("Container", size, is_header=True)
    for kind in kinds:
        with bench.source(kind, size) as source:
            _row(kind, bench.measure(size, ours=bench.converting(source))["ours"])


def losses_and_runs(bench: Bench) -> None:
    """Measure and print `score` on a small and a large file of ids, and `convert --all`."""
    _row("Job", "Cost", is_header=True)
    tool, files = [sys.executable, "-m", "hf_gpt2_port"], {"1 MB": 2**20, "1 GB": 2**30}
    for name, length in files.items():
        with (bench.work / f"{name}.bin").open("wb") as file:
            file.writelines(bytes([n, 0]) * (length // 2**9) for n in range(256))
    for size, names in (("tiny", files), ("124M", ["1 GB"])):
        with bench.source("nanogpt", size) as run:
            for name in names:
                ids = ["--tokens", str(bench.work / f"{name}.bin"), "--max-tokens", "8192"]
                costs = bench.measure(size, ours=[*tool, "score", "-i", run, *ids])
                _row(f"score, {size}, 8,192 of {name} of ids", costs["ours"])
    with bench.source("nanogpt", "tiny") as run:
        one = bench.measure("tiny", ours=bench.converting(run))["ours"]
        for step in range(19):
            shutil.copy(run / "ckpt.pt", run / f"ckpt_{step}.pt")
        _row("convert, one tiny checkpoint", one)
        _row(
            "convert --all, 20", bench.measure("tiny", ours=bench.converting(run, "--all"))["ours"]
        )


def _gigabytes(size: str) -> float:
    return 4 * sum(map(math.prod, sizes(size).shapes().values())) / 1e9


def _row(*cells: object, is_header: bool = False) -> None:
    line = "| " + " | ".join(map(str, cells)) + " |"
    print(f"\n{line}\n{'|---' * len(cells)}|" if is_header else line, flush=True)


def main() -> None:
    """Run the benchmark."""
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--baselines", required=True, help="a Python with benchmarks/baselines.txt")
    parser.add_argument("--sizes", nargs="*", choices=list(SIZES)[1:], default=list(SIZES)[1:])
    parser.add_argument("--sources", nargs="*", choices=list(SOURCES), default=list(SOURCES))
    parser.add_argument(
        "--containers", nargs="*", choices=OTHER_CONTAINERS, default=OTHER_CONTAINERS
    )
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--chart", type=Path, default=Path("build/benchmark.svg"))
    arguments = parser.parse_args()
    compileall.compile_dir("hf_gpt2_port", quiet=1)  # as installing it would
    Path("build").mkdir(exist_ok=True)  # on a real disk, which /tmp may not be
    with tempfile.TemporaryDirectory(dir="build") as work:
        bench = Bench(Path(work).absolute(), arguments.runs)
        jobs = against_baselines(bench, arguments.baselines)
        if arguments.sources:
            draw(jobs, at_every_size(bench, arguments.sources, arguments.sizes), arguments.chart)
        losses_and_runs(bench)
        if arguments.containers:
            other_containers(bench, arguments.containers, "355M")


if __name__ == "__main__":
    main()
