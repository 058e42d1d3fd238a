"""Run a user's module in float64, and leave it as it was.

In float32, rounding is as large as the difference between two GELU forms, or as the effect of a
changed attention scale on a barely trained model.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from hf_gpt2_port.errors import UsageError
from hf_gpt2_port.plumbing import host

OUTPUT_NAMES = ("logits", "last_hidden_state")


class _InFloat64(TorchFunctionMode):
    """Widens each operand as it is used, so no weight is changed, moved, or copied for long."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = tree_map(_widened, (args, kwargs or {}))
        if func in (Tensor.float, Tensor.half, Tensor.bfloat16):
            return args[0]
        return tree_map(_widened, func(*args, **kwargs))


def run_module(module: nn.Module, ids: Tensor) -> tuple[str, Tensor]:
    """Run a module, and return which of OUTPUT_NAMES it gives, with that output."""
    while isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        module = module.module
    try:
        with (
            host.patching,  # the compiler's stance is the whole process's
            _left_as_it_was(module),
            torch.no_grad(),
            torch.compiler.set_stance("force_eager"),
            _InFloat64(),
        ):
            result = module(ids)
    except Exception as error:
        raise UsageError(
            f"The module could not be run on a batch of token ids ({type(error).__name__}: "
            f"{error}). Wrap it in a module whose forward(ids) makes the call that it needs."
        ) from error
    for name, output in _outputs(result):
        if isinstance(output, Tensor) and output.ndim in (2, 3) and output.is_floating_point():
            return name, output.reshape(1, -1, output.shape[-1])
    raise UsageError("The module's forward(ids) must return logits, alone or first in a tuple.")


def _outputs(result: Any) -> list[tuple[str, Any]]:
    if isinstance(result, Mapping):
        return [(name, result.get(name)) for name in OUTPUT_NAMES]
    parts = result if isinstance(result, tuple | list) else [getattr(result, "logits", result)]
    return [("logits", part) for part in parts]


def _widened(value: Any) -> Any:
    if isinstance(value, torch.dtype) and value.is_floating_point:
        return torch.float64
    if isinstance(value, Tensor):
        return value.cpu().double() if value.is_floating_point() else value.cpu()
    return value


@contextmanager
def _left_as_it_was(module: nn.Module) -> Iterator[None]:
    """Switch to evaluation mode, then undo that and whatever a forward pass has cached."""
    saved = [(part, dict(vars(part)), dict(part._buffers)) for part in module.modules()]
    try:
        module.eval()
        yield
    finally:
        for part, attributes, buffers in saved:
            for current, before in ((vars(part), attributes), (part._buffers, buffers)):
                current.clear()
                current.update(before)
