"""What another tool's folder may do differently, and still be the same model."""

from dataclasses import replace

from transformers import GPT2Config

from hf_gpt2_port.model.checkpoint import DROPOUTS, EMBEDDING, LM_HEAD, Checkpoint
from hf_gpt2_port.model.tensors import FLOAT_DTYPES, Tensors, join
from hf_gpt2_port.transforms.values import with_dtype


def with_the_folders_choices(
    checkpoint: Checkpoint, stored: Tensors, config: GPT2Config
) -> Checkpoint:
    """Adopt a folder's dropout, dtype and padding, and its untied copy of a tied head."""
    checkpoint = checkpoint.with_settings(**{key: getattr(config, key) for key in DROPOUTS})
    dtypes = {tensor.dtype for tensor in stored.values()}
    if len(dtypes) == 1 and dtypes <= set(FLOAT_DTYPES):
        checkpoint = with_dtype(checkpoint, dtypes.pop())
    if LM_HEAD in stored and not config.tie_word_embeddings and checkpoint.head_name == EMBEDDING:
        checkpoint = checkpoint.with_tensors({LM_HEAD: checkpoint.tensors[EMBEDDING]})
    return _with_its_padding(checkpoint, stored)


def _with_its_padding(checkpoint: Checkpoint, stored: Tensors) -> Checkpoint:
    """Adopt a folder's extra rows, to judge them by what they do and not by their values."""
    rows, width = checkpoint.tensors[EMBEDDING].shape
    embedding = stored.get(EMBEDDING)
    if embedding is None or embedding.shape[1:] != (width,) or embedding.shape[0] <= rows:
        return checkpoint
    added, padded = embedding.shape[0] - rows, {}
    for name in checkpoint.tensors.keys() & {EMBEDDING, LM_HEAD}:
        own, theirs = checkpoint.tensors[name], stored.get(name, embedding)
        if theirs.shape == embedding.shape:
            padded[name] = join([own, theirs.narrowed(0, rows, added).to(own.dtype)], 0)
    checkpoint = replace(checkpoint.with_tensors(padded), added_rows=added)
    return checkpoint.noting("steps", f"took {added:,} rows of padding from the folder")
