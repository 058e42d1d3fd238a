"""Each recorded setting is honoured, is known to be harmless, or stops the conversion."""

import argparse
import json

import pytest
import torch
from safetensors.torch import save_model
from transformers import AutoModelForCausalLM

import hf_gpt2_port
from tests.support.cases import CASES, edit_json, refusal
from tests.support.models import (
    BOOK_CONFIG,
    IDS,
    bare_state,
    book_model,
    class_that_vanishes,
    gpt2,
    saved,
    trusted_load,
)


def in_torch_file(name, file, entry):
    def write(folder, extra):
        source = CASES[name].copy(folder)
        with torch.serialization.safe_globals([argparse.Namespace]):
            tree = trusted_load(folder / file)
        values = tree.get(entry, {})
        is_dict = isinstance(values, dict)
        tree[entry] = values | extra if is_dict else argparse.Namespace(**vars(values) | extra)
        saved(tree, folder / file)
        return source

    return write


def in_json(name, file, section=None):
    def write(folder, extra):
        source = CASES[name].copy(folder)
        values = json.loads((folder / file).read_text())
        edit_json(folder / file, **{section: values[section] | extra} if section else extra)
        return source

    return write


def in_book_file(entry, base=BOOK_CONFIG):
    def write(folder, extra):
        tree = {"model": book_model().state_dict(), "cfg": BOOK_CONFIG, entry: base | extra}
        return saved(tree, folder / "model.pth")

    return write


def in_whole_module(folder, extra):
    return saved(book_model(**extra), folder / "model.pth")


def beside_safetensors(folder, extra):
    """As PyTorchModelHubMixin saves a model."""
    folder.mkdir()
    save_model(book_model(), folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(BOOK_CONFIG | extra))
    return folder


def loose_in_the_file(folder, extra):
    return saved({"model": book_model().state_dict(), "cfg": BOOK_CONFIG, **extra}, folder / "m.pt")


MODELS_OWN = {
    "nanogpt": in_torch_file("nanogpt-bias", "ckpt.pt", "model_args"),
    "build-nanogpt": in_torch_file("build-nanogpt", "log/model_10000.pt", "config"),
    "book": in_book_file("cfg"),
    "book, under another name": in_book_file("model_config"),
    "book, whole": in_whole_module,
    "book, config.json": beside_safetensors,
    "mingpt": in_json("mingpt", "config.json", "model"),
    "transformer-lm": in_json("transformer-lm", "params.json", "hparams"),
    "openai-tf": in_json("openai-tf-half", "hparams.json"),
    "keras-hub": in_json("keras-hub", "config.json", "config"),
    "transformers": in_json("hf-bin-2020", "config.json"),
    "transformers-flax": in_json("hf-flax", "config.json"),
}
TRAINING = {
    "nanogpt": in_torch_file("nanogpt-bias", "ckpt.pt", "config"),
    "megatron": in_torch_file(
        "megatron-v2", "checkpoints/iter_0000100/mp_rank_00/model_optim_rng.pt", "args"
    ),
    "lightning": in_torch_file("hf-trainer-lightning", "epoch=0-step=500.ckpt", "hyper_parameters"),
    "mingpt": in_json("mingpt", "config.json", "trainer"),
    "transformer-lm": in_json("transformer-lm", "params.json"),
    "book": in_book_file("args", {"lr": 0.1}),
    "book, loose": loose_in_the_file,
}


@pytest.mark.parametrize("place", MODELS_OWN)
@pytest.mark.parametrize("value", [True, False, None, 1.0])
def test_an_unknown_key_among_the_models_own_stops_it_whatever_its_value(
    place, value, tmp_path, out
):
    source = MODELS_OWN[place](tmp_path / "in", {"frobnicate": value, "gain": 2})
    message = refusal(source, out)
    assert all(part in message for part in (f"frobnicate={value}", "gain=2", "--ignore-setting"))
    assert message.index("--model") < message.index("--ignore-setting")
    assert list(hf_gpt2_port.inspect(source).needs) == ["--ignore-setting"]
    assert "frobnicate" not in refusal(source, out, ignore_setting="frobnicate").split("\n")[2]


@pytest.mark.parametrize("place", ["nanogpt", "openai-tf"])
def test_an_ignored_setting_is_listed_and_verify_remembers_it(place, tmp_path, out):
    source = MODELS_OWN[place](tmp_path / "in", {"frobnicate": 1})
    report = hf_gpt2_port.convert(source, out, ignore_setting=["frobnicate"])
    assert "frobnicate" in str(report.assumptions)
    assert "frobnicate" in str(hf_gpt2_port.verify(source, out).assumptions)


