"""`convert`: any checkpoint to a verified Hugging Face folder."""

import dataclasses
from collections.abc import Sequence
from typing import Unpack

from torch import nn

from hf_gpt2_port import record, reference
from hf_gpt2_port.background import Background
from hf_gpt2_port.errors import UsageError
from hf_gpt2_port.operations.preparing import (
    finish,
    named_inputs,
    require_answers,
    resolve,
    source_files,
)
from hf_gpt2_port.options import (
    ModelOptions,
    PathLike,
    UploadOptions,
    answers,
    parse_size,
    validate,
)
from hf_gpt2_port.output.card import CardOptions, starting_card, write_card
from hf_gpt2_port.output.shards import with_first_batch_started
from hf_gpt2_port.output.staging import staged
from hf_gpt2_port.output.usage import literal, usage
from hf_gpt2_port.paths import output_path, user_path
from hf_gpt2_port.report import Report
from hf_gpt2_port.sources.reading import read_source
from hf_gpt2_port.sources.tokenizer_choice import with_gpt2_tokenizer
from hf_gpt2_port.transforms.classifiers import asking_how_it_was_padded

# No more than this is in memory at once.
DEFAULT_SHARD_SIZE = "500MB"


def convert(
    source: PathLike | nn.Module,
    output: PathLike,
    *,
    overwrite: bool = False,
    max_shard_size: int | str = DEFAULT_SHARD_SIZE,
    prompt: str | None = None,
    card: PathLike | None = None,
    license: str | None = None,
    language: str | Sequence[str] | None = None,
    base_model: str | None = None,
    push_to_hub: str | None = None,
    public: bool = False,
    replace: bool = False,
    revision: str | None = None,
    create_pr: bool = False,
    **options: Unpack[ModelOptions],
) -> Report:
    """Write `source` to the folder `output`, which appears only once it has been verified.

    `source` is a path, "hf:org/name", "openai:124M", or a module, which is then also verified
    against its own forward pass. docs/reference.md describes the options.
    """
    validate(options, ModelOptions)
    shard_size, destination = parse_size(max_shard_size), output_path(output)
    upload = UploadOptions(public=public, replace=replace, revision=revision, create_pr=create_pr)
    if push_to_hub is not None:
        from hf_gpt2_port.operations import pushing  # the Hub's client is slow to import

        pushing.check_repository(push_to_hub, upload)  # before the slow work
    elif any(upload.values()):
        raise UsageError("--public, --replace, --revision and --create-pr need --push-to-hub.")
    inputs = named_inputs(source, options) + ([user_path(card)] if card else [])
    with staged(destination, inputs, overwrite=overwrite) as stage:
        with Background() as background, source_files(options, stage.scratch, background) as files:
            model_card = starting_card(
                CardOptions(card, license, language, base_model), stage.scratch
            )
            checkpoint = read_source(source, files, options)
            stage.require_free(files.paths)
            resolved = resolve(checkpoint, source, options)
            checkpoint = finish(with_gpt2_tokenizer(resolved.checkpoint, files, options), options)
            require_answers(asking_how_it_was_padded(checkpoint))

            to_save = with_first_batch_started(checkpoint, shard_size, background)
            expected = background.start(reference.expect, checkpoint, resolved.checkpoint)
            # Only now, so that a refusal does not wait for transformers to load.
            from hf_gpt2_port.operations.writing import write_and_verify

            files.start_hashing()  # any earlier, it would slow that import on two cores
            files.require_intact()
            measured, sample = write_and_verify(
                to_save, expected, resolved.match, stage, shard_size, prompt
            )
            report = Report.of(checkpoint, files, verification=measured, answers=answers(options))
            write_card(model_card, checkpoint, report, stage.folder)
            written = record.write_record(stage.folder, report.to_record())
        stage.place()
    url = None
    if push_to_hub is not None:
        url = pushing.push_converted(
            destination, push_to_hub, upload, bool(options.get("progress"))
        )
    example = usage(checkpoint, literal(destination))
    return dataclasses.replace(
        report, output=str(destination), files=written, usage=example, sample=sample, url=url
    )
