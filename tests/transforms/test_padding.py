import pytest
import torch
from transformers import AutoModelForCausalLM

import hf_gpt2_port
from tests.support.cases import CASES, TOLERANCE, for_cases
from tests.support.models import IDS, bare_state, gpt2, saved


def padding_share(model, rows):
    with torch.no_grad():
        return model(IDS).logits.float().softmax(-1)[..., rows:].sum(-1).max()


@for_cases("transformer-lm", "transformer-lm-projected", "mingpt", "openai-tf-half", "scratch-fast")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_padding_is_inert_in_any_precision(case, dtype):
    model = hf_gpt2_port.load(case.source, pad_vocab=50257, **case.options)
    assert case.error(model) < TOLERANCE
    assert padding_share(model.to(dtype), case.facts["vocab_size"]) < 1e-6


def test_padding_is_inert_where_real_logits_are_far_below_zero(tmp_path):
    model = gpt2()
    with torch.no_grad():
        scale, bias = model.transformer.ln_f.weight, model.transformer.ln_f.bias
        model.lm_head.weight -= 100 / scale / (bias / scale).sum()
    assert model(IDS).logits.max() < -90
    model.save_pretrained(tmp_path / "in")
    assert padding_share(hf_gpt2_port.load(tmp_path / "in", pad_vocab=128), 96) < 1e-6


@pytest.mark.parametrize("bias", [0.0, 1e-7])
def test_a_norm_with_no_bias_gets_mean_rows_that_are_suppressed(bias, tmp_path, out):
    state, options = bare_state("transformer-lm")
    state["ln_f.b"].fill_(bias)
    report = hf_gpt2_port.convert(saved(state, tmp_path / "w.pt"), out, pad_vocab=300, **options)
    model = AutoModelForCausalLM.from_pretrained(out)
    assert "not inert" in report.limits[0]
    assert model.generation_config.suppress_tokens == list(range(250, 300))
    assert torch.allclose(model.lm_head.weight[-1], state["wte.weight"].mean(0), atol=1e-6)
    assert hf_gpt2_port.load(tmp_path / "w.pt", **options).config.vocab_size == 250


@pytest.mark.parametrize("constant", [1e-4, 1e-3, 1e-2, -1e-2, 0.1, 1.0])
def test_a_norm_whose_biases_nearly_cancel_still_verifies(constant, tmp_path, out):
    state, options = bare_state("transformer-lm")
    state["ln_f.b"] += state["ln_f.g"] * (constant - (state["ln_f.b"] / state["ln_f.g"]).sum()) / 24
    report = hf_gpt2_port.convert(saved(state, tmp_path / "w.pt"), out, pad_vocab=275, **options)
    model = AutoModelForCausalLM.from_pretrained(out)
    assert (
        ("inert rows" in report.steps[-1])
        == (abs(constant) >= 1e-3)
        == (padding_share(model, 250) < 1e-6)
    )
    is_suppressed = model.generation_config.suppress_tokens == list(range(250, 275))
    assert is_suppressed == ("inert" in str(report.limits))
    assert is_suppressed or padding_share(model.bfloat16(), 250) < 1e-6
    assert hf_gpt2_port.convert(out, tmp_path / "again").verification["log_prob_error"] < 1e-4


def test_a_larger_vocabulary_is_never_cut_and_padding_can_be_declined(tmp_path):
    state, options = bare_state("transformer-lm")
    path = saved(state | {"wte.weight": torch.randn(50300, 24)}, tmp_path / "w.pt")
    assert hf_gpt2_port.load(path, **options).config.vocab_size == 50300
    assert (
        hf_gpt2_port.load(CASES["transformer-lm"].source, pad_vocab=False).config.vocab_size == 250
    )


def test_llmcs_own_padding_is_trimmed():
    assert hf_gpt2_port.load(CASES["llmc-fp32"].source).config.vocab_size == 50257
