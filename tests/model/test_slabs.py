"""Small models fit in one slab. With slabs of a few rows, they cross every boundary."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import hf_gpt2_port
from tests.support.cases import CASES, TOLERANCE, for_cases


@pytest.fixture(autouse=True)
def thin_slabs(monkeypatch):
    monkeypatch.setattr("hf_gpt2_port.model.tensors.SLAB_ROWS", 7)


@for_cases("transformer-lm", "transformer-lm-projected", "megatron-tp2-pp2", "openai-tf-sliced")
@pytest.mark.parametrize("added", [1, 6, 7, 8, 30])
def test_a_padded_folder_has_the_trainers_logits_and_suppresses_inert_rows_only_if_many(
    case, added, out
):
    rows = hf_gpt2_port.inspect(case.source, **case.options).model["vocab_size"]
    report = hf_gpt2_port.convert(case.source, out, pad_vocab=rows + added, **case.options)
    model = AutoModelForCausalLM.from_pretrained(out)
    assert case.error(model) < TOLERANCE
    assert report.verification["log_prob_error"] < TOLERANCE
    tokenless = model.config.vocab_size - report.tokenizer["tokens"] if report.tokenizer else added
    is_suppressed = rows in (model.generation_config.suppress_tokens or ())
    assert is_suppressed == (tokenless > model.config.vocab_size / 10)


def test_a_cast_and_padded_embedding_is_stored_whole(out):
    source = CASES["transformer-lm"].source
    hf_gpt2_port.convert(source, out, pad_vocab=300, dtype="bfloat16")
    stored = load_file(out / "model.safetensors")["transformer.wte.weight"]
    original = hf_gpt2_port.load(source, pad_vocab=False).transformer.wte.weight
    assert torch.equal(stored[:250], original.bfloat16())


@pytest.mark.parametrize("row", [0, 6, 7, 248, 249])
def test_verify_sees_the_smallest_change_in_any_row(row, out):
    source = CASES["transformer-lm"].source
    hf_gpt2_port.convert(source, out, pad_vocab=False)
    weights = {key: t.clone() for key, t in load_file(out / "model.safetensors").items()}
    weights["transformer.wte.weight"].view(torch.int32)[row, -1] ^= 1
    save_file(weights, out / "model.safetensors", {"format": "pt"})
    with pytest.raises(hf_gpt2_port.VerificationError, match=r"wte\.weight has other values"):
        hf_gpt2_port.verify(source, out)


@for_cases("transformer-lm", "scratch-fast", "megatron-tp2-pp2", "hf-flax")
def test_matrices_that_are_transposed_in_several_strips_give_the_trainers_logits(
    case, out, monkeypatch
):
    monkeypatch.setattr("hf_gpt2_port.plumbing.memory.STRIP", 5)
    hf_gpt2_port.convert(case.source, out, **case.options)
    assert case.error(AutoModelForCausalLM.from_pretrained(out)) < TOLERANCE
