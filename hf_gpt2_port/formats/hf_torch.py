"""transformers' PyTorch weights from 2019 on: safetensors, pytorch_model.bin or Lightning's."""

from typing import Any

from hf_gpt2_port.checkpoint import Checkpoint
from hf_gpt2_port.containers.pickles import fields
from hf_gpt2_port.formats import hf_folder
from hf_gpt2_port.formats.base import Format, Source
from hf_gpt2_port.formats.recorded import HEAD_COUNT_NAMES, apply_recorded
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
    hyperparameters = source.entry("hyper_parameters")
    config = _saved_config(source, hyperparameters) or hf_folder.read_config(source)
    untied = hf_folder.has_own_head(config)
    checkpoint = import_tensors(source.origin, source.tensors, LAYOUTS, needs_head=untied)
    checkpoint = hf_folder.apply_config(checkpoint, source, config)
    # Lightning saves the user's own arguments, under whatever names they chose.
    where = f"hyper_parameters of {source.origin}"
    keys = {name: key for name, key in hf_folder.KEYS.items() if name != "vocab_size"}
    checkpoint = apply_recorded(checkpoint, where, hyperparameters, **keys)
    for key in HEAD_COUNT_NAMES:
        checkpoint = apply_recorded(checkpoint, where, hyperparameters, n_head=key)
    return checkpoint


def _saved_config(source: Source, hyperparameters: dict[Any, Any]) -> dict[Any, Any]:
    """A GPT2Config that was pickled with the weights."""
    candidates = [
        source.module_config(),
        source.entry("config"),
        *map(fields, hyperparameters.values()),
    ]
    return next((c for c in candidates if {"n_head", "layer_norm_epsilon"} <= c.keys()), {})


FORMAT = Format("transformers", LAYOUTS, claims, read, hf_folder.tokenizer, hf_folder.RUN_FILES)
