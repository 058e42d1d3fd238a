"""`verify`: does a folder, made by any tool, match this checkpoint?"""

from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack, cast

from torch import nn

from hf_gpt2_port import record, reference
from hf_gpt2_port.checkpoint import GPT2_REPOSITORY, Checkpoint
from hf_gpt2_port.containers.pickles import fields
from hf_gpt2_port.errors import VerificationError
from hf_gpt2_port.files import SourceFiles
from hf_gpt2_port.formats.recorded import apply_recorded
from hf_gpt2_port.operations.preparing import resolve, source_files
from hf_gpt2_port.options import PathLike, ReadOptions, answers, validate
from hf_gpt2_port.report import Report
from hf_gpt2_port.sources.addresses import obtain
from hf_gpt2_port.sources.reading import read_source
from hf_gpt2_port.sources.tokenizer_choice import with_gpt2_tokenizer
from hf_gpt2_port.tokenization.self_padding import PAD_TOKEN, can_pad_itself
from hf_gpt2_port.verification.tensors import stored_tensors


def verify(
    source: PathLike | nn.Module, folder: PathLike, **options: Unpack[ReadOptions]
) -> Report:
    """Returns what was measured, or raises a VerificationError that lists the `problems`.

    The folder may have another dtype, other dropout, and padding that takes no probability.
    """
    validate(options, ReadOptions)
    with source_files(options) as files:
        path = obtain(folder, files, options.get("base_url")).path
        stored, written = stored_tensors(path, files.scratch), record.read_record(path) or {}
        told = cast(ReadOptions, answers(fields(written.get("answers"))) | dict(options))
        checkpoint = read_source(source, files, told)
        if not isinstance(source, nn.Module):
            checkpoint = _as_it_was_told(checkpoint, written, path / record.NAME)
        checkpoint = resolve(checkpoint, source, told).checkpoint
        if checkpoint.implies_gpt2_tokenizer:
            checkpoint = with_gpt2_tokenizer(checkpoint, files, told)
        checkpoint = _as_the_folder_pads(checkpoint, written, path, files)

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


def _as_the_folder_pads(
    checkpoint: Checkpoint, written: dict[str, Any], folder: Path, files: SourceFiles
) -> Checkpoint:
    """Expect the book's padding of a tokenizer that claims to do it, and of no other."""
    path, length = (
        folder / "tokenizer_config.json",
        fields(written.get("model")).get("padded_length"),
    )
    if length is None and checkpoint.is_classifier and path.is_file():
        config = SourceFiles(files.scratch).json(path)
        length = config.get("model_max_length") if config.get("pad_token") == PAD_TOKEN else None
    is_valid = type(length) is int and 0 < length <= checkpoint.sizes.n_positions
    can_pad = checkpoint.vocabulary and can_pad_itself(checkpoint.vocabulary)
    return replace(checkpoint, padded_length=length if is_valid and can_pad else None)


def _as_it_was_told(checkpoint: Checkpoint, written: dict[str, Any], where: Path) -> Checkpoint:
    """What the source leaves open comes from conversion.json. config.json is what is on trial."""
    model, tokenizer = fields(written.get("model")), fields(written.get("tokenizer"))
    if model.get("n_embd") != checkpoint.sizes.n_embd:
        return checkpoint
    if tokenizer.get("origin", GPT2_REPOSITORY) != GPT2_REPOSITORY:
        checkpoint = replace(checkpoint, implies_gpt2_tokenizer=False)
    taken = [] if checkpoint.settings.n_head else ["n_head"]
    was_changed = model.get("activation_function") != checkpoint.settings.activation_function
    if (was_changed and checkpoint.is_activation_assumed) or "--activation" in checkpoint.questions:
        taken.append("activation_function")
    checkpoint = apply_recorded(checkpoint, where, model, **{key: key for key in taken})
    scale = model.get("lora_scale")
    if checkpoint.lora and checkpoint.lora_scale is None and isinstance(scale, float):
        checkpoint = replace(checkpoint, lora_scale=scale)
        taken.append("lora_scale")
    note = f"{' and '.join(taken)} as in the folder's {record.NAME}, since the source does not say"
    return checkpoint.noting("assumptions", note) if taken else checkpoint
