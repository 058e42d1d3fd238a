"""`inspect`: what a checkpoint is, and what `convert` would need to be told."""

from dataclasses import replace
from typing import Unpack

from torch import nn

from hf_gpt2_port.errors import MissingSettingError
from hf_gpt2_port.operations.preparing import resolve, source_files, without_what_a_run_settles
from hf_gpt2_port.options import PathLike, ReadOptions, validate
from hf_gpt2_port.report import Report
from hf_gpt2_port.sources.reading import noting_assumptions, read_source
from hf_gpt2_port.transforms.classifiers import asking_how_it_was_padded
from hf_gpt2_port.transforms.folds import fold


def inspect(source: PathLike | nn.Module, **options: Unpack[ReadOptions]) -> Report:
    """Writes nothing. `needs` in the result has the flags that `convert` would ask for."""
    validate(options, ReadOptions)
    with source_files(options) as files:
        checkpoint = asking_how_it_was_padded(read_source(source, files, options))
        questions = without_what_a_run_settles(checkpoint, source).questions
        needs = {flag: files.as_given(question) for flag, question in questions.items()}
        checkpoint = replace(checkpoint, questions={})
        if "--activation" in needs:  # it is asked for, not assumed
            checkpoint = replace(checkpoint, is_activation_assumed=False)
        if checkpoint.lora and checkpoint.lora_scale is None and not isinstance(source, nn.Module):
            needs["--lora-scale"] = "it has LoRA adapters, and their scale is not stored"
            checkpoint = replace(checkpoint, lora={})  # the base weights still show the head count
        try:
            checkpoint = resolve(checkpoint, source, options).checkpoint
        except MissingSettingError:
            needs["--n-head"] = "the head count is not recorded, and measuring did not settle it"
            checkpoint = fold(noting_assumptions(replace(checkpoint, lora={})))
        rows, padded = checkpoint.sizes.vocab_size, checkpoint.default_padding or 0
        if padded > rows:
            note = f"convert pads the vocabulary to {padded:,} rows, unless given --no-pad-vocab"
            checkpoint = checkpoint.noting("limits", note)
        return Report.of(checkpoint, files, needs=needs)
