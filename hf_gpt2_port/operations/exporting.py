"""`export`: any checkpoint to a trainer's format."""

from dataclasses import replace
from pathlib import Path
from typing import Unpack

from torch import nn

from hf_gpt2_port import record, reference
from hf_gpt2_port.activations import GELU_FORMS, canonical
from hf_gpt2_port.background import Background
from hf_gpt2_port.checkpoint import Checkpoint
from hf_gpt2_port.errors import UsageError, VerificationError
from hf_gpt2_port.files import SourceFiles
from hf_gpt2_port.operations.preparing import named_inputs, resolve, source_files, wanted_dtype
from hf_gpt2_port.options import ExportOptions, PathLike, answers, validate
from hf_gpt2_port.output.staging import staged
from hf_gpt2_port.paths import output_path
from hf_gpt2_port.report import Report
from hf_gpt2_port.sources.reading import read_source
from hf_gpt2_port.sources.tokenizer_choice import with_gpt2_tokenizer
from hf_gpt2_port.targets import llmc, nanogpt, openai_tf, scratch
from hf_gpt2_port.targets.base import Target
from hf_gpt2_port.tokenization.writing import write_tokenizer
from hf_gpt2_port.transforms.folds import fold
from hf_gpt2_port.transforms.values import with_dtype
from hf_gpt2_port.verification.tensors import compare_tensors

TARGETS = {module.TARGET.name: module.TARGET for module in (openai_tf, scratch, nanogpt, llmc)}
FILE_SUFFIXES = (".pt", ".pth", ".bin")


def export(
    source: PathLike | nn.Module,
    output: PathLike,
    *,
    to: str,
    overwrite: bool = False,
    **options: Unpack[ExportOptions],
) -> Report:
    """Write the folder `output` or, if that is named like a file of weights, that file alone."""
    validate(options, ExportOptions)
    if to not in TARGETS:
        raise UsageError(f"Cannot export to {to!r}. Pass --to one of {', '.join(TARGETS)}.")
    target, destination = TARGETS[to], output_path(output)
    target.require_installed()
    is_file = (
        target.is_one_file and destination.suffix in FILE_SUFFIXES and not destination.is_dir()
    )
    with staged(
        destination, named_inputs(source, options), overwrite=overwrite, is_file=is_file
    ) as stage:
        with Background() as background, source_files(options, stage.scratch, background) as files:
            checkpoint = read_source(source, files, options)
            stage.require_free(files.paths)
            files.start_hashing()
            resolved = resolve(checkpoint, source, options)
            exact = resolved.checkpoint
            checkpoint = with_dtype(exact, wanted_dtype(options))
            target.require_holds(checkpoint)
            checkpoint = with_gpt2_tokenizer(checkpoint, files, options)

            files.require_intact()
            path = stage.folder / (stage.destination.name if is_file else target.file_name)
            target.write(checkpoint, path)
            _read_back(checkpoint, target, path, stage.scratch)
            checkpoint = _keep_tokenizer(checkpoint, target, None if is_file else stage.folder)
            checkpoint, measured = _costs(exact, checkpoint, target)
            if is_file and "gelu_error" in measured:  # no conversion.json goes with it
                own = canonical(checkpoint.settings.activation_function)
                note = f"to convert this file back, pass --activation {own}"
                checkpoint = checkpoint.noting("limits", note)
            measured |= {"module_error": resolved.match.error} if resolved.match else {}
            report = Report.of(
                checkpoint, files, verification=measured, exported_to=to, answers=answers(options)
            )
            written = (
                [path.name] if is_file else record.write_record(stage.folder, report.to_record())
            )
        stage.place()
    usage = target.instructions(checkpoint, destination if is_file else destination / path.name)
    return replace(report, output=str(destination), files=written, usage=usage)


def _read_back(checkpoint: Checkpoint, target: Target, path: Path, scratch_folder: Path) -> None:
    again = fold(
        read_source(path, SourceFiles(scratch_folder), {"format": target.name, "tokenizer": False})
    )
    problems = compare_tensors(checkpoint, again.tensors)
    if again.settings.n_head != checkpoint.n_head:
        problems.append(f"the head count is {again.settings.n_head}, not {checkpoint.n_head}")
    if problems:
        raise VerificationError(
            f"The export of {checkpoint.origin} did not read back the same, so it was not kept. "
            "Please report this, with these lines:",
            problems,
        )


def _keep_tokenizer(checkpoint: Checkpoint, target: Target, folder: Path | None) -> Checkpoint:
    """In Hugging Face's files too, since a trainer's own hold little of it, or nothing."""
    vocabulary, sizes = checkpoint.vocabulary, checkpoint.sizes
    if vocabulary is None:
        return checkpoint
    if folder:
        write_tokenizer(vocabulary, folder, sizes.vocab_size, sizes.n_positions)
    if vocabulary.is_gpt2 or (folder and vocabulary.kind == target.tokenizer_kind):
        return checkpoint
    where = "tokenizer.json" if folder else "the source's tokenizer"
    note = f"{target.name} cannot read this tokenizer: encode and decode its texts with {where}"
    return checkpoint.noting("limits", note)


def _costs(
    exact: Checkpoint, checkpoint: Checkpoint, target: Target
) -> tuple[Checkpoint, dict[str, float]]:
    """What the trainer will compute differently, and by how much."""
    changed = {}
    if checkpoint.is_cast_of(exact):
        changed["cast_error"] = checkpoint
    own = canonical(checkpoint.settings.activation_function)
    if own != target.activation:
        changed["gelu_error"] = exact.with_settings(activation_function=target.activation)
        checkpoint = checkpoint.noting(
            "limits",
            f"the model has the {GELU_FORMS[own]} GELU, but {target.name} computes the "
            f"{GELU_FORMS[target.activation]} one",
        )
    measured: dict[str, float] = {"tensors_compared": len(checkpoint.tensors)}
    if changed:
        ids = reference.repeated_ids(exact)
        before = reference.logits(exact, ids)
        for key, other in changed.items():
            measured[key] = reference.largest_difference(
                exact, reference.logits(other, ids), before
            )
    return checkpoint, measured
