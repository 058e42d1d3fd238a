"""What the reloaded model computes, against the reference pass."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from transformers import GPT2ForSequenceClassification

from hf_gpt2_port.hf_folder.stock_model import Model, attention, model_class
from hf_gpt2_port.model.checkpoint import Checkpoint, stored_name
from hf_gpt2_port.model.tensors import LazyTensor, cast
from hf_gpt2_port.plumbing import host
from hf_gpt2_port.plumbing.products import WithOurProducts, product

TOLERANCE = 2e-3


class _InFloat32(nn.Module):
    def forward(self, weight: Tensor) -> Tensor:
        return cast(weight, torch.float32)


def reload_model(checkpoint: Checkpoint, folder: Path, stored: Mapping[str, LazyTensor]) -> Model:
    """Load a folder to compute in float32, yet stay mapped: each weight is widened when used."""
    sizes: Counter[torch.dtype] = Counter()
    for tensor in stored.values():
        sizes[tensor.dtype] += tensor.nbytes
    usual = max(sizes, key=sizes.__getitem__)
    with host.patching:
        model: Model = model_class(checkpoint).from_pretrained(
            folder,
            dtype=usual,
            attn_implementation=attention(checkpoint),
            use_safetensors=True,
            trust_remote_code=False,
        )
    for name, tensor in stored.items():
        if tensor.dtype != usual:  # from_pretrained has one dtype for all, and has rounded this one
            model.get_parameter(stored_name(name)).data = tensor.load()
    model.requires_grad_(False)
    for module in list(model.modules()):
        for name, parameter in list(module.named_parameters(recurse=False)):
            if parameter.dtype != torch.float32:
                parametrize.register_parametrization(module, name, _InFloat32(), unsafe=True)
    return model


def model_logits(model: Model, ids: Tensor, columns: slice = slice(None)) -> Tensor:
    """Compute a stock model's logits at every position, for a classifier too."""
    head = model.score if isinstance(model, GPT2ForSequenceClassification) else model.lm_head
    with WithOurProducts():
        hidden = model.transformer(ids, use_cache=False).last_hidden_state
        return product(hidden, head.weight[columns].T)
