"""A torch module in memory, presented like a pickled one."""

from typing import Any

from torch import Tensor, nn

from hf_gpt2_port.containers.contents import Opaque
from hf_gpt2_port.containers.state_dicts import StateDict
from hf_gpt2_port.errors import UsageError
from hf_gpt2_port.model.tensors import LazyTensor


def module_state(module: nn.Module) -> StateDict:
    """Return a module's tensors and its submodules' attributes, without copying a weight."""
    tensors = {key: t for key, t in module.state_dict().items() if isinstance(t, Tensor)}
    if empty := [key for key, tensor in tensors.items() if tensor.is_meta]:
        raise UsageError(f"The module's {empty[0]} is on the meta device. Load its weights first.")
    return StateDict(
        {key: LazyTensor(tuple(t.shape), t.dtype, t.detach().cpu) for key, t in tensors.items()},
        modules={name: _described(part) for name, part in module.named_modules()},
    )


def _described(value: Any) -> Opaque:
    attributes = dict(vars(value))
    for key in ("config", "hparams", "generation_config"):
        if hasattr(attributes.get(key), "__dict__") and not isinstance(attributes[key], dict):
            attributes[key] = dict(vars(attributes[key]))
    return Opaque(f"{type(value).__module__}.{type(value).__qualname__}", state=attributes)
