"""Verification can fail, and names what is wrong."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

import hf_gpt2_port
from hf_gpt2_port import VerificationError
from hf_gpt2_port.hf_folder import saving
from hf_gpt2_port.hf_folder.configs import model_entries
from hf_gpt2_port.model import reference
from hf_gpt2_port.model.checkpoint import Checkpoint, Draft
from hf_gpt2_port.model.tensors import LazyTensor
from hf_gpt2_port.model.vocabulary import Example, replace_stage
from hf_gpt2_port.tokenization.characters import character_table
from hf_gpt2_port.verification.exported import require_same
from hf_gpt2_port.verification.tokenizer import DECOMPOSED, compare_tokenizer
from tests.support.cases import CASES, edit_json, refusal
from tests.support.hand_written import HandWritten
from tests.support.models import bare_state, gpt2

PROJECTED = CASES["transformer-lm-projected"]  # padded, with an untied head and a tokenizer


def edit_weights(change):
    def edit(folder):
        weights = {k: t.clone() for k, t in load_file(folder / "model.safetensors").items()}
        change(weights)
        save_file(
            {k: t.contiguous() for k, t in weights.items()},
            folder / "model.safetensors",
            {"format": "pt"},
        )

    return edit


def edit_config(file="config.json", **changes):
    return lambda folder: edit_json(folder / file, **changes)


def transpose(weights):
    weights["transformer.h.1.attn.c_proj.weight"] = weights["transformer.h.1.attn.c_proj.weight"].T


def swap_blocks(weights):
    for name in [name for name in weights if ".h.0." in name]:
        other = name.replace(".h.0.", ".h.1.")
        weights[name], weights[other] = weights[other], weights[name]


def swap_norms(weights):
    first, second = (f"transformer.h.0.ln_{n}.bias" for n in (1, 2))
    weights[first], weights[second] = weights[second], weights[first]


def flip_last_bit(weights):
    weights["transformer.wpe.weight"].view(torch.int32)[-1, -1] ^= 1


def drop_head(folder):
    edit_weights(lambda weights: weights.pop("lm_head.weight"))(folder)
    edit_json(folder / "config.json", tie_word_embeddings=True)


def swap_tokens(folder):
    spec = json.loads((folder / "tokenizer.json").read_text())
    vocab = spec["model"]["vocab"]
    first, second = list(vocab)[200:202]
    vocab[first], vocab[second] = vocab[second], vocab[first]
    (folder / "tokenizer.json").write_text(json.dumps(spec))


FAULTS = {
    "attn.c_proj.weight is the transpose of what it should be in block 1": edit_weights(transpose),
    "holds the values of block 1": edit_weights(swap_blocks),
    "ln_1.bias holds the values of h.0.ln_2.bias": edit_weights(swap_norms),
    "wpe.weight has other values": edit_weights(flip_last_bit),
    "ln_f.bias has NaN": edit_weights(
        lambda weights: weights["transformer.ln_f.bias"].fill_(torch.nan)
    ),
    "the head count, n_head, is 2 in config.json, but 4": edit_config(n_head=2),
    "the activation is gelu in config.json, but gelu_new": edit_config(activation_function="gelu"),
    "scale_attn_weights is False": edit_config(scale_attn_weights=False),
    "lm_head.weight is missing: the checkpoint's head is not tied": drop_head,
    "config.json ties the head": edit_config(tie_word_embeddings=True),
    "the tokenizer is not the checkpoint's": swap_tokens,
    "the tokenizer is not the checkpoint's (sp.model)": lambda folder: shutil.copy(
        CASES["hf-flax"].folder / "tokenizer.json", folder
    ),
    "there is no tokenizer": lambda folder: (folder / "tokenizer.json").unlink(),
    "eos_token_id is 2 in the tokenizer, but 7": edit_config(
        "generation_config.json", eos_token_id=7
    ),
    "config.json says bfloat16, so a plain from_pretrained rounds": edit_config(dtype="bfloat16"),
    "asks for the attention org/kernel": edit_config(_attn_implementation="org/kernel"),
    "asks for the attention flash_attention_2": edit_config(
        attn_implementation="flash_attention_2"
    ),
    "config.json turns is_causal off": edit_config(is_causal=False),
    "is not in the checkpoint": edit_weights(lambda weights: weights.update(x=torch.ones(1))),
    "config.json sets auto_map": edit_config(auto_map={"AutoModel": "code.Model"}),
}


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    out = tmp_path_factory.mktemp("converted") / "out"
    hf_gpt2_port.convert(PROJECTED.source, out, pad_vocab=1000)
    return out


def problems(source, folder, **options):
    with pytest.raises(VerificationError) as caught:
        hf_gpt2_port.verify(source, folder, **options)
    return "\n".join(caught.value.problems)


@pytest.mark.parametrize("said", FAULTS)
def test_verify_names_the_fault(said, converted, out):
    FAULTS[said](shutil.copytree(converted, out))
    assert said in problems(PROJECTED.source, out)


@pytest.mark.parametrize("said", FAULTS)
def test_convert_names_the_fault_and_leaves_no_output(said, out, monkeypatch):
    save = saving.save_folder

    def save_wrongly(checkpoint, folder, size):
        save(checkpoint, folder, size)
        FAULTS[said](folder)

    monkeypatch.setattr(saving, "save_folder", save_wrongly)
    assert said in refusal(PROJECTED.source, out, pad_vocab=1000)


def test_zero_padding_is_caught(converted, out):
    edit_weights(lambda weights: weights["lm_head.weight"][400:].zero_())(
        shutil.copytree(converted, out)
    )
    assert "the padding (600 rows of zeros) takes up to" in problems(PROJECTED.source, out)


def test_suppressing_zero_padding_does_not_make_it_right(converted, out):
    edit_weights(lambda weights: weights["lm_head.weight"][400:].zero_())(
        shutil.copytree(converted, out)
    )
    edit_json(out / "generation_config.json", suppress_tokens=list(range(400, 1000)))
    assert "the padding" in problems(PROJECTED.source, out)


def test_what_another_tool_left_out_is_noted_and_is_no_mismatch(out):
    model = hf_gpt2_port.load(PROJECTED.source, pad_vocab=False)
    model.config.eos_token_id = 50256
    model.save_pretrained(out)
    notes = str(hf_gpt2_port.verify(PROJECTED.source, out).limits)
    assert "there is no tokenizer" in notes and "outside the vocabulary" in notes


def test_outputs_that_differ_are_caught_though_the_tensors_agree(out, monkeypatch):
    monkeypatch.setitem(reference.ACTIVATIONS, "gelu_new", torch.relu)
    assert "differ from the reference pass" in refusal(PROJECTED.source, out)


def test_the_usual_scripts_output_is_diagnosed(out):
    state, _ = bare_state("transformer-lm")
    renamed = {}
    for key, tensor in state.items():
        name = key.replace("blocks.", "h.").replace(".g", ".weight") + "ias" * key.endswith(".b")
        renamed[name] = (
            tensor.T
            if key.endswith(("c_attn.weight", "c_fc.weight", "mlp.c_proj.weight"))
            else tensor
        )
    renamed["wte.weight"] = torch.nn.functional.pad(state["wte.weight"], (0, 0, 0, 50257 - 250))
    model = gpt2(vocab_size=50257, n_positions=32, n_embd=24).transformer
    model.load_state_dict(renamed)
    model.save_pretrained(out)
    assert problems(CASES["transformer-lm"].source, out).splitlines() == [
        "attn.c_proj.weight is the transpose of what it should be in every block",
        "the padding (50,007 rows of zeros) takes up to 99.1% of the probability",
        "there is no tokenizer, though the checkpoint has sp.model",
    ]


def test_a_right_folder_from_another_tool_passes(out):
    model = hf_gpt2_port.load(CASES["nanogpt-bias"].source)
    model.config.update(
        {"tie_word_embeddings": False, "resid_pdrop": 0.3, "activation_function": "gelu_python"}
    )
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    model.bfloat16().save_pretrained(out, max_shard_size=5000)
    assert hf_gpt2_port.verify(CASES["nanogpt-bias"].source, out).model["dtype"] == "bfloat16"


def test_an_unrecorded_head_count_is_not_taken_from_the_config_on_trial(out):
    case = CASES["scratch-fast"]
    hf_gpt2_port.convert(case.source, out, n_head=4)
    edit_json(out / "config.json", n_head=2)
    assert "n_head, is 2" in problems(case.source, out)
    (out / "conversion.json").unlink()
    with pytest.raises(hf_gpt2_port.MissingSettingError):
        hf_gpt2_port.verify(case.source, out)


def test_any_setting_that_we_write_is_compared(converted, monkeypatch):
    def with_one_more(checkpoint):
        return model_entries(checkpoint) | {"reorder_and_upcast_attn": True}

    monkeypatch.setattr("hf_gpt2_port.verification.settings.model_entries", with_one_more)
    assert "reorder_and_upcast_attn is False in config.json" in problems(
        PROJECTED.source, converted
    )


@pytest.mark.parametrize(
    "setting",
    [
        {"layer_norm_epsilon": 1.0001e-5},
        {"add_cross_attention": True},
        {"quantization_config": {"bits": 4}},
        {"transformers_weights": "other.safetensors"},
    ],
    ids=str,
)
def test_a_setting_whose_effect_no_output_would_show(setting, converted, out):
    edit_json(shutil.copytree(converted, out) / "config.json", **setting)
    assert next(iter(setting)) in problems(PROJECTED.source, out)


@pytest.mark.parametrize("factor", [1, 2])
def test_a_tied_head_that_is_saved_twice_must_be_the_embedding(factor, out):
    source = CASES["nanogpt-bias"].source
    hf_gpt2_port.convert(source, out)
    edit_weights(lambda w: w.update({"lm_head.weight": factor * w["transformer.wte.weight"]}))(out)
    if factor == 1:
        assert hf_gpt2_port.verify(source, out).model["tied"]
    else:
        assert "lm_head.weight has other values" in problems(source, out)


def test_a_tokenizer_with_more_tokens_than_rows(converted, out):
    tokenizer = AutoTokenizer.from_pretrained(shutil.copytree(converted, out))
    tokenizer.add_tokens(["<one more>"])
    tokenizer.save_pretrained(out)
    assert "1,001 tokens for 1,000 rows" in problems(PROJECTED.source, out)


def test_verify_tries_every_token(tmp_path, out):
    characters = [chr(0x4E00 + number) for number in range(3000)]
    state = gpt2(vocab_size=3000).state_dict()
    hf_gpt2_port.convert(state, out, n_head=4, tokenizer=characters, end_token=False)
    spec = json.loads((out / "tokenizer.json").read_text(encoding="utf-8"))
    spec["model"]["vocab"] |= {characters[1001]: 1003, characters[1003]: 1001}
    (out / "tokenizer.json").write_text(json.dumps(spec))
    assert "not the checkpoint's" in problems(state, out, n_head=4, tokenizer=characters)


def test_a_tokenizer_that_differs_only_on_decomposed_text(out, monkeypatch):
    def only_there(vocabulary, tokenizer, examples, length):
        return ["it differs"] * any(each.text == DECOMPOSED[0] for each in examples)

    hf_gpt2_port.convert(PROJECTED.source, out, pad_vocab=False)
    monkeypatch.setattr("hf_gpt2_port.verification.folder.compare_tokenizer", only_there)
    assert "on decomposed text" in str(hf_gpt2_port.verify(PROJECTED.source, out).limits)
    assert "it differs" in refusal(PROJECTED.source, out, pad_vocab=False, overwrite=True)


def test_the_same_tokens_in_another_order_are_no_tie_outside_a_unigram_model():
    vocabulary = character_table("a table", {"a": 0, "b": 1}, where="a table")
    vocabulary = replace(vocabulary, spec={**vocabulary.spec, "decoder": replace_stage("b", "a")})
    swapped = Example("ab", [0, 1], None)
    assert compare_tokenizer(vocabulary, lambda *_, **__: {"input_ids": [1, 0]}, [swapped], None)


def test_a_folder_that_decodes_otherwise_than_the_users_code(out, monkeypatch):
    own, save = HandWritten(), saving.save_folder

    def save_without_decoder(checkpoint, folder, size):
        save(checkpoint, folder, size)
        edit_json(folder / "tokenizer.json", decoder=None)

    monkeypatch.setattr(saving, "save_folder", save_without_decoder)
    assert "the tokenizer decodes" in refusal(gpt2(vocab_size=len(own)), out, tokenizer=own)


def test_padding_that_takes_a_little_probability(converted, out):
    def less_inert(weights):  # one row keeps an eighth of its distance from the mean
        head = weights["lm_head.weight"]
        head[400] = head[:400].mean(0) + (head[400] - head[:400].mean(0)) / 8

    edit_weights(less_inert)(shutil.copytree(converted, out))
    share = float(problems(PROJECTED.source, out).split("takes up to ")[1].split("%")[0])
    assert 1e-4 < share < 1


def test_mean_rows_as_padding_must_be_suppressed(tmp_path, out):
    state, options = bare_state("transformer-lm")
    state["ln_f.b"].zero_()
    hf_gpt2_port.convert(state, out, pad_vocab=300, **options)
    edit_json(out / "generation_config.json", suppress_tokens=list(range(250, 299)))
    assert "the padding" in problems(state, out, **options)


def test_an_export_that_reads_back_with_another_head_count():
    tensors = {n: LazyTensor.of(t) for n, t in gpt2().transformer.state_dict().items()}
    checkpoint = Checkpoint(origin="a", tensors=tensors, n_head=4)
    with pytest.raises(VerificationError, match="the head count is 2, not 4"):
        require_same(checkpoint, Draft(origin="b", tensors=checkpoint.tensors, n_head=2))
