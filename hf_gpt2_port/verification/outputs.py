"""What the reloaded model computes, against the reference pass."""

from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.overrides import TorchFunctionMode
from transformers import GPT2ForSequenceClassification

from hf_gpt2_port.hf_folder.stock_model import Model, model_class
from hf_gpt2_port.model.checkpoint import Checkpoint, stored_name
from hf_gpt2_port.model.tensors import LazyTensor, cast
from hf_gpt2_port.plumbing import host
from hf_gpt2_port.plumbing.products import WithOurProducts, product

TOLERANCE = 2e-3


class _InDtype(nn.Module):
    dtype = torch.float32

    def forward(self, weight: Tensor) -> Tensor:
        return cast(weight, self.dtype)


class _WithWideProducts(TorchFunctionMode):
    """Sums a product in float32 and rounds it, as half-precision kernels do, on any processor.

    Most processors have no such kernel, and torch's own is then many times slower.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func not in (torch.addmm, nn.functional.linear) or kwargs:
            return func(*args, **(kwargs or {}))
        wide = [None if each is None else cast(each, torch.float32) for each in args]
        return func(*wide).to(args[1].dtype)


def reload_model(checkpoint: Checkpoint, folder: Path, stored: Mapping[str, LazyTensor]) -> Model:
    """Load a folder to compute in float32, yet stay mapped: each weight is widened when used.

    It has the attention that its config asks for.
    """
    sizes: Counter[torch.dtype] = Counter()
    for tensor in stored.values():
        sizes[tensor.dtype] += tensor.nbytes
    usual = max(sizes, key=sizes.__getitem__)
    with host.patching:
        model: Model = model_class(checkpoint).from_pretrained(
            folder, dtype=usual, use_safetensors=True, trust_remote_code=False
        )
    for name, tensor in stored.items():
        if tensor.dtype != usual:  # from_pretrained has one dtype for all, and has rounded this one
            model.get_parameter(stored_name(name)).data = tensor.load()
    model.requires_grad_(False)
    _cast_when_used(model, torch.float32)
    return model


def _cast_when_used(model: Model, dtype: torch.dtype) -> None:
    """Give the model each weight in this dtype when it uses it, and leave the stored one alone."""
    for module in list(model.modules()):
        if not isinstance(module, parametrize.ParametrizationList):  # that holds the stored one
            for name, parameter in list(module.named_parameters(recurse=False)):
                if parameter.dtype != dtype:
                    parametrize.register_parametrization(module, name, _InDtype(), unsafe=True)
    for each in model.modules():
        if isinstance(each, _InDtype):
            each.dtype = dtype


def plain_logits(model: Model, ids: Tensor, dtype: torch.dtype) -> Tensor:
    """Compute the logits as the model does once from_pretrained has cast it to a dtype."""
    _cast_when_used(model, dtype)
    with WithOurProducts(), _WithWideProducts():
        logits = _logits(model, ids, slice(None)).float()
    _cast_when_used(model, torch.float32)
    return logits


def model_logits(model: Model, ids: Tensor, columns: slice = slice(None)) -> Tensor:
    """Compute a stock model's logits at every position, for a classifier too."""
    with WithOurProducts():
        return _logits(model, ids, columns)


def _logits(model: Model, ids: Tensor, columns: slice) -> Tensor:
    is_classifier = isinstance(model, GPT2ForSequenceClassification)
    if not is_classifier and columns == slice(None):
        logits: Tensor = model(ids)[0]
        return logits
    weight: Any = model.get_submodule("score" if is_classifier else "lm_head").weight
    return product(model.transformer(ids, use_cache=False)[0], weight[columns].T)
