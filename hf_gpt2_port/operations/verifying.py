"""`verify`: does a folder, made by any tool, match this checkpoint?"""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Unpack

from torch import nn

from hf_gpt2_port import record
from hf_gpt2_port.checkpoint import EMBEDDING, GPT2_REPOSITORY, LM_HEAD, Checkpoint
from hf_gpt2_port.errors import VerificationError
from hf_gpt2_port.formats.recorded import DROPOUTS, apply_recorded
from hf_gpt2_port.operations.preparing import resolve, source_files
from hf_gpt2_port.options import PathLike, ReadOptions, validate
from hf_gpt2_port.report import Report
from hf_gpt2_port.sources.addresses import obtain
from hf_gpt2_port.sources.reading import read_source, with_gpt2_tokenizer
from hf_gpt2_port.tensors import FLOAT_DTYPES, LazyTensor, join
from hf_gpt2_port.transforms.values import with_dtype
from hf_gpt2_port.verification.tensors import stored_tensors


def verify(
    source: PathLike | nn.Module, folder: PathLike, **options: Unpack[ReadOptions]
) -> Report:
    """Returns what was measured, or raises a VerificationError that lists the `problems`.

    The folder may have another dtype, other dropout, and padding that takes no probability.
    """
    validate(options, ReadOptions)
    with source_files(options) as files:
        path = obtain(folder, options.get("base_url"))
        stored = stored_tensors(path, files.scratch)
        checkpoint = read_source(source, files, options)
        if not isinstance(source, nn.Module):
            checkpoint = _as_it_was_told(checkpoint, path)
        checkpoint = with_gpt2_tokenizer(resolve(checkpoint, source, options).checkpoint, files)

        from hf_gpt2_port.output.pretrained import quiet_transformers
        from hf_gpt2_port.verification.folder import check_folder, load_config

        with quiet_transformers():
            config = load_config(path)
            checkpoint = checkpoint.with_settings(**{key: getattr(config, key) for key in DROPOUTS})
            checkpoint = _with_its_head(
                _with_its_padding(_with_its_dtype(checkpoint, stored), stored),
                stored,
                config.tie_word_embeddings,
            )
            findings = check_folder(checkpoint, path, stored, every_token=True)
        if findings.problems:
            raise VerificationError(
                f"{folder} does not match {checkpoint.origin}:", findings.problems
            )
        return Report.of(checkpoint, source_files=files.describe(), verification=findings.measured)


def _as_it_was_told(checkpoint: Checkpoint, folder: Path) -> Checkpoint:
    """What the source leaves open comes from conversion.json. config.json is what is on trial."""
    written = record.read_record(folder) or {}
    model, where = written.get("model"), folder / record.NAME
    if not isinstance(model, dict) or model.get("n_embd") != checkpoint.sizes.n_embd:
        return checkpoint
    keys = {} if checkpoint.settings.n_head else {"n_head": "n_head"}
    if (
        checkpoint.activation_basis != "recorded"
        and model.get("activation_function") != checkpoint.settings.activation_function
    ):
        keys["activation_function"] = "activation_function"
    checkpoint, taken = apply_recorded(checkpoint, where, model, **keys), list(keys)
    if (
        checkpoint.lora
        and checkpoint.lora_scale is None
        and isinstance(model.get("lora_scale"), float)
    ):
        checkpoint, taken = (
            replace(checkpoint, lora_scale=model["lora_scale"]),
            [*taken, "lora_scale"],
        )
    tokenizer = written.get("tokenizer")
    if isinstance(tokenizer, dict) and tokenizer.get("origin") != GPT2_REPOSITORY:
        checkpoint = replace(checkpoint, implies_gpt2_tokenizer=False)
    note = f"{' and '.join(taken)} as in the folder's {record.NAME}, since the source does not say"
    return checkpoint.noting("assumptions", note) if taken else checkpoint


def _with_its_dtype(checkpoint: Checkpoint, stored: Mapping[str, LazyTensor]) -> Checkpoint:
    dtypes = {tensor.dtype for tensor in stored.values()}
    return (
        with_dtype(checkpoint, dtypes.pop())
        if len(dtypes) == 1 and dtypes <= set(FLOAT_DTYPES)
        else checkpoint
    )


def _with_its_padding(checkpoint: Checkpoint, stored: Mapping[str, LazyTensor]) -> Checkpoint:
    """The folder's extra rows are judged by what they do, not by how they were made."""
    rows, width = checkpoint.tensors[EMBEDDING].shape
    names = [name for name in (EMBEDDING, LM_HEAD) if name in checkpoint.tensors]
    embedding = stored.get(EMBEDDING)
    if embedding is None or embedding.shape[1:] != (width,) or embedding.shape[0] <= rows:
        return checkpoint
    added, padded = embedding.shape[0] - rows, {}
    for name in names:
        theirs = (
            stored[name] if name in stored and stored[name].shape == embedding.shape else embedding
        )
        own = checkpoint.tensors[name]
        padded[name] = join([own, theirs.narrowed(0, rows, added).to(own.dtype)], 0)
    checkpoint = replace(checkpoint.with_tensors(padded), added_rows=added)
    return checkpoint.noting("steps", f"took {added:,} rows of padding from the folder")


def _with_its_head(
    checkpoint: Checkpoint, stored: Mapping[str, LazyTensor], is_tied: bool
) -> Checkpoint:
    """A tied head may just as well be stored as an untied copy."""
    if is_tied or LM_HEAD not in stored or checkpoint.head_name != EMBEDDING:
        return checkpoint
    return checkpoint.with_tensors({LM_HEAD: checkpoint.tensors[EMBEDDING]})
