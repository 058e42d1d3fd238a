import pytest
import torch

from hf_gpt2_port.plumbing import products

LAYOUTS = {
    "by rows": lambda matrix: matrix,
    "by columns": lambda matrix: matrix.T.contiguous().T,
    "with gaps": lambda matrix: matrix.repeat(1, 2)[:, : matrix.shape[1]],
}


@pytest.mark.parametrize("has_onednn", {False, torch.backends.mkldnn.is_available()})
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(5, 24), (2, 7, 24), (2, 0, 24)])
def test_a_product_is_torchs_own(shape, layout, has_onednn, monkeypatch):
    monkeypatch.setattr(products, "HAS_ONEDNN", has_onednn)
    torch.manual_seed(0)
    rows, matrix = torch.randn(shape).transpose(0, -2), torch.randn(24, 24)
    found = products.product(rows, LAYOUTS[layout](matrix))
    torch.testing.assert_close(found, rows @ matrix)
