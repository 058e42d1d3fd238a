"""karpathy/llm.c: a header of 256 integers, then raw values with no names."""

import struct
from dataclasses import replace

import torch

from hf_gpt2_port import limits
from hf_gpt2_port.checkpoint import EMBEDDING, Checkpoint, Sizes
from hf_gpt2_port.containers.contents import view
from hf_gpt2_port.errors import UsageError, damaged, parsing, unsupported
from hf_gpt2_port.formats.base import Format, RunFiles, Source
from hf_gpt2_port.formats.recorded import with_head_count
from hf_gpt2_port.layouts.importing import import_tensors
from hf_gpt2_port.layouts.layout import TRANSPOSE, Layout
from hf_gpt2_port.sniffing import Kind
from hf_gpt2_port.tokenization.vocabulary import GPT2_VOCAB_SIZE

HEADER = struct.Struct("<8i992x")
VERSIONS = {1: torch.float32, 3: torch.float32, 5: torch.bfloat16}
LAYOUT = Layout([], [TRANSPOSE])


def file_order(sizes: Sizes) -> list[str]:
    """Each kind of tensor for all the blocks, before the next kind."""
    kinds = list(replace(sizes, n_layer=1).shapes())
    return [
        kind.replace("h.0.", f"h.{block}.")
        for kind in kinds
        for block in range(sizes.n_layer if kind.startswith("h.") else 1)
    ]


def read(source: Source) -> Checkpoint:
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
    for name in file_order(sizes):
        shape = shapes[name][::-1] if LAYOUT.steps_for(name) else shapes[name]
        native[name] = view(path, data, offset, shape, VERSIONS[version])
        offset += native[name].nbytes
    if offset != len(data):
        raise damaged(path, f"it has {len(data):,} bytes, where its header calls for {offset:,}")
    native[EMBEDDING] = native[EMBEDDING].narrowed(0, 0, tokens)

    checkpoint = import_tensors(source.origin, native, [LAYOUT])
    checkpoint = with_head_count(checkpoint, heads, f"The header gives {heads} heads")
    if rows > tokens:
        checkpoint = checkpoint.noting("dropped", f"{rows - tokens} rows that llm.c never scores")
    return replace(checkpoint, implies_gpt2_tokenizer=tokens == GPT2_VOCAB_SIZE)


FORMAT = Format(
    "llmc",
    [],
    claims=lambda source: source.state.kind is Kind.RAW,
    read=read,
    run_files=RunFiles("llmc", [r"model_(?P<step>\d{8})\.bin"]),
)
