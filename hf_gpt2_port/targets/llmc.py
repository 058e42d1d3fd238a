"""A model file for llm.c."""

import shlex
from pathlib import Path

import torch

from hf_gpt2_port import progress
from hf_gpt2_port.checkpoint import EMBEDDING, Checkpoint
from hf_gpt2_port.formats import llmc
from hf_gpt2_port.sniffing import LLMC_MAGIC
from hf_gpt2_port.targets.base import Target
from hf_gpt2_port.tensors import LazyTensor, join, raw_bytes

VERSIONS = {torch.float32: 3, torch.bfloat16: 5}
ROW_MULTIPLE = 128


def write(checkpoint: Checkpoint, path: Path) -> None:
    sizes, dtype = checkpoint.sizes, checkpoint.dtype
    native = llmc.LAYOUT.to_native(checkpoint.tensors)
    padding = LazyTensor.zeros((-sizes.vocab_size % ROW_MULTIPLE, sizes.n_embd), dtype)
    native[EMBEDDING] = join([native[EMBEDDING], padding], 0)
    header = (sizes.n_positions, sizes.vocab_size, sizes.n_layer, checkpoint.n_head, sizes.n_embd)
    with path.open("wb") as file:
        file.write(
            llmc.HEADER.pack(LLMC_MAGIC, VERSIONS[dtype], *header, native[EMBEDDING].shape[0])
        )
        for name in progress.track(llmc.file_order(sizes), "Writing"):
            file.write(raw_bytes(native[name].load()).numpy().data)


def instructions(checkpoint: Checkpoint, path: Path) -> str:
    precision = "FP32" if checkpoint.dtype == torch.float32 else "BF16"
    return (
        f"# in a checkout of llm.c\nmake train_gpt2cu PRECISION={precision}\n"
        f"./train_gpt2cu -e {shlex.quote(str(path.absolute()))} -t {checkpoint.sizes.n_positions}"
    )


TARGET = Target("llmc", "model.bin", write, instructions, tuple(VERSIONS))
