import string

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import hf_gpt2_port
from hf_gpt2_port import convert
from tests.support.cases import CASES, refusal
from tests.support.models import IDS, gpt2
from tests.support.runs import CHARACTER_CASE

LETTERS = list(string.ascii_letters + string.digits + " .,:;!?-'\n")


def with_biases(tmp_path, tokens=LETTERS, rows=None, **config):
    """Returns a model whose final norm allows inert rows, its folder, and its options."""
    model = gpt2(vocab_size=rows or len(tokens), **config)
    model.transformer.ln_f.bias.data += 0.3
    model.save_pretrained(tmp_path / "source")
    return model, tmp_path / "source", {"tokenizer": tokens}


def assert_same_probabilities(model, folder):
    wanted = model(IDS).logits.log_softmax(-1)
    found = AutoModelForCausalLM.from_pretrained(folder)(IDS).logits.log_softmax(-1)
    assert torch.allclose(found[..., : wanted.shape[-1]], wanted, rtol=0, atol=2e-5)


@pytest.mark.parametrize("options", [{}, {"pad_vocab": 128}, {"end_token": True}], ids=str)
def test_it_is_there_by_default_where_nothing_else_changes(options, tmp_path, out):
    model, source, told = with_biases(tmp_path)
    assert convert(source, out, **told, **options).model["tied"]
    assert_same_probabilities(model, out)
    tokenizer, loaded = (
        AutoTokenizer.from_pretrained(out),
        AutoModelForCausalLM.from_pretrained(out),
    )
    assert (tokenizer.eos_token_id, tokenizer.pad_token_id) == (72, 73)
    assert loaded.generation_config.eos_token_id == loaded.config.eos_token_id == 72
    assert not {72, 73} & set(loaded.generation_config.suppress_tokens or ())
    batch = tokenizer(["ab<|endoftext|>", "c"], padding=True)["input_ids"]
    assert batch == [[0, 1, 72], [2, 73, 73]]
    assert torch.equal(loaded.transformer(IDS)[0], model.transformer(IDS)[0])
    with pytest.raises(Exception, match="not in the table"):
        tokenizer("é")
    hf_gpt2_port.verify(source, out, **told)


def test_a_text_that_spells_the_usual_name_keeps_its_ids(tmp_path, out):
    tokens = [*LETTERS, *"<|>"]
    _, source, told = with_biases(tmp_path, tokens)
    convert(source, out, **told)
    tokenizer, text = AutoTokenizer.from_pretrained(out), "a<|endoftext|><|pad|>"
    assert tokenizer(text, verbose=False)["input_ids"] == list(map(tokens.index, text))
    assert tokenizer("a" + tokenizer.eos_token)["input_ids"] == [0, 75]


@pytest.mark.parametrize("dtype", [None, "bfloat16"])
def test_without_biases_it_takes_the_flag_that_the_summary_names(dtype, out):
    source = CHARACTER_CASE.source
    report = convert(source, out)
    assert (report.model["vocab_size"], report.model["tied"]) == (72, True)
    assert "--end-token" in str(report)
    report = convert(source, out, end_token=True, overwrite=True, dtype=dtype)
    assert AutoTokenizer.from_pretrained(out).eos_token_id == 72
    assert (report.model["dtype"], report.model["tied"]) == (dtype or "float32", False)
    assert report.verification["padding_probability"] < 1e-7
    assert report.verification.get("cast_error", 0) < 0.2
    hf_gpt2_port.verify(source, out)
    if dtype is None:
        assert_same_probabilities(hf_gpt2_port.load(source), out)


def test_a_trainers_spare_rows_are_named_only_on_request(tmp_path, out):
    model, source, told = with_biases(tmp_path, rows=128)
    assert "--end-token" in str(convert(source, out, **told))
    convert(source, out, **told, end_token=True, overwrite=True)
    assert_same_probabilities(model, out)
    generation = AutoModelForCausalLM.from_pretrained(out).generation_config
    assert (generation.eos_token_id, generation.suppress_tokens) == (72, list(range(74, 128)))


@pytest.mark.parametrize(
    ("tokens", "options", "rows", "end"),
    [
        (LETTERS, {"end_token": False}, 72, None),
        (LETTERS, {"pad_vocab": False}, 72, None),
        ([*LETTERS, "<eos>"], {}, 73, "<eos>"),
        ([*LETTERS, "<pad>"], {}, 74, "<|endoftext|>"),
    ],
)
def test_only_what_is_missing_and_wanted_is_added(tokens, options, rows, end, tmp_path, out):
    _, source, told = with_biases(tmp_path, tokens)
    assert convert(source, out, **told, **options).model["vocab_size"] == rows
    assert AutoTokenizer.from_pretrained(out).eos_token == end


def test_the_tokens_survive_a_stay_in_nanogpt(tmp_path, out):
    model, source, told = with_biases(tmp_path, activation_function="gelu")
    convert(source, out, **told)
    hf_gpt2_port.export(out, tmp_path / "run", to="nanogpt")
    convert(tmp_path / "run", tmp_path / "back")
    assert_same_probabilities(model, tmp_path / "back")
    before, after = (AutoTokenizer.from_pretrained(f) for f in (out, tmp_path / "back"))
    assert (after.get_vocab(), after.special_tokens_map) == (
        before.get_vocab(),
        before.special_tokens_map,
    )


def test_a_live_module_gets_them_too(out):
    model = hf_gpt2_port.load(CHARACTER_CASE.source)
    report = convert(model, out, tokenizer=LETTERS, end_token=True)
    assert "module_log_prob_error" in report.verification
    assert_same_probabilities(model, out)


def test_the_flag_is_refused_where_it_cannot_apply(out):
    assert "character tokenizer" in refusal(CASES["mingpt"].source, out, end_token=True)
