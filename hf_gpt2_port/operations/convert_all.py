"""`convert --all`: every checkpoint of a run in one process, each to its own subfolder."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, cast

from hf_gpt2_port.containers.pickles import fields
from hf_gpt2_port.errors import (
    IncompleteRunError,
    OutputError,
    PortError,
    UsageError,
    ask,
    explaining_memory,
)
from hf_gpt2_port.formats.toolkit.training import training_numbers
from hf_gpt2_port.operations.recipe import recipe
from hf_gpt2_port.operations.score import score
from hf_gpt2_port.operations.session import Session, reading
from hf_gpt2_port.options import AnySource, ConvertOptions, DataOptions
from hf_gpt2_port.plumbing import conversion_json, progress
from hf_gpt2_port.report import Report, Result, training_in_words
from hf_gpt2_port.sources.addresses import local_path
from hf_gpt2_port.sources.locating import Located
from hf_gpt2_port.sources.whole_run import every_checkpoint

CONVERTED, KEPT, FAILED = "converted", "kept", "failed"
ConvertOne = Callable[[AnySource, Path, ConvertOptions], Report]


@dataclass(frozen=True)
class Outcome:
    """What became of one checkpoint."""

    source: str
    output: str
    status: str
    training: dict[str, float] = field(default_factory=dict)
    # On the user's data if there is any, or else on a sample of the trainer's.
    loss: float | None = None
    report: Report | None = None  # if it was converted this time
    error: str | None = None

    def cells(self) -> list[str]:
        """Return its row of the table."""
        step = self.training.get("step")
        rest = {key: value for key, value in self.training.items() if key != "step"}
        return [
            "" if step is None else f"{step:,}",
            "".join(training_in_words(rest)),
            "" if self.loss is None else f"{self.loss:.4f}",
            self.source if self.status == FAILED else self.output,
            self.status,
            repr(self.report.sample) if self.report and self.report.sample else "",
        ]


@dataclass(frozen=True, repr=False)
class Run(Result):
    """What `convert(all=True)` returns. It shows the last conversion's summary, and a table."""

    checkpoints: list[Outcome]

    def __str__(self) -> str:
        reports = [each.report for each in self.checkpoints if each.report]
        titles = ["Step", "Recorded", "Measured loss", "Folder", "Status", "Sample"]
        rows = [titles, *(each.cells() for each in self.checkpoints)]
        columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
        padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in columns]
        lines = ("  ".join(row).rstrip() for row in zip(*padded, strict=True))
        return "\n\n".join([*map(str, reports[-1:]), "\n".join(lines)])


def convert_all(source: AnySource, output: Path, options: ConvertOptions, one: ConvertOne) -> Run:
    """Convert what is missing. If any fails, the others are still tried, and then it raises."""
    folder = local_path(source)
    if folder is None or not os.path.isdir(folder):  # noqa: PTH112  (Path's raises on a long name)
        raise UsageError(
            f"--all takes a run's folder on this machine, and {folder or 'the source'} is none. "
            "Download or unpack the run, and pass its folder."
        )
    if options.get("push_to_hub"):
        raise UsageError("--all makes several models. Leave out --push-to-hub, and push one later.")
    if (output / conversion_json.NAME).is_file() or output.is_file():
        raise OutputError(f"{output} is no place for subfolders. Choose another --output.")
    with reading(folder, options) as session:
        found = every_checkpoint(folder, session.files, options)
    outcomes = []
    with progress.showing(bool(options.get("progress"))):
        for name in progress.track(found, "Converting", "checkpoint"):
            outcomes.append(_outcome(found[name], output / name, options, one))
    run = Run(outcomes)
    if failed := [each for each in outcomes if each.error]:
        causes = {
            cast(str, o.error).replace(o.source, "").replace(o.output, ""): o.error
            for o in reversed(failed)
        }
        headline = f"{len(failed)} of {len(outcomes)} checkpoints in {folder} were not converted."
        raise IncompleteRunError("\n".join([headline, *map(str, reversed(causes.values()))]), run)
    return run


def _outcome(found: Located, output: Path, options: ConvertOptions, one: ConvertOne) -> Outcome:
    failed = Outcome(str(found.path), str(output), FAILED)
    try:
        record = None if options.get("overwrite") else conversion_json.read_record(output)
        if record and _would_be_the_same(record, found, output, options):
            training = training_numbers(fields(record.get("training")))
            return replace(
                failed, status=KEPT, training=training, loss=_kept_loss(record, output, options)
            )
        if record:
            raise OutputError(
                f"{output} is not what this command would write: the folder, the checkpoint or "
                "an option has changed since, or an earlier version wrote it.",
                "Delete it, or pass --overwrite to convert every checkpoint again.",
            )
        with explaining_memory():
            report = one(found, output, options)
    except PortError as error:
        return replace(failed, error=str(error))
    except OSError as error:
        return replace(failed, error=f"Could not read {error.filename}: {error.strerror}.")
    loss = report.verification.get("loss", report.verification.get("validation_loss"))
    return replace(failed, status=CONVERTED, training=report.training, loss=loss, report=report)


def _kept_loss(record: dict[str, Any], output: Path, options: ConvertOptions) -> float | None:
    """Measure an earlier output again on the user's data, which need not be what it was."""
    data: Any = {name: options.get(name) for name in (*DataOptions.__annotations__, "progress")}
    if data["text"] or data["tokens"]:
        return score(output, **data).loss
    return training_numbers(fields(record.get("verification"))).get("validation_loss")


def _would_be_the_same(
    record: dict[str, Any], found: Located, output: Path, options: ConvertOptions
) -> bool:
    """Tell whether a folder is as we wrote it, and whether we would write it so again."""
    if "recipe" not in record or not all(
        (output / name).is_file() and not conversion_json.has_changed(output, record, name)
        for name in record["files"]
    ):
        return False
    with reading(found, options, is_hashing=True) as session:
        return _is_made_from(record, session)


def _is_made_from(record: dict[str, Any], session: Session) -> bool:
    draft, recorded = session.read(), record.get("source_files")
    ask(draft.questions)
    # Without a head count of its own, the draft would have it measured as it was then.
    has_its_heads = draft.n_head in (None, fields(record.get("model")).get("n_head"))
    has_its_files = isinstance(recorded, list) and all(
        file in recorded for file in session.files.describe()
    )
    return has_its_heads and has_its_files and record["recipe"] == recipe(draft, session.options)
