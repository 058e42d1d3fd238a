"""transformers' PyTorch weights from 2019 on: safetensors, pytorch_model.bin or Lightning's."""

from typing import Any

from hf_gpt2_port.checkpoint import Checkpoint
from hf_gpt2_port.containers.pickles import fields
from hf_gpt2_port.containers.state_dicts import ARGUMENTS
from hf_gpt2_port.formats import hf_config, hf_folder
from hf_gpt2_port.formats.base import Format, Source
from hf_gpt2_port.formats.recorded import HEAD_COUNT_NAMES
from hf_gpt2_port.formats.settings import Record, Schema
from hf_gpt2_port.layouts import gpt2_names
from hf_gpt2_port.layouts.importing import import_tensors
from hf_gpt2_port.layouts.layout import Layout

# TensorFlow's endings, which pytorch-pretrained-bert's loader accepted.
SHORT_ENDINGS = Layout(
    [(r"(ln_[12f])\.weight$", r"\1.g"), (r"(c_\w+)\.weight$", r"\1.w"), (r"\.bias$", ".b")],
    drops=gpt2_names.MASKS,
)
LAYOUTS = (*gpt2_names.CONV1D, SHORT_ENDINGS)


def claims(source: Source) -> bool:
    return gpt2_names.is_linear(source.tensors) is False or source.fits([SHORT_ENDINGS])


def read(source: Source) -> Checkpoint:
    config = _config(source)
    untied = hf_config.has_own_head(config)
    checkpoint = import_tensors(source.origin, source.tensors, LAYOUTS, needs_head=untied)
    return hf_folder.with_folder_settings(checkpoint, source, config)


def records(source: Source) -> list[Record]:
    # Lightning saves the user's own arguments, under whatever names they chose.
    where, arguments = f"{ARGUMENTS} of {source.origin}", source.entry(ARGUMENTS)
    keys = {name: key for name, key in hf_config.KEYS.items() if name != "vocab_size"}
    heads = next((key for key in HEAD_COUNT_NAMES if key in arguments), "n_head")
    lightning = Schema(keys | {"n_head": heads}, is_training=True)
    return [hf_config.record(source, _config(source)), Record(where, arguments, lightning)]


def _config(source: Source) -> dict[Any, Any]:
    """Return a GPT2Config that was pickled with the weights, or else config.json."""
    candidates = [
        source.module_config(),
        source.entry("config"),
        *map(fields, source.entry(ARGUMENTS).values()),
    ]
    pickled = (c for c in candidates if {"n_head", "layer_norm_epsilon"} <= c.keys())
    return next(pickled, {}) or hf_config.read_config(source)


FORMAT = Format(
    "transformers",
    LAYOUTS,
    claims,
    read,
    hf_folder.tokenizer,
    hf_folder.RUN_FILES,
    records,
    hf_config.SCHEMA,
)
