"""karpathy/nanoGPT: GPT-2's names in nn.Linear layout, with the erf GELU."""

from dataclasses import replace
from pathlib import Path

from hf_gpt2_port.checkpoint import DROPOUTS, GPT2_ROWS, Checkpoint
from hf_gpt2_port.errors import CheckpointError
from hf_gpt2_port.formats import karpathy
from hf_gpt2_port.formats.base import Format, RunFiles, Source, follow
from hf_gpt2_port.formats.recorded import asking_for_activation
from hf_gpt2_port.formats.settings import Record, Schema
from hf_gpt2_port.layouts import gpt2_names
from hf_gpt2_port.layouts.importing import import_tensors
from hf_gpt2_port.sniffing import Kind
from hf_gpt2_port.tokenization.characters import read_characters
from hf_gpt2_port.tokenization.vocabulary import GPT2_VOCAB_SIZE, Vocabulary

SCHEMA = Schema(karpathy.KEYS | dict.fromkeys(DROPOUTS, "dropout"), harmless="bias")


def claims(source: Source) -> bool:
    if not gpt2_names.is_linear(source.tensors):
        return False
    seen = karpathy.gather(source)
    if seen.model_args or "bias" in seen.config or not seen.has_biases:
        return True
    return (seen.is_tied or not seen.has_masks) and not seen.has_settings


def read(source: Source) -> Checkpoint:
    checkpoint = import_tensors(source.origin, source.tensors, gpt2_names.LINEAR)
    seen = karpathy.gather(source)
    arguments = seen.model_args or seen.config
    if arguments.get("bias") is True and not seen.has_biases:
        raise CheckpointError(
            f"{source.origin} says bias=True, but has no biases. Use a complete checkpoint."
        )
    uses_gpt2 = checkpoint.sizes.vocab_size in GPT2_ROWS
    checkpoint = replace(checkpoint, implies_gpt2_tokenizer=uses_gpt2)
    # The bias argument came in January 2023, the erf GELU in May, and torch 2.1 in October.
    if arguments and "bias" not in arguments and seen.has_biases:
        return checkpoint
    checkpoint = checkpoint.with_settings(activation_function="gelu")
    is_trainers_own_file = "bias" in arguments or source.state.kind is Kind.ZIP
    if source.state.has_byteorder or not is_trainers_own_file:
        return checkpoint
    return asking_for_activation(
        checkpoint,
        f"{source.origin} does not show whether its nanoGPT is from before 17 May 2023, with the "
        "tanh GELU (a function new_gelu in model.py), or from later, with the erf one.",
    )


def records(source: Source) -> list[Record]:
    seen = karpathy.gather(source)
    entry = "model_args" if seen.model_args else "config"
    return [Record(f"{entry} of {source.origin}", seen.model_args or seen.config, SCHEMA)]


def tokenizer(source: Source, checkpoint: Checkpoint) -> Vocabulary | None:
    """The character table is in data/<dataset>/ of the checkout that holds the output folder."""
    config = source.entry("config")
    dataset, out_dir = config.get("dataset"), config.get("out_dir")
    found = [path] if (path := source.beside("meta.pkl")) else []
    own = []
    for folder in source.folders if isinstance(dataset, str) else ():
        typed = Path(out_dir) if isinstance(out_dir, str) else None
        checkouts = [p for p in folder.parents if folder.relative_to(p) == typed]
        named = follow(f"data/{dataset}/meta.pkl", [*checkouts, folder.parent, folder])
        own += [path for path in named if path.parent.name == Path(str(dataset)).name]
    found += own
    if not found:
        return None
    vocabulary, rows = read_characters(found[0], source.files), checkpoint.sizes.vocab_size
    began_as_gpt2 = rows == GPT2_VOCAB_SIZE and found[0] in own  # such a run keeps its rows
    if vocabulary.size < rows and not began_as_gpt2:
        raise CheckpointError(
            f"{found[0]} has {vocabulary.size:,} characters, but {source.origin} has {rows:,} "
            "rows. Name the meta.pkl that it was trained with in --tokenizer, or pass "
            "--no-tokenizer."
        )
    return replace(vocabulary, is_named=began_as_gpt2)


FORMAT = Format(
    "nanogpt",
    gpt2_names.LINEAR,
    claims,
    read,
    tokenizer,
    RunFiles("nanogpt", [r"ckpt\.pt"]),
    records,
    SCHEMA,
    activation_classes=(),
)
