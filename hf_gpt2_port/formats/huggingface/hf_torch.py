"""transformers' PyTorch weights from 2019 on: safetensors, pytorch_model.bin or Lightning's."""

from itertools import chain
from typing import Any

from hf_gpt2_port.containers.pickles import fields
from hf_gpt2_port.containers.state_dicts import ARGUMENTS
from hf_gpt2_port.containers.wrapped_settings import nested
from hf_gpt2_port.formats.huggingface import hf_config
from hf_gpt2_port.formats.huggingface.folder import hf_format
from hf_gpt2_port.formats.toolkit import Layout, Record, Schema, Source, gpt2_names

# TensorFlow's endings, which pytorch-pretrained-bert's loader accepted.
SHORT_ENDINGS = Layout(
    [(r"(ln_[12f])\.weight$", r"\1.g"), (r"(c_\w+)\.weight$", r"\1.w"), (r"\.bias$", ".b")],
    drops=gpt2_names.DROPS,
)
LAYOUTS = (*gpt2_names.CONV1D, SHORT_ENDINGS)


def _claims(source: Source) -> bool:
    return gpt2_names.is_linear(source.tensors) is False or source.fits([SHORT_ENDINGS])


def _records(source: Source) -> list[Record]:
    keys = {name: key for name, key in hf_config.KEYS.items() if name != "vocab_size"}
    lightning = source.entry_record(ARGUMENTS, Schema(keys, is_training=True))
    return [hf_config.record(source, _config(source)), lightning]


def _config(source: Source) -> dict[Any, Any]:
    """Return a GPT2Config that was saved with the weights, at any depth, or else config.json."""
    saved = (fields(value) for _, key, value in nested(source.state.beside) if key != ARGUMENTS)
    candidates = chain([source.module_config(), source.entry("config")], saved)
    pickled = (c for c in candidates if {"n_head", "layer_norm_epsilon"} <= c.keys())
    return next(pickled, {}) or hf_config.read_config(source)


FORMAT = hf_format(
    "transformers",
    LAYOUTS,
    config_of=_config,
    records=_records,
    claims=_claims,
    schema=hf_config.SCHEMA,
)
