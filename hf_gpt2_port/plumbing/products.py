"""Matrix products, by the faster of the two libraries that torch comes with."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

# torch's default, MKL, leaves AVX-512 unused on AMD's processors. oneDNN is twice as fast there.
HAS_ONEDNN = torch.backends.mkldnn.is_available() and (
    torch.backends.cpu.get_cpu_capability() == "AVX512"
)


def product(rows: Tensor, matrix: Tensor) -> Tensor:
    """Return `rows @ matrix`."""
    is_dense = matrix.is_contiguous() or matrix.T.is_contiguous()  # or oneDNN is very slow
    if HAS_ONEDNN and is_dense and matrix.is_cpu and matrix.dtype == torch.float32:
        result: Tensor = torch.ops.mkldnn._linear_pointwise(rows, matrix.T, None, "none", [], "")
        return result
    return rows @ matrix


class WithOurProducts(TorchFunctionMode):
    """Has transformers' Conv1D multiply as `product` does, and so round as it does."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is torch.addmm and not kwargs:
            return product(*args[1:]).add_(args[0])
        return func(*args, **(kwargs or {}))
