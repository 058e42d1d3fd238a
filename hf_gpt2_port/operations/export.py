"""`export`: any checkpoint to a trainer's format."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Unpack, cast

from hf_gpt2_port.containers.source_files import SourceFiles
from hf_gpt2_port.formats import plugins
from hf_gpt2_port.formats.registry import named
from hf_gpt2_port.formats.toolkit.export import Export
from hf_gpt2_port.formats.toolkit.format import Format
from hf_gpt2_port.model.activations import GELU_FORMS, canonical
from hf_gpt2_port.model.checkpoint import Checkpoint
from hf_gpt2_port.operations.pipeline import prepare
from hf_gpt2_port.operations.session import Session, writing
from hf_gpt2_port.options import TEXT, AnySource, ExportOptions, LocalPath, ReadOptions
from hf_gpt2_port.plumbing.arguments import checked
from hf_gpt2_port.plumbing.conversion_json import write_record
from hf_gpt2_port.plumbing.paths import output_path
from hf_gpt2_port.plumbing.staging import Stage
from hf_gpt2_port.report import Report
from hf_gpt2_port.sources.reading import read_source
from hf_gpt2_port.tokenization.writing import write_tokenizer
from hf_gpt2_port.transforms.folds import fold
from hf_gpt2_port.verification.exported import costs, require_same

FILE_SUFFIXES = (".pt", ".pth", ".bin")


@checked
def export(
    source: AnySource,
    output: LocalPath,
    *,
    to: Annotated[str, TEXT],
    **options: Unpack[ExportOptions],
) -> Report:
    """Write the folder `output` or, if that is named like a file of weights, that file alone."""
    format, destination = named(to, "--to"), output_path(output)
    target = cast(Export, format.export)
    target.require_installed()
    is_named_as_file = destination.suffix in FILE_SUFFIXES and not destination.is_dir()
    is_file = target.is_one_file and is_named_as_file
    with writing(source, destination, options, is_file=is_file) as (session, stage):
        return _fill(stage, session, format, destination)


def _fill(stage: Stage, session: Session, format: Format, destination: Path) -> Report:
    target, to, is_file = cast(Export, format.export), format.name, stage.is_file
    prepared = prepare(session)
    checkpoint = prepared.checkpoint
    target.require_holds(checkpoint, to, format.activation)
    session.files.start_hashing()
    path = stage.folder / (stage.destination.name if is_file else target.file_name)
    final_path = destination if is_file else destination / path.name
    with plugins.blaming(format):
        target.write(checkpoint, path)
        example = target.instructions(checkpoint, final_path)
    if checkpoint.vocabulary and not is_file:  # a trainer's own files hold little of it
        write_tokenizer(checkpoint.vocabulary, stage.folder, checkpoint.sizes)

    told: ReadOptions = {"format": to, "tokenizer": False}
    require_same(checkpoint, fold(read_source(path, SourceFiles(stage.scratch), told)))
    measured = costs(prepared.exact, checkpoint, format.activation)
    measured |= checkpoint.measured
    checkpoint = checkpoint.noting("limits", *_limits(checkpoint, format, target, is_file))
    report = session.report(checkpoint, verification=measured, exported_to=to, usage=example)
    files = [path.name] if is_file else write_record(stage.folder, report.to_record())
    return replace(report, output=str(destination), files=files)


def _limits(checkpoint: Checkpoint, format: Format, target: Export, is_file: bool) -> Iterator[str]:
    """Say what the trainer cannot read, or computes differently."""
    tokens, own = checkpoint.vocabulary, canonical(checkpoint.settings.activation_function)
    if tokens and not tokens.is_gpt2 and (is_file or tokens.kind != target.tokenizer_kind):
        where = "the source's tokenizer" if is_file else "tokenizer.json"
        yield f"{format.name} cannot read this tokenizer: encode and decode its texts with {where}"
    if own != format.activation:
        ours, theirs = GELU_FORMS[own], GELU_FORMS[format.activation]
        yield f"the model has the {ours} GELU, but {format.name} computes the {theirs} one"
        if is_file:  # no conversion.json goes with it
            yield f"to convert this file back, pass --activation {own}"
