"""What surrounds the steps of every operation: its source's files, and the stage for its output."""

import os
import shlex
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import torch

from hf_gpt2_port.containers.source_files import SourceFiles
from hf_gpt2_port.errors import ANY_OUTPUT, ANY_SOURCE, CheckpointError, PortError
from hf_gpt2_port.model.checkpoint import EMBEDDING, BaseCheckpoint, Draft
from hf_gpt2_port.model.tensors import dtype_name
from hf_gpt2_port.model.vocabulary import Vocabulary
from hf_gpt2_port.options import (
    AnySource,
    ExportOptions,
    ModelOptions,
    ReadOptions,
    answers,
    names_code,
)
from hf_gpt2_port.plumbing import host, progress
from hf_gpt2_port.plumbing.hashing import Hasher
from hf_gpt2_port.plumbing.mappings import letting_go
from hf_gpt2_port.plumbing.memory import reusing_memory
from hf_gpt2_port.plumbing.staging import Stage, staged
from hf_gpt2_port.report import Report
from hf_gpt2_port.sources.addresses import local_path
from hf_gpt2_port.sources.reading import read_source

PATH_OPTIONS = ("tokenizer", "adapter", "characters", "card", "text", "tokens")


@dataclass(frozen=True)
class Session:
    """One call's source and options, and the files that it has read."""

    source: AnySource
    options: ModelOptions
    files: SourceFiles
    stage: Stage | None  # if there is an output

    def read(self) -> Draft:
        """Read the source, and make sure that the output would replace none of its files."""
        draft = read_source(self.source, self.files, self.options)
        if self.stage:
            self.stage.require_free(self.files.paths)
        return draft

    def report(self, checkpoint: BaseCheckpoint, **results: Any) -> Report:
        """Describe a model, where it came from, and the `results` of working on it."""
        notes = checkpoint.notes
        model = checkpoint.architecture | {
            "task": "text-classification" if checkpoint.is_classifier else "text-generation",
            "labels": list(checkpoint.config.get("id2label", {}).values()) or None,
            "tied": checkpoint.head_name == EMBEDDING,
            "lora_scale": checkpoint.lora_scale,
            "padded_length": checkpoint.padded_length,
            "dtype": dtype_name(checkpoint.dtype),
            "parameters": checkpoint.parameters,
        }
        return Report(
            checkpoint.format,
            model,
            _described(checkpoint.vocabulary) if checkpoint.vocabulary else None,
            steps=list(notes.steps),
            dropped=list(notes.dropped),
            assumptions=list(notes.assumptions),
            limits=list(notes.limits),
            notices=list(notes.notices),
            training=dict(checkpoint.training.recorded),
            source=self.files.as_given(checkpoint.origin),
            source_files=self.files.describe(),
            answers=answers(self.options) if self.stage else {},
            **results,
        )


@contextmanager
def reading(
    source: AnySource, options: ReadOptions, stage: Stage | None = None, *, is_hashing: bool = False
) -> Iterator[Session]:
    """Open a session, which fails at its end if a file that it read has changed meanwhile.

    Do the work in a function, so that no tensor is left when the session's files go.
    """
    with ExitStack() as stack:
        enter = stack.enter_context
        enter(progress.showing(bool(options.get("progress"))))
        enter(host.putting_off_full_collections())
        enter(torch.no_grad())
        enter(torch.autocast("cpu", enabled=False))
        enter(reusing_memory())
        if torch.get_default_device().type != "cpu":
            enter(torch.device("cpu"))
        work = (
            stage.work if stage else Path(enter(tempfile.TemporaryDirectory(prefix="gpt2-port-")))
        )
        enter(letting_go(work))
        hasher = enter(closing(Hasher())) if stage or is_hashing else None
        files = SourceFiles(stage.scratch if stage else work, hasher)
        if isinstance(source, str | os.PathLike):
            files.fill_ins[ANY_SOURCE] = f"-i {shlex.quote(os.fspath(source))}"
        with _explaining_errors(files, stage):
            try:
                yield Session(source, cast(ModelOptions, options), files, stage)
            except PortError:
                files.require_unchanged()  # if one has changed, that is the real cause
                raise
            files.require_unchanged()


@contextmanager
def writing(
    source: AnySource, output: Path, options: ExportOptions, *, is_file: bool = False
) -> Iterator[tuple[Session, Stage]]:
    """Open a session with a stage, whose folder becomes the output if the block ends well."""
    paths = (value for value in map(options.get, PATH_OPTIONS) if not names_code(value))
    named = map(local_path, (source, *paths))
    overwrite = bool(options.get("overwrite"))
    with staged(output, filter(None, named), overwrite=overwrite, is_file=is_file) as stage:
        with reading(source, options, stage) as session:
            session.files.fill_ins[ANY_OUTPUT] = f"-o {shlex.quote(str(output))}"
            yield session, stage
        stage.place()


def _described(vocabulary: Vocabulary) -> dict[str, Any]:
    return {
        "kind": vocabulary.kind,
        "origin": vocabulary.origin,
        "tokens": vocabulary.size,
        "compared_with": vocabulary.compared_with,
    }


@contextmanager
def _explaining_errors(files: SourceFiles, stage: Stage | None) -> Iterator[None]:
    try:
        yield
    except PortError as error:
        error.args = (files.as_given(str(error)),)
        raise
    except OSError as error:
        if stage and (not error.filename or Path(error.filename).is_relative_to(stage.work)):
            raise  # trouble with the output, which its stage reports
        raise CheckpointError(
            f"Could not use {error.filename or 'the source'}: {error.strerror or error}. "
            "Check its permissions and the disk."
        ) from error
