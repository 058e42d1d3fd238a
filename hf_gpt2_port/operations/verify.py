"""`verify`: whether a folder, made by any tool, matches a checkpoint."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Unpack

from hf_gpt2_port.containers.pickles import fields
from hf_gpt2_port.containers.source_files import SourceFiles
from hf_gpt2_port.errors import VerificationError
from hf_gpt2_port.formats.toolkit.settings import apply_recorded
from hf_gpt2_port.model.checkpoint import GPT2_REPOSITORY, Checkpoint, Draft
from hf_gpt2_port.operations.pipeline import prepare
from hf_gpt2_port.operations.session import Session, reading
from hf_gpt2_port.options import (
    ADDRESS,
    ANSWERS,
    AnySource,
    ModelOptions,
    PathLike,
    ReadOptions,
    answers,
)
from hf_gpt2_port.plumbing import conversion_json
from hf_gpt2_port.plumbing.arguments import checked, validate
from hf_gpt2_port.report import Report
from hf_gpt2_port.sources.addresses import obtain
from hf_gpt2_port.tokenization.self_padding import PAD_TOKEN
from hf_gpt2_port.verification.tensors import stored_tensors


@checked
def verify(
    source: AnySource, folder: Annotated[PathLike, ADDRESS], **options: Unpack[ReadOptions]
) -> Report:
    """Return what was measured, or raise a VerificationError that lists the `problems`.

    The folder may have another dtype, other dropout, and padding that takes no probability.
    """
    with reading(source, options) as session:
        return _compare(session, folder, options)


def _compare(session: Session, folder: PathLike, options: ReadOptions) -> Report:
    files = session.files
    path = obtain(folder, files, options.get("base_url")).path
    stored = stored_tensors(path, files.scratch)
    written = conversion_json.read_record(path) or {}
    session = replace(session, options=_earlier_answers(written, options) | dict(options))
    as_told = partial(_as_it_was_told, written=written, where=path / conversion_json.NAME)
    exact = prepare(session, amend=as_told).checkpoint
    checkpoint = _as_the_folder_pads(exact, written, path, files)

    from hf_gpt2_port.hf_folder.stock_model import quiet_transformers
    from hf_gpt2_port.verification.allowances import with_the_folders_choices
    from hf_gpt2_port.verification.folder import check_folder, load_config
    from hf_gpt2_port.verification.live_module import compare_with_module

    with quiet_transformers():
        checkpoint = with_the_folders_choices(checkpoint, stored, load_config(path))
        findings = check_folder(checkpoint, path, stored, every_token=True)
        compare_with_module(findings, checkpoint, exact)
    # Where we wrote a tokenizer, a gap means that something has changed since.
    if findings.problems or (findings.gaps and written.get("tokenizer")):
        headline = f"{folder} does not match {checkpoint.origin}:"
        raise VerificationError(headline, findings.problems + findings.gaps)
    flaws = (f"on decomposed text (NFD), {flaw}; convert it again" for flaw in findings.flaws)
    checkpoint = checkpoint.noting("limits", *findings.gaps, *flaws)
    return session.report(checkpoint, verification=findings.measured)


def _earlier_answers(written: dict[str, Any], options: ReadOptions) -> Any:
    recorded = fields(written.get("answers"))
    told = {name: recorded[name] for name in ANSWERS if recorded.get(name) is not None}
    validate(told, ModelOptions.__annotations__)
    return answers(told | {"model": options.get("model")})


def _as_the_folder_pads(
    checkpoint: Checkpoint, written: dict[str, Any], folder: Path, files: SourceFiles
) -> Checkpoint:
    """Expect the book's padding of a tokenizer that claims to do it, and of no other."""
    path = folder / "tokenizer_config.json"
    length = fields(written.get("model")).get("padded_length")
    if length is None and checkpoint.is_classifier and path.is_file():
        config = SourceFiles(files.scratch).json(path)
        length = config.get("model_max_length") if config.get("pad_token") == PAD_TOKEN else None
    is_valid = type(length) is int and 0 < length <= checkpoint.sizes.n_positions
    can_pad = checkpoint.vocabulary and checkpoint.vocabulary.can_pad_itself
    return replace(checkpoint, padded_length=length if is_valid and can_pad else None)


def _as_it_was_told(draft: Draft, written: dict[str, Any], where: Path) -> Draft:
    """Take what the source leaves open from conversion.json. config.json is on trial."""
    model, tokenizer = fields(written.get("model")), fields(written.get("tokenizer"))
    if model.get("n_embd") != draft.sizes.n_embd:
        return draft
    if tokenizer.get("origin", GPT2_REPOSITORY) != GPT2_REPOSITORY:
        draft = replace(draft, implies_gpt2_tokenizer=False)
    taken = [] if draft.n_head else ["n_head"]
    was_changed = model.get("activation_function") != draft.settings.activation_function
    if (was_changed and draft.is_activation_assumed) or "--activation" in draft.questions:
        taken.append("activation_function")
    draft = apply_recorded(draft, where, model, **{key: key for key in taken})
    scale = model.get("lora_scale")
    if draft.has_lora and draft.lora_scale is None and isinstance(scale, float):
        draft = replace(draft, lora_scale=scale)
        taken.append("lora_scale")
    note = f"{' and '.join(taken)} as in the folder's {where.name}, since the source does not say"
    return draft.noting("assumptions", note) if taken else draft
