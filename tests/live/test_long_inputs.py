"""A large module's long input runs in float32. Here small modules are taken for large ones."""

import pytest
import torch

import hf_gpt2_port
from hf_gpt2_port import GPTModel
from hf_gpt2_port.live import precision, proof
from hf_gpt2_port.live.tracing.trace import Trace
from tests.live.test_modules import assert_converts_exactly
from tests.live.test_tracing import Around, FromTorchLayers, assert_same
from tests.support.cases import refusal
from tests.support.models import BOOK_CONFIG, book_model, randomised

CONTEXT = 1024


@pytest.fixture(autouse=True)
def long_runs(monkeypatch):
    """List the precision of each run on a long input."""
    runs, run = [], Trace.run

    def noting(trace, ids, precision=torch.float64):
        runs.extend([precision] * (len(ids) > proof.SHORT))
        return run(trace, ids, precision)

    monkeypatch.setattr(Trace, "run", noting)
    monkeypatch.setattr(proof, "COSTLY", 0)
    monkeypatch.setattr(precision, "LARGE_MATRIX", 0)
    return runs


def untrained():
    torch.manual_seed(0)
    return GPTModel(BOOK_CONFIG | {"context_length": CONTEXT, "vocab_size": 5000})


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_a_right_module_needs_no_long_run_in_float64(dtype, long_runs, out):
    measured = assert_converts_exactly(untrained().to(dtype), out).verification
    assert long_runs == [torch.float32]
    assert measured["module_error"] < 1e-12 and measured["module_log_prob_error"] < 1e-4


def test_a_traced_module_with_fused_attention(long_runs):
    module = randomised(FromTorchLayers())
    assert_same(module, hf_gpt2_port.load(module, context=100))
    assert long_runs == [torch.float32]


@pytest.mark.parametrize("block", [0, -1])
def test_one_hidden_key_in_one_untrained_block_is_refused(block, long_runs, out):
    model = untrained()
    attention = model.trf_blocks[block].att
    mask = attention.mask + torch.ones(CONTEXT, CONTEXT).tril(1 - CONTEXT)
    attention.register_buffer("mask", mask, persistent=False)
    assert "sliding window" in refusal(model, out)
    assert long_runs == [torch.float32, torch.float64]


@pytest.mark.parametrize("column", [0, 1, 4999])
def test_one_changed_logit_of_a_long_input_is_refused(column, out):
    def forward(self, ids):
        logits = self.inner(ids)
        if ids.shape[1] > 500:
            logits[:, 300, column] += 1e-4
        return logits

    assert "depends on the input's length" in refusal(Around(untrained(), forward), out)


def test_rounding_alone_refuses_nothing(long_runs, monkeypatch, out):
    monkeypatch.setitem(proof.RELATIVE_TOLERANCES, torch.float32, -1)
    assert_converts_exactly(book_model(context_length=128), out)
    assert long_runs == [torch.float32, torch.float64]


def test_the_folder_is_compared_with_the_module_up_to_the_last_position(monkeypatch, out):
    monkeypatch.setattr("hf_gpt2_port.verification.folder.compare_tensors", lambda *_: [])
    model = untrained()
    hf_gpt2_port.convert(model, out)
    changed = hf_gpt2_port.load(out)
    changed.transformer.wpe.weight.data[-1, 0] += 1
    changed.save_pretrained(out)
    with pytest.raises(hf_gpt2_port.VerificationError, match="from the module's"):
        hf_gpt2_port.verify(model, out)
