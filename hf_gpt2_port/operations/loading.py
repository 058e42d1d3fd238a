"""`load`: the model that `convert` would write, in memory."""

from typing import TYPE_CHECKING, Unpack

from torch import nn

from hf_gpt2_port.checkpoint import GPT2_VOCAB_SIZE
from hf_gpt2_port.operations.preparing import finish, resolve, source_files, wanted_dtype
from hf_gpt2_port.options import ModelOptions, PathLike, validate
from hf_gpt2_port.sources.reading import read_source, with_gpt2_tokenizer

if TYPE_CHECKING:
    from hf_gpt2_port.output.pretrained import Model


def load(source: PathLike | nn.Module, **options: Unpack[ModelOptions]) -> "Model":
    """A GPT2LMHeadModel or GPT2ForSequenceClassification in evaluation mode.

    It owns its memory, so the source may change or go afterwards.
    """
    validate(options, ModelOptions)
    with source_files(options) as files:
        resolved = resolve(
            read_source(source, files, options), source, options, wanted_dtype(options)
        )
        checkpoint = resolved.checkpoint
        if checkpoint.is_classifier or checkpoint.sizes.vocab_size > GPT2_VOCAB_SIZE:
            checkpoint = with_gpt2_tokenizer(
                checkpoint, files
            )  # it decides padding and suppression
        checkpoint = finish(checkpoint, options)

        from hf_gpt2_port.output.pretrained import build_model, quiet_transformers

        dtype = checkpoint.dtype
        with quiet_transformers():
            return build_model(
                checkpoint, {n: t.to(dtype).owned() for n, t in checkpoint.tensors.items()}
            )
