"""karpathy/build-nanogpt: nanoGPT's tensors, always with biases, but the tanh GELU."""

from dataclasses import replace

from hf_gpt2_port.checkpoint import GPT2_ROWS, Checkpoint
from hf_gpt2_port.formats import karpathy
from hf_gpt2_port.formats.base import Format, RunFiles, Source
from hf_gpt2_port.formats.settings import Record, Schema
from hf_gpt2_port.layouts import gpt2_names
from hf_gpt2_port.layouts.importing import import_tensors

SCHEMA = Schema(karpathy.KEYS)


def claims(source: Source) -> bool:
    if not gpt2_names.is_linear(source.tensors):
        return False
    seen = karpathy.gather(source)
    if seen.config:
        return seen.has_biases and "bias" not in seen.config
    return seen.has_biases and (seen.is_tied or not seen.has_masks) and not seen.has_settings


def read(source: Source) -> Checkpoint:
    checkpoint = import_tensors(source.origin, source.tensors, gpt2_names.LINEAR)
    return replace(checkpoint, implies_gpt2_tokenizer=checkpoint.sizes.vocab_size in GPT2_ROWS)


def records(source: Source) -> list[Record]:
    return [Record(f"config of {source.origin}", karpathy.gather(source).config, SCHEMA)]


FORMAT = Format(
    "build-nanogpt",
    gpt2_names.LINEAR,
    claims,
    read,
    run_files=RunFiles("build-nanogpt", [r"model_(?P<step>\d{5,})\.pt"]),
    records=records,
    schema=SCHEMA,
    activation_classes=("NewGELU",),
)
