import json
import pickle
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

import hf_gpt2_port
from hf_gpt2_port import GPTModel, PortError
from hf_gpt2_port.formats import openai_tf
from hf_gpt2_port.formats.karpathy import nanogpt
from hf_gpt2_port.formats.registry import format_names, named
from tests.support.cases import CASES, TOLERANCE, contents, for_cases
from tests.support.models import gpt2, trusted_load

EXPORT_TARGETS = format_names(for_export=True)
needs_tensorflow = pytest.mark.xdist_group("tensorflow")
for_targets = pytest.mark.parametrize(
    "target",
    [pytest.param(t, marks=[needs_tensorflow] * (t == "openai-tf")) for t in EXPORT_TARGETS],
)


def bits(folder):
    return {
        k: (t.dtype, t.shape, t.flatten().view(torch.uint8).tolist())
        for k, t in load_file(folder / "model.safetensors").items()
    }


@for_targets
@settings(derandomize=True, deadline=None, max_examples=12, database=None)
@given(data=st.data())
def test_import_after_export_gives_the_same_bits(target, data):
    heads, size, layers = (data.draw(st.integers(1, limit)) for limit in (3, 5, 12))
    sizes = {"n_head": heads, "n_embd": heads * size, "n_layer": layers}
    sizes |= {
        "vocab_size": data.draw(st.integers(2, 260)),
        "n_positions": data.draw(st.integers(1, 20)),
    }
    tied = data.draw(st.booleans()) if named(target).export.holds_own_head else True
    model = gpt2(**sizes, tie_word_embeddings=tied).to(
        data.draw(st.sampled_from(named(target).export.dtypes))
    )
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model.save_pretrained(folder / "first")
        hf_gpt2_port.export(folder / "first", folder / "exported", to=target)
        report = hf_gpt2_port.convert(folder / "exported", folder / "second")
        assert bits(folder / "second") == bits(folder / "first")
    assert (report.format, report.model["n_head"]) == (target, heads)


@for_cases("llmc-fp32", "llmc-bf16")
def test_llmcs_file_comes_back_byte_for_byte(case, tmp_path, out):
    hf_gpt2_port.convert(case.source, out)
    hf_gpt2_port.export(out, tmp_path / "back", to="llmc")
    hf_gpt2_port.export(out, tmp_path / "back.bin", to="llmc")
    assert (
        (tmp_path / "back" / "model.bin").read_bytes()
        == (tmp_path / "back.bin").read_bytes()
        == case.source.read_bytes()
    )
    with pytest.raises(PortError, match="already exists"):
        hf_gpt2_port.export(out, tmp_path / "back.bin", to="llmc", overwrite=True)


@needs_tensorflow
def test_openais_files_come_back(out):
    case = CASES["openai-tf"]
    hf_gpt2_port.export(case.source, out, to="openai-tf")
    ours = contents(out)
    for name, theirs in contents(case.folder).items():
        assert (
            json.loads(ours[name]) == json.loads(theirs) if "json" in name else ours[name] == theirs
        )


def test_nanogpts_own_entries_come_back(out):
    case = CASES["nanogpt-char"]
    report = hf_gpt2_port.export(case.source, out, to="nanogpt")
    ours, theirs = trusted_load(out / "ckpt.pt"), trusted_load(case.source)
    assert ours["model_args"] == theirs["model_args"]
    assert {f"_orig_mod.{k}": t.tolist() for k, t in ours["model"].items()} == {
        k: t.tolist() for k, t in theirs["model"].items()
    }
    assert [g["params"] for g in ours["optimizer"]["param_groups"]] == [
        g["params"] for g in theirs["optimizer"]["param_groups"]
    ]
    tables = [
        pickle.loads(p.read_bytes())
        for p in (out / "meta.pkl", case.folder / "data/shakespeare_char/meta.pkl")
    ]
    assert tables[0] == tables[1] and "meta.pkl" in report.usage


@for_cases(
    "transformer-lm", "transformer-lm-projected", "mingpt", "scratch-lora", "scratch-with-optimizer"
)
def test_the_summarys_lines_load_a_scratch_export(case, out):
    names = {"GPTModel": GPTModel, "torch": torch}
    exec(hf_gpt2_port.export(case.source, out, to="scratch", **case.options).usage, names)
    assert case.logits_error(names["model"].eval()(case.expected["input_ids"])) < TOLERANCE


