"""`load`: the model that `convert` would write, in memory."""

from typing import TYPE_CHECKING, Unpack

from torch import nn

from hf_gpt2_port.operations.preparing import finish, resolve, source_files
from hf_gpt2_port.options import ModelOptions, PathLike, validate
from hf_gpt2_port.sources.reading import read_source
from hf_gpt2_port.sources.tokenizer_choice import with_gpt2_tokenizer

if TYPE_CHECKING:
    from hf_gpt2_port.output.pretrained import Model


def load(source: PathLike | nn.Module, **options: Unpack[ModelOptions]) -> "Model":
    """A GPT2LMHeadModel or GPT2ForSequenceClassification in evaluation mode.

    It owns its memory, so the source may change or go afterwards.
    """
    validate(options, ModelOptions)
    with source_files(options) as files:
        checkpoint = read_source(source, files, options)
        checkpoint = resolve(checkpoint, source, options).checkpoint
        if checkpoint.is_classifier:  # its pad_token_id depends on the tokenizer
            checkpoint = with_gpt2_tokenizer(checkpoint, files, options)
        checkpoint = finish(checkpoint, options)

        from hf_gpt2_port.output.pretrained import build_model, quiet_transformers

        dtype = checkpoint.dtype
        tensors = {name: tensor.to(dtype).owned() for name, tensor in checkpoint.tensors.items()}
        with quiet_transformers():
            return build_model(checkpoint, tensors)
