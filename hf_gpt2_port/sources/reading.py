"""Read a source into a Checkpoint, with the user's options and its tokenizer."""

import re
from dataclasses import replace

from torch import nn

from hf_gpt2_port import record
from hf_gpt2_port.activations import GELU_FORMS, canonical
from hf_gpt2_port.checkpoint import EMBEDDING, GPT2_REPOSITORY, Checkpoint
from hf_gpt2_port.containers.contents import Opaque
from hf_gpt2_port.containers.live_module import module_state
from hf_gpt2_port.containers.opening import open_weights
from hf_gpt2_port.errors import CheckpointError, UsageError, some
from hf_gpt2_port.files import SourceFiles
from hf_gpt2_port.formats.base import Format, Source
from hf_gpt2_port.formats.detection import detect
from hf_gpt2_port.formats.module_attributes import apply_module_attributes
from hf_gpt2_port.formats.recorded import with_activation, with_head_count
from hf_gpt2_port.layouts.importing import grouped
from hf_gpt2_port.options import PathLike, ReadOptions
from hf_gpt2_port.sources.addresses import obtain
from hf_gpt2_port.sources.locating import locate
from hf_gpt2_port.tensors import same_bits
from hf_gpt2_port.tokenization.byte_level import HF_NAMES, read_byte_level
from hf_gpt2_port.tokenization.finding import read_tokenizer
from hf_gpt2_port.tokenization.pretrained import find_pretrained
from hf_gpt2_port.tokenization.vocabulary import GPT2_VOCAB_SIZE, Vocabulary

AnySource = PathLike | nn.Module


def read_source(address: AnySource, files: SourceFiles, options: ReadOptions) -> Checkpoint:
    """Settings may still be unknown, and nothing is folded yet."""
    if isinstance(address, nn.Module):
        source = Source(None, module_state(address), files, options)
    else:
        path = locate(obtain(address, options.get("base_url")), files, options)
        source = Source(path, open_weights(path, files), files, options)
    format = detect(source)
    checkpoint = replace(format.read(source), format=format.name)
    checkpoint = _with_options(apply_module_attributes(checkpoint, source.state.modules), options)
    for part in (source, *source.companions):
        for verify_checksums in part.state.checks:
            files.check(verify_checksums)
    return _with_tokenizer(_noting_the_rest(checkpoint, source), source, format)


def with_gpt2_tokenizer(checkpoint: Checkpoint, files: SourceFiles) -> Checkpoint:
    """Apart from reading, because it may need the network."""
    if not checkpoint.implies_gpt2_tokenizer:
        return checkpoint
    from hf_gpt2_port.sources.hub import gpt2_tokenizer_files

    if paths := gpt2_tokenizer_files(HF_NAMES):
        vocabulary = read_byte_level(paths[0], paths[1], SourceFiles(files.scratch))
        return replace(checkpoint, vocabulary=replace(vocabulary, origin=GPT2_REPOSITORY))
    note = f"GPT-2's tokenizer could not be downloaded: it is at hf:{GPT2_REPOSITORY}"
    return checkpoint.noting("limits", note)


def noting_assumptions(checkpoint: Checkpoint) -> Checkpoint:
    if checkpoint.activation_basis == "assumed":
        name = checkpoint.settings.activation_function
        checkpoint = checkpoint.noting(
            "assumptions",
            f"the {GELU_FORMS[name]} GELU ({name}), the trainer's default; --activation changes it",
        )
    if checkpoint.implies_gpt2_tokenizer:
        note = "GPT-2's tokenizer, from the size of the vocabulary; --tokenizer changes it"
        checkpoint = checkpoint.noting("assumptions", note)
    return checkpoint


def _with_options(checkpoint: Checkpoint, options: ReadOptions) -> Checkpoint:
    if count := options.get("n_head"):
        checkpoint = with_head_count(checkpoint, count, f"--n-head is {count}")
    if name := options.get("activation"):
        own = checkpoint.settings.activation_function
        if checkpoint.activation_basis == "recorded" and canonical(name) != canonical(own):
            raise UsageError(
                f"--activation is {name}, but {checkpoint.origin} records {own}. Leave it out."
            )
        checkpoint = with_activation(checkpoint, "--activation", name)
    if (scale := options.get("lora_scale")) is not None:
        if not checkpoint.lora:
            raise UsageError(f"{checkpoint.origin} has no LoRA adapters. Leave out --lora-scale.")
        checkpoint = replace(checkpoint, lora_scale=float(scale))
    return checkpoint


def _noting_the_rest(checkpoint: Checkpoint, source: Source) -> Checkpoint:
    if removed := [key for key, name in source.names.items() if not name]:
        checkpoint = checkpoint.noting("dropped", f"by --rename: {grouped(removed)}")
    entries = [
        f"{key} (a {value.name}, not run)" if isinstance(value, Opaque) else key
        for key, value in source.state.beside.items()
    ]
    plain = [entry for entry in entries if not re.match(r"~|/|\w:\\", entry)]  # never a path
    if plain:
        checkpoint = checkpoint.noting("dropped", f"beside the weights: {some(plain, 12)}")
    return checkpoint


def _with_tokenizer(checkpoint: Checkpoint, source: Source, format: Format) -> Checkpoint:
    implied = checkpoint.implies_gpt2_tokenizer
    vocabulary: Vocabulary | None
    if address := source.options.get("tokenizer"):
        path = obtain(address, source.options.get("base_url"), weights=False)
        vocabulary = read_tokenizer(path, source.files)
    else:
        vocabulary = format.tokenizer(source, checkpoint)
    # Our own export keeps, in Hugging Face's files, a tokenizer that its trainer has no place for.
    ours = record.read_record(source.path.parent) if source.path else None
    if vocabulary is None and source.path and ours and source.path.name in ours["files"]:
        vocabulary, implied = find_pretrained(source.path, source.files), False
    rows = checkpoint.sizes.vocab_size
    if vocabulary and vocabulary.size > rows:
        raise CheckpointError(
            f"The tokenizer ({vocabulary.origin}) has {vocabulary.size:,} tokens, but "
            f"{checkpoint.origin} has only {rows:,} rows. Name the model's own with --tokenizer."
        )
    implied = implied and vocabulary is None and not _ends_in_padding(checkpoint)
    return replace(checkpoint, vocabulary=vocabulary, implies_gpt2_tokenizer=implied)


def _ends_in_padding(checkpoint: Checkpoint) -> bool:
    """A smaller vocabulary that was padded to GPT-2's size has no trained end-of-text row."""
    before, last = checkpoint.tensors[EMBEDDING].load()[GPT2_VOCAB_SIZE - 2 : GPT2_VOCAB_SIZE]
    return same_bits(before, last) or not last.any()
