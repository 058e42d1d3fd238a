"""A module or a state dict in memory, presented like a pickled one."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from hf_gpt2_port.containers.contents import Opaque
from hf_gpt2_port.containers.state_dicts import StateDict, find_state_dict
from hf_gpt2_port.errors import UsageError
from hf_gpt2_port.model.tensors import LazyTensor
from hf_gpt2_port.plumbing import limits

MODULE, STATE_DICT = "the module", "the state dict"


def module_state(module: nn.Module) -> StateDict:
    """Return a module's tensors and its submodules' attributes, without copying a weight."""
    tensors = {key: t for key, t in module.state_dict().items() if isinstance(t, Tensor)}
    return StateDict(
        {key: _lazy(key, tensor) for key, tensor in tensors.items()},
        modules={name: _described(part) for name, part in module.named_modules()},
    )


def mapping_state(mapping: Mapping[Any, Any], choice: str | None) -> StateDict:
    """Find the weights in a state dict, or in a whole checkpoint as torch.load returns it."""
    return find_state_dict(STATE_DICT, _as_tree("", mapping, 0), choice)


def _as_tree(key: object, value: Any, depth: int) -> Any:
    limits.enforce(STATE_DICT, "levels of nesting", depth, limits.NESTING)
    if isinstance(value, Tensor):
        return _lazy(key, value)
    if isinstance(value, nn.Module):
        value = value.state_dict()
    if isinstance(value, Mapping):
        return {name: _as_tree(name, each, depth + 1) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [_as_tree(key, each, depth + 1) for each in value]
    return _described(value) if hasattr(value, "__dict__") else value


def _lazy(key: object, tensor: Tensor) -> LazyTensor:
    if tensor.is_meta:
        raise UsageError(f"{key} is on the meta device. Load the model's weights first.")
    return LazyTensor.of(tensor)


def _described(value: Any) -> Opaque:
    attributes = dict(vars(value))
    for key in ("config", "hparams", "generation_config"):
        if hasattr(attributes.get(key), "__dict__") and not isinstance(attributes[key], dict):
            attributes[key] = dict(vars(attributes[key]))
    return Opaque(f"{type(value).__module__}.{type(value).__qualname__}", state=attributes)
