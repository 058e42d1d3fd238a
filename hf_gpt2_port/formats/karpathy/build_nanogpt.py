"""karpathy/build-nanogpt: nanoGPT's tensors, always with biases, but the tanh GELU."""

from hf_gpt2_port.formats.karpathy import evidence
from hf_gpt2_port.formats.toolkit import gpt2_names
from hf_gpt2_port.formats.toolkit.format import Format, RunFiles, if_rounded_rows
from hf_gpt2_port.formats.toolkit.records import Record, Schema
from hf_gpt2_port.formats.toolkit.source import Source

SCHEMA = Schema(evidence.KEYS)


def _claims(source: Source) -> bool:
    if not evidence.has_their_names(source):
        return False
    seen = evidence.gather(source)
    if seen.config:
        return seen.has_biases and "bias" not in seen.config
    return seen.has_biases and (seen.is_tied or not seen.has_masks) and not seen.has_settings


FORMAT = Format(
    "build-nanogpt",
    gpt2_names.LINEAR,
    claims=_claims,
    records=lambda source: [
        Record(f"config of {source.origin}", evidence.gather(source).config, SCHEMA)
    ],
    schema=SCHEMA,
    assumes_gpt2_tokenizer=if_rounded_rows,
    run_files=RunFiles("build-nanogpt", [r"model_(?P<step>\d{5,})\.pt"]),
    activation_classes=("NewGELU",),
)
