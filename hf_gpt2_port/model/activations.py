"""The activations that we can compute and verify, under transformers' names."""

import re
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
    "leaky_relu": functional.leaky_relu,
    "relu6": functional.relu6,
    "mish": functional.mish,
    "hardswish": functional.hardswish,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
}
SYNONYMS = {
    **dict.fromkeys(("gelu_pytorch_tanh", "gelu_fast", "gelu_accurate"), "gelu_new"),
    "gelu_python": "gelu",
    "swish": "silu",
}
# What other code calls them, in lower case and without punctuation.
SPELLINGS = {
    **dict.fromkeys(("newgelu", "gelutanh", "tanhgelu", "geluapprox"), "gelu_new"),
    **dict.fromkeys(("geluerf", "geluexact"), "gelu"),
    **dict.fromkeys(("squaredrelu", "relusquared"), "relu2"),
    **{name.replace("_", ""): SYNONYMS.get(name, name) for name in (*ACTIVATIONS, *SYNONYMS)},
}
GELU_FORMS = {"gelu_new": "tanh", "gelu": "erf"}


def canonical(name: str) -> str:
    """Return the one name that we use for all of an activation's synonyms."""
    return SYNONYMS.get(name, name)


def activation_called(name: object) -> str | None:
    """Return our name for an activation as a fork spells it, if it is one that we compute."""
    return SPELLINGS.get(re.sub(r"[\W_]", "", name.lower())) if isinstance(name, str) else None
