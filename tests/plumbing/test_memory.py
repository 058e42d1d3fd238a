import pytest
import torch

from hf_gpt2_port.plumbing.memory import STRIP, copy_into, dense, reusing_memory


@pytest.mark.parametrize("rows", [2, STRIP - 1, STRIP, STRIP + 1, 3 * STRIP + 5])
@pytest.mark.parametrize("columns", [3, 1100])  # from torch's own memory, and from a mapped block
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_transpose_of_any_number_of_strips_has_every_value_in_its_place(rows, columns, dtype):
    matrix = torch.arange(rows * columns, dtype=torch.float32).view(rows, columns)
    wanted = [list(column) for column in zip(*matrix.tolist(), strict=True)]
    with reusing_memory():
        assert dense(matrix.T).is_contiguous() and dense(matrix.T).tolist() == wanted
        assert copy_into(torch.zeros(columns, rows, dtype=dtype), matrix.T).tolist() == wanted
