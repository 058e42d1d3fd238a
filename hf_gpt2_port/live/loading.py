"""Load a checkpoint's tensors into the user's module, strictly."""

from collections.abc import Mapping
from copy import deepcopy

import torch
from torch import Tensor, nn

from hf_gpt2_port.errors import CheckpointError, UsageError, grouped
from hf_gpt2_port.live.blame import described
from hf_gpt2_port.model.tensors import Tensors

BUILD_IT = "Build the model in --model with the class and the sizes that it was trained with."


def copied(module: nn.Module) -> nn.Module:
    """Return a copy to load weights into, so that the user's own module keeps its."""
    try:
        return deepcopy(module)
    except Exception as error:
        raise UsageError(
            f"The module in model= cannot be copied ({described(error)}).",
            "Load the weights into it yourself, and pass it as the source.",
        ) from error


def load_strictly(module: nn.Module, keys: Mapping[str, str], stored: Tensors, origin: str) -> None:
    """Give each of the module's tensors a stored one. `keys` has their keys, by stored name."""
    state = module.state_dict(keep_vars=True)
    prefix = _outer_prefix(keys, stored)
    given = {
        key: stored[prefix + name].load() for name, key in keys.items() if prefix + name in stored
    }
    unexpected = [name for name in stored if name.removeprefix(prefix) not in keys]
    tied = {id(state[key]): key for key in given}  # safetensors stores such a pair once
    given |= {
        key: given[tied[id(t)]] for key, t in state.items() if key not in given and id(t) in tied
    }
    shapes = [
        f"{key} {list(tensor.shape)}, not {list(state[key].shape)}"
        for key, tensor in given.items()
        if tensor.shape != state[key].shape
    ]
    problems = {
        "Not in the checkpoint": [key for key in keys.values() if key not in given],
        "Not in the model": unexpected,
        "Of another shape in the checkpoint": shapes,
        "Tied in the model alone": [
            key for key, t in given.items() if not _same(t, given[tied[id(state[key])]])
        ],
    }
    if lines := [f"{title}: {grouped(found)}" for title, found in problems.items() if found]:
        headline = f"{origin} does not fit the model that --model builds."
        raise CheckpointError("\n  ".join([headline, *lines]), BUILD_IT)
    try:
        module.load_state_dict(given)
    except Exception as error:
        raise UsageError(
            f"The model could not load {origin}: {described(error)}.", BUILD_IT
        ) from error
    for key, tensor in given.items():  # loading has cast them, and the output keeps their bits
        if tensor.dtype != state[key].dtype and tensor.is_floating_point():
            state[key].data = tensor.clone()


def _outer_prefix(keys: Mapping[str, str], stored: Tensors) -> str:
    """Return what a training wrapper, such as Lightning's, has put before every name."""
    first = next(iter(keys), "")
    prefixes = (name.removesuffix(first) for name in stored if f".{name}".endswith(f".{first}"))
    return next((p for p in prefixes if all(name.startswith(p) for name in stored)), "")


def _same(left: Tensor, right: Tensor) -> bool:
    return left is right or torch.equal(left, right)
