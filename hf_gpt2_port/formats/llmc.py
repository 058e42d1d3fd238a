"""karpathy/llm.c: a header of 256 integers, then raw values with no names."""

import re
import shlex
import struct
from dataclasses import replace
from pathlib import Path

import torch

from hf_gpt2_port.containers.contents import view
from hf_gpt2_port.containers.sniffing import LLMC_MAGIC, Kind
from hf_gpt2_port.errors import UsageError, damaged, parsing, unsupported
from hf_gpt2_port.formats.toolkit import TRANSPOSE, Export, Format, Layout, RunFiles, Source
from hf_gpt2_port.formats.toolkit.accounting import import_tensors
from hf_gpt2_port.formats.toolkit.settings import with_head_count
from hf_gpt2_port.formats.toolkit.training import log_text
from hf_gpt2_port.model.checkpoint import EMBEDDING, Checkpoint, Draft, Sizes
from hf_gpt2_port.model.tensors import LazyTensor, join, raw_bytes
from hf_gpt2_port.model.training import Training
from hf_gpt2_port.plumbing import limits, progress

HEADER = struct.Struct("<8i992x")
VERSIONS = {1: torch.float32, 3: torch.float32, 5: torch.bfloat16}
WRITTEN_VERSIONS = {torch.float32: 3, torch.bfloat16: 5}
ROW_MULTIPLE = 128
SAVED_AS = r"model_(?P<step>\d{8})\.bin"
LAYOUT = Layout([], [TRANSPOSE])


def _file_order(sizes: Sizes) -> list[str]:
    """List the tensors as the file has them: each kind for all blocks, then the next kind."""
    kinds = list(replace(sizes, n_layer=1).shapes())
    return [
        kind.replace("h.0.", f"h.{block}.")
        for kind in kinds
        for block in range(sizes.n_layer if kind.startswith("h.") else 1)
    ]


def _read(source: Source) -> Draft:
    if source.path is None or source.state.kind is not Kind.RAW:
        raise UsageError(f"{source.origin} does not start with llm.c's header. Leave out --format.")
    path, data = source.path, source.files.map(source.path)
    with parsing(path, "an llm.c model"):
        _, version, context, tokens, layers, heads, width, rows = HEADER.unpack_from(data)
    if version not in VERSIONS:
        raise unsupported(
            path, f"version {version} of llm.c's format", "Export it again with today's llm.c."
        )
    rows = tokens if version == 1 else rows
    limits.enforce(path, "blocks in its header", layers, limits.LAYERS)
    limits.enforce(path, "as a size in its header", max(context, rows, width), limits.AXIS_LENGTH)
    if min(context, tokens, layers, heads, width) < 1 or rows < tokens:
        raise damaged(path, "its header has impossible sizes")

    sizes, offset, native = Sizes(rows, context, width, layers, 4 * width), HEADER.size, {}
    shapes = sizes.shapes()
    for name in _file_order(sizes):
        shape = shapes[name][::-1] if LAYOUT.steps_for(name) else shapes[name]
        native[name] = view(path, data, offset, shape, VERSIONS[version])
        offset += native[name].nbytes
    if offset != len(data):
        raise damaged(path, f"it has {len(data):,} bytes, where its header calls for {offset:,}")
    native[EMBEDDING] = native[EMBEDDING].narrowed(0, 0, tokens)

    draft = import_tensors(source.origin, native, [LAYOUT])
    draft = with_head_count(draft, heads, f"The header gives {heads} heads")
    if rows > tokens:
        draft = draft.noting("dropped", f"{rows - tokens} rows that llm.c never scores")
    return draft


def _training(source: Source, draft: Draft) -> Training:
    """Find this step's validation loss in the log. Nothing records where its data is."""
    name = re.fullmatch(SAVED_AS, source.path.name) if source.path else None
    if name is None:
        return Training()
    line = rf"(?m)^s:{int(name['step'])} tel:(\d{{1,4}}\.\d+)$"
    losses = re.findall(line, log_text(source.beside("main.log")))
    return Training({"val_loss": float(losses[-1])} if losses else {})


def _write(checkpoint: Checkpoint, path: Path) -> None:
    sizes, dtype = checkpoint.sizes, checkpoint.dtype
    native = LAYOUT.to_native(checkpoint.tensors)
    padding = LazyTensor.zeros((-sizes.vocab_size % ROW_MULTIPLE, sizes.n_embd), dtype)
    native[EMBEDDING] = join([native[EMBEDDING], padding], 0)
    header = (sizes.n_positions, sizes.vocab_size, sizes.n_layer, checkpoint.n_head, sizes.n_embd)
    with path.open("wb") as file:
        file.write(
            HEADER.pack(LLMC_MAGIC, WRITTEN_VERSIONS[dtype], *header, native[EMBEDDING].shape[0])
        )
        for name in progress.track(_file_order(sizes), "Writing"):
            file.write(raw_bytes(native[name].load()).numpy().data)


def _instructions(checkpoint: Checkpoint, path: Path) -> str:
    precision = "FP32" if checkpoint.dtype == torch.float32 else "BF16"
    return (
        f"# in a checkout of llm.c\nmake train_gpt2cu PRECISION={precision}\n"
        f"./train_gpt2cu -e {shlex.quote(str(path.absolute()))} -t {checkpoint.sizes.n_positions}"
    )


FORMAT = Format(
    "llmc",
    [],
    claims=lambda source: source.state.kind is Kind.RAW,
    read=_read,
    run_files=RunFiles("llmc", [SAVED_AS]),
    training=_training,
    export=Export("model.bin", _write, _instructions, tuple(WRITTEN_VERSIONS)),
)