@for_targets
def test_a_tokenizer_that_the_trainer_cannot_read_is_kept(target, out, tmp_path):
    report = hf_gpt2_port.export(CASES["transformer-lm"].source, out, to=target)
    assert "tokenizer.json" in str(report.limits)
    assert hf_gpt2_port.convert(out, tmp_path / "back").tokenizer["tokens"] == 250


@pytest.mark.parametrize(
    ("target", "config", "said"),
    [
        *(
            (t, {"tie_word_embeddings": False}, "not tied")
            for t in ("openai-tf", "nanogpt", "llmc")
        ),
        *((t, {"n_inner": 24}, "MLP of width 24") for t in EXPORT_TARGETS),
        *((t, {"activation_function": "relu"}, "relu") for t in EXPORT_TARGETS),
        ("scratch", {"layer_norm_epsilon": 1e-6}, "epsilon"),
        ("nanogpt", {"scale_attn_weights": False}, "attention scale"),
    ],
)
@needs_tensorflow
def test_what_a_target_cannot_hold_is_refused(target, config, said, tmp_path, out):
    gpt2(**config).save_pretrained(tmp_path / "in")
    with pytest.raises(PortError, match=said):
        hf_gpt2_port.export(tmp_path / "in", out, to=target)
    assert not out.exists()


@needs_tensorflow
def test_a_dtype_is_refused_until_a_cast_is_asked_for(out):
    source = CASES["openai-tf-half"].source
    for target in ("llmc", "openai-tf"):
        with pytest.raises(PortError, match=r"has float16.*dtype="):
            hf_gpt2_port.export(source, out, to=target)
    assert (
        hf_gpt2_port.export(source, out, to="llmc", dtype="float32").verification["cast_error"] == 0
    )


def test_the_other_gelu_form_is_stated_with_its_effect(out):
    report = hf_gpt2_port.export(CASES["openai-tf-sharded"].source, out, to="nanogpt")
    assert 1e-5 < report.verification["gelu_error"] < 1e-2
    assert "tanh GELU, but nanogpt computes the erf" in str(report.limits)


@pytest.mark.parametrize(
    ("name", "target", "theirs"),
    [("llmc-v1", "nanogpt", "gelu"), ("nanogpt-bias", "scratch", "gelu_new")],
)
def test_the_gelu_form_comes_back_unless_the_trainer_has_saved_since(name, target, theirs, out):
    case = CASES[name]
    hf_gpt2_port.export(case.source, out, to=target)
    case.assert_loads_from(out)
    path = out / named(target).export.file_name
    torch.save(torch.load(path), path)
    assert hf_gpt2_port.load(out).config.activation_function == theirs


def test_an_export_that_reads_back_wrong_is_not_kept(out, monkeypatch):
    def doubled(saved, path):
        torch.save(saved | {"model": {k: 2 * t.load() for k, t in saved["model"].items()}}, path)

    monkeypatch.setattr(nanogpt, "save_torch", doubled)
    with pytest.raises(hf_gpt2_port.VerificationError, match="did not read back"):
        hf_gpt2_port.export(CASES["nanogpt-bias"].source, out, to="nanogpt")
    assert not out.exists()


def test_without_tensorflow_the_error_gives_the_install_command(out, monkeypatch):
    monkeypatch.setattr(openai_tf, "find_spec", lambda name: None)
    with pytest.raises(PortError, match=r"pip install '\.\[tensorflow\]'"):
        hf_gpt2_port.export(CASES["openai-tf"].source, out, to="openai-tf")


@pytest.mark.parametrize("is_fused", [True, False])
def test_nanogpt_resumes_with_its_optimizer_and_a_gradient_scaler(is_fused, out):
    """As train.py does it: fused on a GPU, and with the scaler that float16 needs there."""
    hf_gpt2_port.export(CASES["nanogpt-char"].source, out, to="nanogpt")
    run = trusted_load(out / "ckpt.pt")
    weights = [t.requires_grad_() for k, t in run["model"].items() if k != "lm_head.weight"]
    groups = [
        {"params": [w for w in weights if (w.ndim >= 2) == decays]} for decays in (True, False)
    ]
    optimizer = torch.optim.AdamW(groups, fused=is_fused or None)
    optimizer.load_state_dict(run["optimizer"])
    scaler, before = torch.amp.GradScaler("cpu"), weights[0].clone()
    scaler.scale(sum(w.sum() for w in weights)).backward()
    scaler.unscale_(optimizer)
    scaler.step(optimizer)
    assert torch.allclose(weights[0], before * (1 - 6e-5) - 6e-4)