@pytest.mark.parametrize("place", [p for p in MODELS_OWN if "whole" not in p])
@pytest.mark.parametrize(
    "extra",
    [
        {"activation_function": "relu", "layer_norm_epsilon": 0.01},
        {"activation": "ReLU", "ln_eps": 0.01},
    ],
    ids=["transformers' keys", "others"],
)
def test_a_recorded_activation_and_epsilon_are_honoured(place, extra, tmp_path):
    config = hf_gpt2_port.load(MODELS_OWN[place](tmp_path / "in", extra)).config
    assert (config.activation_function, config.layer_norm_epsilon) == ("relu", 0.01)


@pytest.mark.parametrize(("place", "name"), [("book", "gelu"), ("nanogpt", "mine")])
def test_an_activations_name_that_settles_nothing_is_asked_about(place, name, tmp_path, out):
    source = MODELS_OWN[place](tmp_path / "in", {"activation": name})
    assert "pass --activation" in refusal(source, out)
    assert hf_gpt2_port.load(source, activation="silu").config.activation_function == "silu"


@pytest.mark.parametrize("place", TRAINING)
def test_training_settings_stop_it_only_if_they_speak_of_the_arithmetic(place, tmp_path, out):
    harmless = {"wandb_entity": "rope", "seed": 1, "use_rope": False, "frobnicate": True}
    assert not hf_gpt2_port.inspect(TRAINING[place](tmp_path / "fine", harmless)).needs
    source = TRAINING[place](tmp_path / "fork", harmless | {"use_alibi": True})
    assert "use_alibi=True" in refusal(source, out)
    assert not hf_gpt2_port.inspect(source, ignore_setting=["use_alibi"]).needs


STOCK = {
    **dict.fromkeys(("use_rope", "useSwiglu", "post_norm", "no_pos_emb", "mup_enabled"), False),
    **dict.fromkeys(("causal", "scaled", "pre_norm", "scale_attn", "flash", "compile"), True),
    **dict.fromkeys(("mup_width_multiplier", "logit_scale", "grad_norm_clip", "max_norm"), 1.0),
    **dict.fromkeys(("loss_scale_window", "context_window", "eval_window", "lr_scale"), 64),
    "sliding_window": None,
    "norm_type": "LayerNorm",
    "pos_emb": "learned",
    "eps": 1e-8,
    "activation": "gelu",
    "layer_norm_eps": 1e-5,
    "attn_scale": 0.5,
    "temperature": 0.8,
    "activation_checkpointing": True,
    "attention_dropout": 0.1,
    "optimizer_name": "rmsprop",
    "words": {word: n for n, word in enumerate(["rope", "window", *map(str, range(40))])},
}
FORKS = {
    **dict.fromkeys(("use_rope", "useSwiglu", "post_norm", "no_pos_emb", "mup_enabled"), True),
    **dict.fromkeys(("causal", "scaled", "pre_norm", "scale_attn"), False),
    **dict.fromkeys(("mup_width_multiplier", "logit_scale", "logit_softcap", "emb_mult"), 4.0),
    "sliding_window": 4,
    "window_size": 4,
    "norm_type": "rms",
    "pos_emb": "none",
    "activation": "relu",
    "layer_norm_eps": 1e-6,
    "attn_scale": 0.25,
    "variant": "RMSNorm",
    "parallel_block": True,
    "qk_norm": True,
    "rope": 1,
    "new_gelu": True,
    "use_ln": False,
    "n_loops": 2,
}


def test_which_training_settings_speak_of_the_arithmetic(tmp_path, out):
    assert not hf_gpt2_port.inspect(TRAINING["nanogpt"](tmp_path / "stock", STOCK)).needs
    for key, value in FORKS.items():
        nested = TRAINING["nanogpt"](tmp_path / key, {"section": {key: value}})
        assert f"{key}={value}" in refusal(nested, out)


def test_an_activation_from_training_is_settled_by_naming_it(tmp_path):
    source = TRAINING["nanogpt"](tmp_path / "in", {"activation": "relu"})
    assert "--activation" in hf_gpt2_port.inspect(source).needs["--ignore-setting"]
    assert hf_gpt2_port.load(source, activation="relu").config.activation_function == "relu"


def test_a_live_modules_settings_need_no_flag_since_it_is_run(out):
    model = gpt2(frobnicate=True)
    assert not hf_gpt2_port.inspect(model).needs
    assert not hf_gpt2_port.convert(model, out).assumptions


