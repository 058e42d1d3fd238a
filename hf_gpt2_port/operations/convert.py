"""`convert`: any checkpoint to a verified Hugging Face folder."""

from collections.abc import Callable
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any, Literal, Unpack, overload

from hf_gpt2_port.errors import UsageError, ask
from hf_gpt2_port.hf_folder import saving
from hf_gpt2_port.hf_folder.card import starting_card, write_card
from hf_gpt2_port.hf_folder.sampling import sample
from hf_gpt2_port.hf_folder.usage import literal, usage
from hf_gpt2_port.model.checkpoint import Checkpoint
from hf_gpt2_port.operations.convert_all import Run, convert_all
from hf_gpt2_port.operations.pipeline import prepare
from hf_gpt2_port.operations.recipe import recipe
from hf_gpt2_port.operations.session import Session, writing
from hf_gpt2_port.options import (
    SWITCH,
    AnySource,
    ConvertOptions,
    LocalPath,
    UploadOptions,
    names_code,
    parse_size,
)
from hf_gpt2_port.plumbing import conversion_json, host
from hf_gpt2_port.plumbing.arguments import checked
from hf_gpt2_port.plumbing.paths import output_path
from hf_gpt2_port.plumbing.staging import Stage
from hf_gpt2_port.report import Report
from hf_gpt2_port.transforms.classifiers import padding_questions
from hf_gpt2_port.verification.users_data import (
    data_path,
    require_better_than_guessing,
    with_loss_on_data,
)


@overload
def convert(
    source: AnySource,
    output: LocalPath,
    *,
    all: Literal[False] | None = None,
    **options: Unpack[ConvertOptions],
) -> Report: ...
@overload
def convert(
    source: AnySource, output: LocalPath, *, all: Literal[True], **options: Unpack[ConvertOptions]
) -> Run: ...
@checked
def convert(
    source: AnySource,
    output: LocalPath,
    *,
    all: Annotated[bool | None, SWITCH] = None,
    **options: Unpack[ConvertOptions],
) -> Report | Run:
    """Write `source` to the folder `output`, which appears only once it has been verified.

    `source` is a path, "hf:org/name", "openai:124M", a state dict or a module. A module, or
    `model`, is also verified against its own forward pass. With `all`, every checkpoint of a run
    goes to a subfolder. docs/reference.md describes the options.
    """
    data_path(options)
    if all:
        return convert_all(source, output_path(output), options, _convert_one)
    return _convert_one(source, output_path(output), options)


def _convert_one(source: AnySource, destination: Path, options: ConvertOptions) -> Report:
    upload = _planned_upload(options)
    with writing(source, destination, options) as (session, stage):
        report = _fill(stage, session, literal(destination), options)
    return replace(report, output=str(destination), url=upload(destination))


def _fill(stage: Stage, session: Session, location: str, options: ConvertOptions) -> Report:
    card = starting_card(options, stage.scratch)
    if names_code(options.get("model")) or names_code(options.get("tokenizer")):
        session.files.start_hashing(after=_import_transformers)  # while a child process runs that
    # Rename, transpose and pad.
    prepared = prepare(session, for_transformers=True)
    ask(padding_questions(prepared.checkpoint))
    # These are the very tensors that verification will find in the folder.
    checkpoint = with_loss_on_data(prepared.checkpoint, options, stage.scratch)
    require_better_than_guessing(checkpoint, options)
    session.files.start_hashing(after=_import_transformers)  # while the first shards are written
    # Load into a stock model with strict=False, and save it.
    saving.save_folder(checkpoint, stage.folder, parse_size(options.get("max_shard_size")))
    measured, answer = _verify_and_sample(checkpoint, prepared.exact, stage, options.get("prompt"))
    report = session.report(checkpoint, verification=measured, sample=answer)
    write_card(card, checkpoint, report, stage.folder)
    record = report.to_record()
    if session.files.paths:  # --all may meet the folder again
        record["recipe"] = recipe(prepared.as_read, options)
    files = conversion_json.write_record(stage.folder, record)
    return replace(report, files=files, usage=usage(checkpoint, location))


# Imports are late from here on, so that a refusal waits for neither transformers nor the Hub.


def _import_transformers() -> None:
    """Import the module that saving starts with. Its own import then waits, or meets any error."""
    with host.switching_threads_often():
        import_module("hf_gpt2_port.hf_folder.stock_model")


def _verify_and_sample(
    checkpoint: Checkpoint, exact: Checkpoint, stage: Stage, prompt: str | None
) -> tuple[dict[str, float], str | None]:
    """Return what was measured on the saved folder, and its model's answer to `prompt`."""
    from hf_gpt2_port.hf_folder.stock_model import quiet_transformers
    from hf_gpt2_port.verification.written import verify_written

    with quiet_transformers():
        found = verify_written(checkpoint, exact, stage)
        text = None if prompt is None else sample(checkpoint, found.model, found.tokenizer, prompt)
    return found.measured, text


def _planned_upload(options: ConvertOptions) -> Callable[[Path], str | None]:
    """Check the repository before the slow work, and return what then uploads a folder to it."""
    how: Any = {name: options.get(name) for name in UploadOptions.__annotations__}
    if (repo_id := options.get("push_to_hub")) is None:
        if any(how.values()):
            raise UsageError("--public, --replace, --revision and --create-pr need --push-to-hub.")
        return lambda folder: None
    from hf_gpt2_port.hub.upload import Repository
    from hf_gpt2_port.operations.push import push_converted

    Repository(repo_id, how).check()
    return lambda folder: push_converted(folder, repo_id, how, bool(options.get("progress")))
