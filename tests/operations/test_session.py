"""Every operation checks its source first, leaves no thread, and ignores the caller's modes."""

import struct
import threading

import pytest
import torch

import hf_gpt2_port
from hf_gpt2_port.hf_folder import saving
from tests.support.cases import CASES, contents, refusal
from tests.support.models import bare_state, saved


def overwritten_with(value, tmp_path):
    """A torch file in which one weight no longer is what its checksum was taken from."""
    state, options = bare_state("transformer-lm")
    state["ln_f.g"][0] = 1234.5
    path = saved(state, tmp_path / "w.pt")
    path.write_bytes(path.read_bytes().replace(struct.pack("<f", 1234.5), struct.pack("<f", value)))
    return path, options


@pytest.mark.parametrize("value", [1.0, torch.nan])
@pytest.mark.parametrize("with_head_count", [True, False])
def test_a_failed_checksum_is_named_before_anything_that_it_causes(
    value, with_head_count, tmp_path, out, monkeypatch
):
    monkeypatch.setattr(saving, "save_folder", lambda *_: pytest.fail("it began to write"))
    path, options = overwritten_with(value, tmp_path)
    options = options if with_head_count else {}
    assert "ln_f.g fails its checksum" in refusal(path, out, **options)
    with pytest.raises(hf_gpt2_port.CheckpointError, match="fails its checksum"):
        hf_gpt2_port.export(path, out, to="scratch", **options)


def test_no_thread_outlives_a_conversion_or_a_refusal(tmp_path, out):
    def workers():
        return {t for t in threading.enumerate() if t.name.startswith("ThreadPoolExecutor")}

    before = workers()
    refusal(CASES["mingpt"].source, out, labels="a,b")
    hf_gpt2_port.convert(CASES["mingpt"].source, out)
    assert workers() <= before


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.enable_grad, torch.autocast])
def test_the_callers_torch_mode_changes_nothing(mode, tmp_path, out):
    source = CASES["transformer-lm-projected"].source
    hf_gpt2_port.convert(source, tmp_path / "plain", pad_vocab=500)
    with mode("cpu") if mode is torch.autocast else mode():
        hf_gpt2_port.convert(source, out, pad_vocab=500)
    assert contents(out) == contents(tmp_path / "plain")
