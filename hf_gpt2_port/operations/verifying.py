"""`verify`: does a folder, made by any tool, match this checkpoint?"""

from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

from torch import nn

from hf_gpt2_port import record, reference
from hf_gpt2_port.checkpoint import GPT2_REPOSITORY, Checkpoint
from hf_gpt2_port.containers.pickles import fields
from hf_gpt2_port.errors import VerificationError
from hf_gpt2_port.formats.recorded import apply_recorded
from hf_gpt2_port.operations.preparing import resolve, source_files
from hf_gpt2_port.options import PathLike, ReadOptions, validate
from hf_gpt2_port.report import Report
from hf_gpt2_port.sources.addresses import obtain
from hf_gpt2_port.sources.reading import read_source, with_gpt2_tokenizer
from hf_gpt2_port.verification.tensors import stored_tensors


def verify(
    source: PathLike | nn.Module, folder: PathLike, **options: Unpack[ReadOptions]
) -> Report:
    """Returns what was measured, or raises a VerificationError that lists the `problems`.

    The folder may have another dtype, other dropout, and padding that takes no probability.
    """
    validate(options, ReadOptions)
    with source_files(options) as files:
        path = obtain(folder, options.get("base_url"))
        stored, written = stored_tensors(path, files.scratch), record.read_record(path) or {}
        checkpoint = read_source(source, files, options)
        if not isinstance(source, nn.Module):
            checkpoint = _as_it_was_told(checkpoint, written, path / record.NAME)
        checkpoint = with_gpt2_tokenizer(resolve(checkpoint, source, options).checkpoint, files)

        from hf_gpt2_port.output.pretrained import quiet_transformers
        from hf_gpt2_port.verification.allowances import with_the_folders_choices
        from hf_gpt2_port.verification.folder import check_folder, load_config

        with quiet_transformers():
            checkpoint = with_the_folders_choices(checkpoint, stored, load_config(path))
            expected = reference.expect(checkpoint)
            findings = check_folder(checkpoint, path, stored, expected, every_token=True)
        # Where we wrote a tokenizer, a gap means that something has changed since.
        if findings.problems or (findings.gaps and written.get("tokenizer")):
            headline = f"{folder} does not match {checkpoint.origin}:"
            raise VerificationError(headline, findings.problems + findings.gaps)
        for gap in findings.gaps:
            checkpoint = checkpoint.noting("limits", gap)
        return Report.of(checkpoint, files, verification=findings.measured)


def _as_it_was_told(checkpoint: Checkpoint, written: dict[str, Any], where: Path) -> Checkpoint:
    """What the source leaves open comes from conversion.json. config.json is what is on trial."""
    model, tokenizer = fields(written.get("model")), fields(written.get("tokenizer"))
    if model.get("n_embd") != checkpoint.sizes.n_embd:
        return checkpoint
    if tokenizer.get("origin", GPT2_REPOSITORY) != GPT2_REPOSITORY:
        checkpoint = replace(checkpoint, implies_gpt2_tokenizer=False)
    taken = [] if checkpoint.settings.n_head else ["n_head"]
    was_changed = model.get("activation_function") != checkpoint.settings.activation_function
    if was_changed and checkpoint.activation_basis != "recorded":
        taken.append("activation_function")
    checkpoint = apply_recorded(checkpoint, where, model, **{key: key for key in taken})
    scale = model.get("lora_scale")
    if checkpoint.lora and checkpoint.lora_scale is None and isinstance(scale, float):
        checkpoint = replace(checkpoint, lora_scale=scale)
        taken.append("lora_scale")
    note = f"{' and '.join(taken)} as in the folder's {record.NAME}, since the source does not say"
    return checkpoint.noting("assumptions", note) if taken else checkpoint
