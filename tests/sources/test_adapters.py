"""An adapter meets the base that it was trained on, or is refused."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

import hf_gpt2_port
from tests.support.cases import CASES, contents, edit_json, refusal
from tests.support.models import IDS, book_model, gpt2, saved

CASE = CASES["peft-lora"]
WEIGHTS = "adapter_model.safetensors"


@pytest.fixture
def adapter(tmp_path):
    return CASE.copy(tmp_path / "in")


def configured(adapter, **changes):
    edit_json(adapter / "adapter_config.json", **changes)
    return adapter


@pytest.mark.parametrize("spelling", ["", WEIGHTS, "adapter_config.json"])
def test_any_spelling_of_an_adapter(spelling):
    CASE.assert_loads_from(CASE.source / spelling)
    CASE.assert_loads_from(CASE.folder / "base", adapter=CASE.source / spelling)


def test_an_adapter_under_another_name_or_in_an_archive(adapter, tmp_path):
    saved(load_file(adapter / WEIGHTS), adapter / "renamed.pt")
    CASE.assert_loads_from(adapter / "renamed.pt")
    CASE.assert_loads_from(shutil.make_archive(tmp_path / "in" / "tuned", "zip", adapter))


def test_an_archive_of_both_is_asked_about_in_a_way_that_can_be_followed(tmp_path, out):
    archive = shutil.make_archive(tmp_path / "both", "zip", CASE.folder)
    assert f"--adapter {archive}." in refusal(archive, out)
    CASE.assert_loads_from(archive, adapter=archive)


def test_the_latest_adapter_of_a_run_wins(adapter, tmp_path):
    run = tmp_path / "in" / "run"
    for step in (900, 1000):
        shutil.copytree(adapter, run / f"checkpoint-{step}")
    configured(run / "checkpoint-900", lora_alpha=1)
    CASE.assert_loads_from(run)


@pytest.mark.parametrize("format", ["openai-tf", "nanogpt", "scratch", "llmc"])
@pytest.mark.xdist_group("tensorflow")
def test_an_adapter_applies_to_a_base_in_any_format(format, tmp_path):
    hf_gpt2_port.export(CASE.folder / "base", tmp_path / "base", to=format, adapter=False)
    CASE.assert_loads_from(tmp_path / "base", adapter=CASE.source)


def test_an_adapter_applies_to_a_live_module_and_leaves_it_alone():
    base = hf_gpt2_port.load(CASE.folder / "base", adapter=False)
    CASE.assert_loads_from(base, adapter=CASE.source)
    assert CASE.error(base) > 0.1


def test_an_adapter_with_the_names_of_the_bases_own_trainer(tmp_path):
    model, factors = book_model(), {}
    base = saved(model.state_dict(), tmp_path / "base.pth")
    for name in ("trf_blocks.1.att.W_value", "trf_blocks.0.att.out_proj", "out_head"):
        weight = model.get_submodule(name).weight.data
        down, up = torch.randn(2, weight.shape[1]) / 4, torch.randn(len(weight), 2) / 4
        factors |= {f"{name}.lora_A.weight": down, f"{name}.lora_B.weight": up}
        weight += 0.5 * up @ down
    options = {"adapter": saved(factors, tmp_path / "lora.pt"), "lora_scale": 0.5, "n_head": 4}
    assert torch.allclose(hf_gpt2_port.load(base, **options)(IDS).logits, model(IDS), atol=1e-5)


def test_loralibs_adapter_alone_goes_on_a_base(tmp_path, out):
    case = CASES["loralib-nlg"]
    state = torch.load(case.source)["model_state_dict"]
    base = saved({k: t for k, t in state.items() if "lora_" not in k}, tmp_path / "base.pt")
    alone = saved({k: t for k, t in state.items() if "lora_" in k}, tmp_path / "lora.pt")
    case.assert_loads_from(base, adapter=alone)
    assert "--lora-scale" in refusal(base, out, adapter=alone, n_head=4)
    assert "-i BASE --adapter" in refusal(case.folder / "e2e" / "model.10.pt", out)


def test_a_base_on_the_hub_is_fetched_and_named(adapter, hub, out):
    hub.put("account/base", contents(adapter.parent / "base"))
    hub.put("account/tuned", contents(configured(adapter, base_model_name_or_path="account/base")))
    for source in (adapter, "hf:account/tuned"):
        report = hf_gpt2_port.convert(source, out, overwrite=True)
        assert "from the Hub: hf:account/base" in str(report.notices)
        CASE.assert_loads_from(out)
    CASE.assert_loads_from(CASE.folder / "base", adapter="hf:account/tuned")


@pytest.mark.parametrize(
    "name", ["gone", "./a/b", "/content/gpt2", "C:\\m\\gpt2", "base/gone", None]
)
def test_a_base_that_is_no_hub_id_never_becomes_a_request(name, adapter, hub, out):
    assert "-i BASE --adapter" in refusal(configured(adapter, base_model_name_or_path=name), out)
    assert not hub.requests


def test_a_base_that_is_not_on_the_hub_after_all(adapter, hub, out):
    message = refusal(configured(adapter, base_model_name_or_path="models/mine"), out)
    assert "404" in message and "-i BASE --adapter" in message


def test_an_adapter_cannot_reach_a_model_outside_its_project(tmp_path, hub, out, monkeypatch):
    adapter = CASE.copy(tmp_path / "a/b/c/d")
    private = shutil.move(adapter.parent / "base", tmp_path / "private")
    monkeypatch.chdir(adapter)
    for name in (str(private), "../../../../../private"):
        assert "-i BASE" in refusal(configured(adapter, base_model_name_or_path=name), out)
    monkeypatch.chdir(tmp_path)
    CASE.assert_loads_from(configured(adapter, base_model_name_or_path="private"))
    hub.put("account/nosy", contents(adapter))
    assert "-i BASE" in refusal("hf:account/nosy", out)


@pytest.mark.parametrize(
    "switch",
    [
        {"use_dora": True},
        {"lora_bias": True},
        {"layer_replication": [[0, 2], [0, 2]]},
        {"trainable_token_indices": [1]},
        {"alora_invocation_tokens": [5]},
        {"init_lora_weights": "pissa"},
        {"peft_type": "IA3"},
        {"task_type": "TOKEN_CLS"},
        {"use_something_new": True},
        {"lora_alpha": "many"},
        {"alpha_pattern": {"(a+)+": 1}},
    ],
    ids=str,
)
def test_a_switch_that_we_do_not_fold_is_refused_by_name(switch, adapter, out):
    assert next(iter(switch)) in refusal(configured(adapter, **switch), out)


def test_a_new_switch_passes_if_it_is_off_or_waived(adapter):
    CASE.assert_loads_from(configured(adapter, use_new=False, new_config=None))
    CASE.assert_loads_from(configured(adapter, use_new=True), ignore_setting="use_new")


def test_an_adapter_of_another_model_or_run(adapter, tmp_path, out):
    for sizes, said in (
        ({"n_embd": 16}, "16 inputs"),
        ({"n_layer": 3}, "has 3"),
        ({"n_layer": 1}, "h.1"),
    ):
        gpt2(**{"n_embd": 32} | sizes).save_pretrained(tmp_path / "other")
        assert said in refusal(tmp_path / "other", out, adapter=adapter)
    assert "records 4" in refusal(adapter, out, lora_scale=2)
    assert "the rank 8" in refusal(configured(adapter, r=8), out)


def test_an_adapter_that_was_saved_without_its_values(adapter, out):
    tensors = {key: torch.empty(0) for key in load_file(adapter / WEIGHTS)}
    for state, said in ((tensors, "an empty one"), ({}, "no LoRA matrices")):
        save_file(state, adapter / WEIGHTS)
        assert said in refusal(adapter, out)
    (adapter / WEIGHTS).unlink()
    assert WEIGHTS in refusal(adapter, out)


def test_the_tokenizer_beside_an_adapter_comes_before_its_bases(adapter, out):
    tokenizer = AutoTokenizer.from_pretrained(adapter.parent / "base", padding_side="left")
    tokenizer.save_pretrained(adapter)
    hf_gpt2_port.convert(adapter, out)
    assert AutoTokenizer.from_pretrained(out).padding_side == "left"


def test_no_adapter_is_applied_twice_or_chosen_by_chance(tmp_path, out):
    case = CASES["peft-state-dict"]
    assert "of its own" in refusal(case.source, out, adapter=CASE.source, **case.options)
    assert "an adapter itself" in refusal(CASE.source, out, adapter=CASE.source)
    state = torch.load(case.source)
    second = {k.replace("default", "chat"): t for k, t in state.items() if "lora_" in k}
    assert "chat, default" in refusal(saved(state | second, tmp_path / "w.pt"), out, **case.options)


def test_a_whole_state_dict_takes_its_scale_from_a_config_beside_it(tmp_path):
    source = CASES["peft-state-dict"].copy(tmp_path / "in")
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 32}
    source.with_name("adapter_config.json").write_text(json.dumps(config))
    CASES["peft-state-dict"].assert_loads_from(source, lora_scale=None)
