import weakref
import zipfile

import pytest
import torch

from hf_gpt2_port.containers.torch_writing import save_torch
from hf_gpt2_port.model.tensors import LazyTensor


@pytest.mark.parametrize("mmap", [False, True])
def test_torch_loads_what_it_would_have_saved(mmap, tmp_path):
    torch.manual_seed(0)
    matrix, path = torch.randn(3, 5), tmp_path / "run.pt"
    tensors = {
        "transposed": matrix.T,
        "part": matrix[1:, 2:].bfloat16(),
        "scalar": torch.tensor(7),
        "empty": torch.ones(0, 2),
        "bytes": torch.arange(3, dtype=torch.uint8),
        "mask": matrix > 0,
        "parameter": torch.nn.Parameter(matrix.half()),
    }
    lazy = {name: LazyTensor.of(tensor) for name, tensor in tensors.items()}
    save_torch({"lazy": lazy, "tied": lazy["part"], "real": tensors, "rate": (0.9, "ü")}, path)

    loaded = torch.load(path, mmap=mmap, weights_only=True)
    for kind in ("lazy", "real"):
        torch.testing.assert_close(loaded[kind], tensors, rtol=0, atol=0)
    assert loaded["tied"] is loaded["lazy"]["part"] and loaded["rate"] == (0.9, "ü")
    assert isinstance(loaded["real"]["parameter"], torch.nn.Parameter)
    assert loaded["lazy"]["transposed"].is_contiguous()
    with zipfile.ZipFile(path) as archive:
        assert archive.testzip() is None


def test_each_tensor_is_computed_once_and_gone_before_the_next(tmp_path):
    loaded = []

    def load():
        assert not any(earlier() for earlier in loaded)
        tensor = torch.ones(4, 4)
        loaded.append(weakref.ref(tensor.untyped_storage()))
        return tensor

    save_torch([LazyTensor((4, 4), torch.float32, load) for _ in range(3)], tmp_path / "run.pt")
    assert len(loaded) == 3
