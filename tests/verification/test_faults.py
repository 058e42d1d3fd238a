"""Verification can fail, and names what is wrong."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import hf_gpt2_port
from hf_gpt2_port import VerificationError
from hf_gpt2_port.hf_folder import saving
from hf_gpt2_port.hf_folder.configs import model_entries
from hf_gpt2_port.model import reference
from tests.support.cases import CASES, edit_json, refusal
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
    "asks for the attention org/kernel": edit_config(attn_implementation="org/kernel"),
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
