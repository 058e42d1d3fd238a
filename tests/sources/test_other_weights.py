"""A second model, an adapter or another step is never passed over in silence."""

import json

import pytest
import torch
from huggingface_hub import save_torch_model
from safetensors.torch import save_file, save_model

import hf_gpt2_port
from tests.support.cases import CASES, contents, for_cases, refusal
from tests.support.models import IDS, bare_state, book_model, gpt2, saved


def prefixed(**states):
    return {f"{name}.{key}": t for name, state in states.items() for key, t in state.items()}


# How two models are saved, and the keys of the first and the second.
TWO_MODELS = {
    "side by side": (lambda a, b: {"model": a, "ema": b}, "model", "ema"),
    "unusual keys": (lambda a, b: {"student": a, "teacher": b}, "student", "teacher"),
    "nested": (lambda a, b: {"model": a, "ema": {"decay": 0.9, "copy": b}}, "model", "ema.copy"),
    "by prefix": (lambda a, b: {"state_dict": prefixed(net=a, ema_net=b)}, "net", "ema_net"),
    "one within the other": (lambda a, b: a | {"ema": b}, ".", "ema"),
}


@for_cases("nanogpt-char", "scratch-with-optimizer", "hf-trainer-lightning")
@pytest.mark.parametrize("layout", TWO_MODELS)
def test_two_models_in_one_file(case, layout, tmp_path, out):
    state, options = bare_state(case.name)
    state = {key.removeprefix("model."): tensor for key, tensor in state.items()}
    other = {key: t if "mask" in key else t + 0.1 for key, t in state.items()}
    arrange, *keys = TWO_MODELS[layout]
    for key, models in zip(keys, [(state, other), (other, state)], strict=True):
        path = saved(arrange(*models), tmp_path / "in" / "w.pt")
        message = refusal(path.parent, out, **options)
        assert f"{', '.join(keys)}." in message and "--weights" in message
        assert list(hf_gpt2_port.inspect(path, **options).needs) == ["--weights"]
        case.assert_loads_from(path, weights=key, **options)
    assert "no model under 'best'" in refusal(path, out, weights="best", **options)
    hf_gpt2_port.convert(path, out, weights=key, **options)
    assert hf_gpt2_port.verify(path, out).verification["log_prob_error"] < 1e-4


@pytest.mark.parametrize(
    "entry",
    [
        {"shadow_params": [torch.ones(2, 2)] * 8},
        {"h.0.lora_A": torch.ones(2, 2)},
        {"weight": torch.ones(2, 2)},
    ],
)
def test_any_trained_tensors_beside_the_model_are_asked_about(entry, tmp_path, out):
    state, options = bare_state("mingpt")
    path = saved({"model": state, "more": entry, "losses": torch.ones(9, 2)}, tmp_path / "w.pt")
    message = refusal(path, out, **options)
    assert "model, more" in message and "losses" not in message.replace(str(tmp_path), "")


@for_cases("hf-bin-2020", "nanogpt-bias")
@pytest.mark.parametrize(
    ("adapter", "passed"),
    [
        ("run/base", "run/base"),
        ("run", "run/base"),
        ("run/tuned", "run"),
        ("run/tuned", "run/base"),
        ("run/base/checkpoint-5", "run/base"),
    ],
)
def test_an_adapter_near_the_weights(case, adapter, passed, tmp_path, out):
    case.copy(tmp_path / "run" / "base")
    (tmp_path / adapter).mkdir(exist_ok=True)
    config = {"peft_type": "LORA", "base_model_name_or_path": "elsewhere/base/"}
    (tmp_path / adapter / "adapter_config.json").write_text(json.dumps(config))
    save_file(
        {"h.0.lora_A.weight": torch.ones(2, 2)}, tmp_path / adapter / "adapter_model.safetensors"
    )
    message = refusal(tmp_path / passed, out)
    assert "--adapter" in message and "--no-adapter" in message
    assert "adapter" in str(hf_gpt2_port.convert(tmp_path / passed, out, adapter=False).dropped)
    case.assert_loads_from(out)


def test_another_models_adapter_in_a_neighbouring_folder_is_no_evidence(tmp_path):
    source = CASES["hf-bin-2020"].copy(tmp_path / "gpt2")
    (tmp_path / "chat").mkdir()
    (tmp_path / "chat" / "adapter_config.json").write_text('{"base_model_name_or_path": "a/b"}')
    assert not hf_gpt2_port.inspect(source).needs


@pytest.mark.parametrize(
    ("name", "others"),
    [
        ("build-nanogpt", "log/model_05000.pt"),
        ("gpt2-simple", "checkpoint/run1/model-10.index"),
        ("megatron-tp2-pp2", None),
        ("transformer-lm", None),
        ("hf-bin-sharded", None),
    ],
)
def test_other_steps_of_the_run_are_named(name, others):
    notices = hf_gpt2_port.inspect(CASES[name].folder).notices
    assert [notice.partition(": ")[2] for notice in notices] == ([others] if others else [])


def test_a_newer_checkpoint_below_is_named_but_not_published(tmp_path, out):
    for folder in ("", "checkpoint-50", "checkpoint-500"):
        gpt2().save_pretrained(tmp_path / "in" / folder)
    saved({"state": {}}, tmp_path / "in" / "checkpoint-50" / "optimizer.pt")
    (notice,) = hf_gpt2_port.convert(tmp_path / "in", out).notices
    assert notice.endswith(": checkpoint-500/model.safetensors, checkpoint-50/model.safetensors")
    assert not any(b"checkpoint-500" in data for data in contents(out).values())


def test_many_samples_below_do_not_hide_the_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setattr("hf_gpt2_port.plumbing.limits.SEARCH_FILES", 20)
    source = CASES["hf-bin-2020"].copy(tmp_path / "in")
    (source / "samples").mkdir()
    for number in range(30):
        (source / "samples" / f"{number}.txt").touch()
    CASES["hf-bin-2020"].assert_loads_from(source)


@pytest.mark.parametrize("build", [gpt2, book_model])
@pytest.mark.parametrize("shard_size", [None, "10KB", "1GB"])
def test_tied_weights_that_were_stored_once(build, shard_size, tmp_path):
    model = build()
    if build is book_model:
        model.out_head.weight = model.tok_emb.weight
    if shard_size:
        save_torch_model(model, tmp_path, max_shard_size=shard_size)
    else:
        save_model(model, tmp_path / "model.safetensors")
    wanted = model(IDS) if build is book_model else model(IDS).logits
    assert torch.allclose(hf_gpt2_port.load(tmp_path, n_head=4)(IDS).logits, wanted, atol=1e-5)
