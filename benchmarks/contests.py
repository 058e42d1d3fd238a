"""Whole processes side by side, taking turns with no rest."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from benchmarks.bench import TOOL, Bench
from benchmarks.measuring import Command, Cost, cost_of_command

SCRIPTS = str(Path(__file__).with_name("scripts.py"))
ROUNDS = 3
TOLD, ITS_FILE = "with --n-head", "its file"


@dataclass(frozen=True)
class Contest:
    """The runs of a job of ours, and of what it is held against."""

    name: str
    rival: str
    ours: list[Cost]
    theirs: list[Cost]

    @property
    def is_against_ourselves(self) -> bool:
        """Whether it shows what a harder input costs, and not how another tool does."""
        return self.rival in (TOLD, ITS_FILE)


def contests(bench: Bench, baselines: str | None) -> Iterator[Contest]:
    """Run the contests. Those that need TensorFlow's side need the Python of the `baselines`."""
    script, out = [sys.executable, SCRIPTS], bench.output

    def contest(name: str, ours: Command, rival: str, theirs: Command) -> Contest:
        print(name, file=sys.stderr)
        costs = []
        for command in [theirs, ours] * ROUNDS:
            costs.append(cost_of_command(command))
            bench.tidy()
        return Contest(name, rival, costs[1::2], costs[::2])

    def converting(source: Path, *flags: str) -> Command:
        return [*TOOL, "convert", "-i", source, "-o", out, *flags]

    with (
        bench.source("transformer-lm", "355M") as run,
        bench.source("safetensors", "355M") as stock,
    ):
        usual: Command = [*script, "usual_script", run / "model.pt", stock, out]
        yield contest("transformer-lm 355M", converting(run), "the usual script", usual)
    with bench.source("bare", "355M") as bare:
        told = converting(bare, "--n-head", "16")
        yield contest("355M with no head count", converting(bare), TOLD, told)
    with bench.source("bare", "124M") as bare:
        live: Command = [*script, "live_module", bare / "model.pth", out]
        yield contest("a live 124M GPTModel", live, ITS_FILE, converting(bare))
    if baselines is None:
        return
    with bench.source("openai-tf", "124M") as release:
        official: Command = [baselines, SCRIPTS, "transformers_script", release, out]
        yield contest("OpenAI 124M", converting(release), "transformers' script", official)
        book: Command = [baselines, SCRIPTS, "books_loader", release]
        for loader in ("load_weights_into_gpt", "from_checkpoint"):
            ours: Command = [*script, loader, release]
            yield contest(f"OpenAI 124M by {loader}", ours, "the book's loader", book)
