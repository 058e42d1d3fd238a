"""Matrix products, by the faster of the two libraries that torch comes with."""

import torch
from torch import Tensor

# torch's default, MKL, leaves AVX-512 unused on AMD's processors. oneDNN is twice as fast there.
HAS_ONEDNN = (
    torch.backends.mkldnn.is_available()  # type: ignore[no-untyped-call]
    and torch.backends.cpu.get_cpu_capability() == "AVX512"
)


def product(rows: Tensor, matrix: Tensor) -> Tensor:
    """Return `rows @ matrix`."""
    is_dense = matrix.is_contiguous() or matrix.T.is_contiguous()  # or oneDNN is very slow
    if HAS_ONEDNN and is_dense and matrix.is_cpu and matrix.dtype == torch.float32:
        result: Tensor = torch.ops.mkldnn._linear_pointwise(rows, matrix.T, None, "none", [], "")
        return result
    return rows @ matrix
