"""karpathy/nanoGPT: GPT-2's names in nn.Linear layout, with the erf GELU."""

from dataclasses import replace
from pathlib import Path

from hf_gpt2_port.checkpoint import DROPOUTS, GPT2_ROWS, Checkpoint
from hf_gpt2_port.errors import CheckpointError
from hf_gpt2_port.formats import karpathy
from hf_gpt2_port.formats.base import Format, RunFiles, Source, follow
from hf_gpt2_port.formats.recorded import apply_recorded
from hf_gpt2_port.layouts import gpt2_names
from hf_gpt2_port.layouts.importing import import_tensors
from hf_gpt2_port.tokenization.characters import read_characters
from hf_gpt2_port.tokenization.vocabulary import GPT2_VOCAB_SIZE, Vocabulary

KEYS = karpathy.KEYS | dict.fromkeys(DROPOUTS, "dropout")


def claims(source: Source) -> bool:
    if not gpt2_names.is_linear(source.tensors):
        return False
    seen = karpathy.gather(source)
    if seen.model_args or "bias" in seen.config or not seen.has_biases:
        return True
    return seen.is_tied and not seen.has_settings


def read(source: Source) -> Checkpoint:
    checkpoint = import_tensors(source.origin, source.tensors, gpt2_names.LINEAR)
    # Not the `config` entry: it holds the command line, whose sizes are stale after a resume.
    seen = karpathy.gather(source)
    arguments = seen.model_args or seen.config
    if arguments.get("bias") is True and not seen.has_biases:
        raise CheckpointError(
            f"{source.origin} says bias=True, but has no biases. Use a complete checkpoint."
        )
    checkpoint = apply_recorded(checkpoint, f"model_args of {source.origin}", arguments, **KEYS)
    uses_gpt2 = checkpoint.sizes.vocab_size in GPT2_ROWS
    checkpoint = replace(checkpoint, implies_gpt2_tokenizer=uses_gpt2)
    # The bias argument came in January 2023, and the erf GELU in May.
    if arguments and "bias" not in arguments and seen.has_biases:
        return checkpoint
    return replace(checkpoint.with_settings(activation_function="gelu"), activation_basis="assumed")


def tokenizer(source: Source, checkpoint: Checkpoint) -> Vocabulary | None:
    """The character table is in data/<dataset>/ of the checkout that holds the output folder."""
    config = source.entry("config")
    dataset, out_dir = config.get("dataset"), config.get("out_dir")
    if source.path is None:
        return None
    found = [path] if (path := source.beside("meta.pkl")) else []
    if isinstance(dataset, str):
        folder = source.path.resolve().parent
        typed = Path(out_dir) if isinstance(out_dir, str) else None
        checkouts = [p for p in folder.parents if folder.relative_to(p) == typed]
        named = follow(f"data/{dataset}/meta.pkl", [*checkouts, folder.parent, folder])
        found += [path for path in named if path.parent.name == Path(dataset).name]
    if not found:
        return None
    vocabulary, rows = read_characters(found[0], source.files), checkpoint.sizes.vocab_size
    if vocabulary.size < rows != GPT2_VOCAB_SIZE:  # a run that began as GPT-2 keeps its rows
        raise CheckpointError(
            f"{found[0]} has {vocabulary.size:,} characters, but {source.origin} has {rows:,} "
            "rows. Name the meta.pkl that it was trained with in --tokenizer."
        )
    return vocabulary


FORMAT = Format(
    "nanogpt", gpt2_names.LINEAR, claims, read, tokenizer, RunFiles("nanogpt", [r"ckpt\.pt"])
)