@pytest.mark.parametrize("name", ["hf-bin-2020", "hf-tf-h5-2020"])
@pytest.mark.parametrize(
    ("extra", "said"),
    [
        ({"is_causal": False}, "is_causal=False"),
        ({"architectures": ["MyGPT2"]}, "MyGPT2"),
        ({"pruned_heads": {"0": [1]}}, "pruned_heads"),
    ],
)
def test_what_transformers_would_compute_differently(name, extra, said, tmp_path, out):
    assert said in refusal(in_json(name, "config.json")(tmp_path / "in", extra), out)


@pytest.mark.parametrize("name", ["hf-bin-2020", "hf-flax"])
def test_an_alias_overrides_as_in_transformers(name, tmp_path):
    old = {"_num_labels": 2, "output_past": True, "pruned_heads": {}, "gradient_checkpointing": 0}
    source = in_json(name, "config.json")(tmp_path / "in", old | {"num_attention_heads": 2})
    assert hf_gpt2_port.load(source).config.n_head == 2


def test_an_aliased_model_computes_what_its_source_does(tmp_path):
    gpt2().save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", num_attention_heads=2)
    stock = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert torch.equal(hf_gpt2_port.load(tmp_path)(IDS).logits, stock(IDS).logits)


@pytest.mark.parametrize(
    "name", ["mingpt", "mingpt-2020", "scratch-with-optimizer", "hf-legacy-bin"]
)
@pytest.mark.parametrize("kind", ["window", "no mask", "prefix", "slope"])
def test_a_stored_mask_that_is_not_the_causal_one(name, kind, tmp_path, out, monkeypatch):
    monkeypatch.setattr("hf_gpt2_port.formats.toolkit.masks.ROWS_AT_ONCE", 5)
    state, options = bare_state(name)
    CASES[name].assert_loads_from(saved(state, tmp_path / "causal.pt"), **options)
    key = [key for key in state if key.endswith((".attn.bias", ".mask"))][-1]
    mask = state[key] = state[key].clone()
    shown, hidden = mask[..., 0, 0].item(), mask[..., 0, -1].item()
    changes = {
        "window": (mask[..., -1, :1], hidden),
        "no mask": (mask, shown),
        "prefix": (mask[..., :2, :2], shown),
        "slope": (mask[..., 3, :3], shown - 0.5),
    }
    changes[kind][0].fill_(changes[kind][1])
    assert f"not the causal one ({key})" in refusal(saved(state, tmp_path / "w.pt"), out, **options)


def each_mlp(model):
    if hasattr(model, "trf_blocks"):
        return [(block.ff.layers, "1") for block in model.trf_blocks]
    return [(block.mlp, "act") for block in model.transformer.h]


@pytest.mark.parametrize("build", [book_model, gpt2])
def test_a_whole_module_with_an_activation_class_of_its_own(build, tmp_path, out):
    model = build()
    with class_that_vanishes(torch.nn.Module) as Thing:
        for parent, name in each_mlp(model):
            parent.add_module(name, Thing())
        path = saved(model, tmp_path / "whole.pt")
    assert all(part in refusal(path, out) for part in ("Thing", "pass --activation"))
    assert hf_gpt2_port.load(path, activation="relu2").config.activation_function == "relu2"


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda block: setattr(block.att, "window", 4), "window=4"),
        (lambda block: setattr(block.att, "scale", 0.25), "scale=0.25"),
        (lambda block: setattr(block.norm1, "eps", 1e-3), "several epsilons"),
        (lambda block: setattr(block, "squash", torch.nn.Module()), "squash"),
        (lambda block: block.register_buffer("cos", torch.ones(4), persistent=False), "cos"),
        (lambda block: block.register_buffer("mask", torch.eye(4), persistent=False), "causal"),
    ],
)
def test_what_else_a_whole_module_shows(change, said, tmp_path, out):
    model = book_model()
    change(model.trf_blocks[0])
    assert said in refusal(saved(model, tmp_path / "whole.pt"), out)


@pytest.mark.parametrize(
    ("version", "is_listed"),
    [("4.41.2", False), ("4.42.0", True), ("5.3.0", True), ("5.27.1", False)],
)
def test_a_scale_that_the_trainers_default_attention_ignored(version, is_listed, tmp_path):
    gpt2(scale_attn_by_inverse_layer_idx=True).save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", transformers_version=version)
    assert ("attention scale" in str(hf_gpt2_port.inspect(tmp_path).assumptions)) == is_listed
