"""What a format is written with. Plugins import these names: see docs/adding-a-format.md."""

from hf_gpt2_port.containers.torch_writing import save_torch
from hf_gpt2_port.formats.toolkit.export import Export, state_dict
from hf_gpt2_port.formats.toolkit.format import (
    Format,
    RunFiles,
    if_gpt2_rows,
    if_rounded_rows,
    never,
)
from hf_gpt2_port.formats.toolkit.layout import TRANSPOSE, Layout, Step
from hf_gpt2_port.formats.toolkit.masks import CAUSAL_MASKS
from hf_gpt2_port.formats.toolkit.records import Record, Schema
from hf_gpt2_port.formats.toolkit.source import Source
from hf_gpt2_port.model.checkpoint import Checkpoint, Draft
from hf_gpt2_port.model.tensors import LazyTensor
from hf_gpt2_port.model.training import Training, Validation

__all__ = [
    "CAUSAL_MASKS",
    "TRANSPOSE",
    "Checkpoint",
    "Draft",
    "Export",
    "Format",
    "Layout",
    "LazyTensor",
    "Record",
    "RunFiles",
    "Schema",
    "Source",
    "Step",
    "Training",
    "Validation",
    "if_gpt2_rows",
    "if_rounded_rows",
    "never",
    "save_torch",
    "state_dict",
]
