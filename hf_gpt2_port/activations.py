"""The activations that we can compute and verify, under transformers' names."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu_new": lambda x: functional.gelu(x, approximate="tanh"),
    "gelu": functional.gelu,
    "relu": functional.relu,
    "silu": functional.silu,
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu2": lambda x: functional.relu(x).square(),
}
SYNONYMS = {
    **dict.fromkeys(("gelu_pytorch_tanh", "gelu_fast", "gelu_accurate"), "gelu_new"),
    "gelu_python": "gelu",
    "swish": "silu",
}
GELU_FORMS = {"gelu_new": "tanh", "gelu": "erf"}


def canonical(name: str) -> str:
    return SYNONYMS.get(name, name)
