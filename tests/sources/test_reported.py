"""Inputs that once gave a wrong model with no error, or an error with a false reason."""

import argparse
import json
import pickle
import shutil
import subprocess
import sys
from collections import namedtuple

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import hf_gpt2_port
from hf_gpt2_port.containers.contents import Opaque
from hf_gpt2_port.containers.opening import open_weights, read_tree
from hf_gpt2_port.containers.source_files import SourceFiles
from hf_gpt2_port.containers.wrapped_settings import unwrap_settings
from tests.support.cases import CASES, ROOT, TOLERANCE, edit_json, refusal
from tests.support.models import IDS, bare_state, gpt2, saved

REPORTED = ROOT / "tests" / "reported"
Sizes = namedtuple("Sizes", "n_head n_embd")


def assert_gives_its_logits(name, source, out, **options):
    report = hf_gpt2_port.convert(REPORTED / name / "input" / source, out, **options)
    expected = load_file(REPORTED / name / "expected.safetensors")
    logits = AutoModelForCausalLM.from_pretrained(out)(expected["input_ids"]).logits
    assert (logits - expected["logits"]).abs().max() < TOLERANCE
    for each in json.loads((REPORTED / name / "case.json").read_text(encoding="utf-8"))["texts"]:
        assert AutoTokenizer.from_pretrained(out).encode(each["text"]) == each["ids"]
    return report


@pytest.mark.parametrize(
    ("name", "source", "options"),
    [
        ("transformer-lens-whole-scale", "model.pt", {}),
        ("lightning-sharded", ".", {}),
        ("lightning-sharded", "last.ckpt/meta.pt", {}),
        ("composer", ".", {}),
        ("flax-params-pickle", ".", {}),
        ("shards-without-of-in-name", ".", {}),
        ("shards-without-of-in-name", "pytorch_model-00002.bin", {}),
        ("config-vocab-size-stale", ".", {"ignore_setting": "vocab_size"}),
        ("peft-patterns-of-2024", "adapter", {"lora_scale": 4}),
    ],
)
def test_it_gives_the_producers_logits(name, source, options, out):
    assert_gives_its_logits(name, source, out, **options)


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("config-vocab-size-stale/input", "--ignore-setting vocab_size"),
        ("peft-patterns-of-2024/input/adapter", "the scale 16. With an earlier one, it has 4."),
        ("keras-own-model/input/model.keras", "KERAS_BACKEND=torch"),
        ("keras-own-model/input/model.weights.h5", "is a Keras model"),
    ],
)
def test_it_is_refused_with_a_next_step_that_works(source, words, out):
    message = refusal(REPORTED / source, out)
    assert words in message and "--model" not in message


@pytest.mark.xdist_group("tensorflow")
def test_a_keras_model_on_its_torch_backend_converts_live(out):
    folder = REPORTED / "keras-own-model"
    code = f"""if True:
        import os, sys
        os.environ["KERAS_BACKEND"], sys.modules["tensorflow"] = "torch", None
        import keras, hf_gpt2_port
        hf_gpt2_port.convert(keras.saving.load_model("{folder}/input/model.keras"), "{out}")
    """
    subprocess.run([sys.executable, "-c", code], check=True)
    expected = load_file(folder / "expected.safetensors")
    logits = hf_gpt2_port.load(out)(expected["input_ids"]).logits
    assert (logits - expected["logits"]).abs().max() < TOLERANCE


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_numpy_arrays_in_any_protocol(protocol, tmp_path, out):
    folder = shutil.copytree(REPORTED / "flax-params-pickle" / "input", tmp_path / "in")
    params = pickle.loads((folder / "params.pkl").read_bytes())
    (folder / "params.pkl").write_bytes(pickle.dumps({"params": params}, protocol))
    assert_gives_its_logits("flax-params-pickle", folder, out)


def test_a_flax_model_of_ones_own_is_not_pointed_to_model(tmp_path, out):
    (tmp_path / "p.pkl").write_bytes(pickle.dumps({"Dense_0": {"kernel": torch.eye(4).numpy()}}))
    message = refusal(tmp_path / "p.pkl", out)
    assert "Flax" in message and "--model" not in message


def test_a_folder_of_bitsandbytes(tmp_path, out):
    gpt2().save_pretrained(tmp_path / "in")
    state, name = load_file(tmp_path / "in/model.safetensors"), "transformer.h.0.mlp.c_fc.weight"
    state |= {name: torch.zeros(512, 1, dtype=torch.uint8), f"{name}.absmax": torch.ones(16)}
    save_file(state, tmp_path / "in/model.safetensors")
    edit_json(tmp_path / "in/config.json", quantization_config={"load_in_4bit": True})
    message = refusal(tmp_path / "in", out)
    assert "bitsandbytes" in message and "dequantize" in message and "--rename" not in message


@pytest.mark.parametrize(("version", "scale"), [("0.13.2", 4), ("0.18.0", 16), (None, 16)])
def test_the_version_of_peft_decides_how_patterns_are_read(version, scale, tmp_path):
    folder = shutil.copytree(REPORTED / "peft-patterns-of-2024" / "input", tmp_path / "in")
    edit_json(folder / "adapter/adapter_config.json", peft_version=version)
    report = hf_gpt2_port.inspect(folder / "adapter", lora_scale=None if version else scale)
    merged = hf_gpt2_port.load(folder / "adapter", lora_scale=None if version else scale)
    factors = load_file(folder / "adapter/adapter_model.safetensors")
    a, b = (factors[f"base_model.model.transformer.h.0.attn.c_proj.lora_{x}.weight"] for x in "AB")
    base = load_file(folder / "base/model.safetensors")["transformer.h.0.attn.c_proj.weight"]
    assert torch.allclose(merged.transformer.h[0].attn.c_proj.weight, base + scale * (b @ a).T)
    assert "QLoRA" in str(report.assumptions)


@pytest.mark.parametrize(("last", "taken"), [(2, "global_step2"), (0, "checkpoint-1")])
def test_a_zero_3_run_with_a_step_in_its_root(last, taken, tmp_path):
    case, run = CASES["deepspeed-zero3"], tmp_path / "run"
    shutil.copytree(case.folder, run)
    shutil.copytree(run / "checkpoint-1", run, dirs_exist_ok=True)
    (run / "global_step1").rename(run / f"global_step{last}")
    (run / "latest").write_text(f"global_step{last}")
    case.assert_loads_from(run)
    assert hf_gpt2_port.inspect(run).source.startswith(str(run / taken))


@pytest.mark.parametrize(
    ("name", "wrapper"),
    [
        ("nanogpt-char", {}),
        ("nanogpt-char", {"config": {"n_head": 4, "bias": False}, "step": 9}),
        ("nanogpt-char", {"model_args": {"n_head": 4}}),
        ("build-nanogpt", {"config": {"n_head": 4}, "step": 9}),
        ("build-nanogpt", {"config": argparse.Namespace(n_head=4), "step": 9}),
        ("mingpt", {"epoch": 3}),
    ],
)
def test_copied_names_do_not_show_the_activation(name, wrapper, tmp_path, out):
    case, (state, options) = CASES[name], bare_state(name)
    if isinstance(config := wrapper.get("config") or wrapper.get("model_args"), dict):
        config["n_head"] = options["n_head"]
    elif config:
        config.n_head = options["n_head"]
    path = saved({"model": state, **wrapper}, tmp_path / "w.pt")
    message = refusal(path, out, n_head=options["n_head"])
    assert "copy those names" in message and message.index("--model") < message.index("--activ")
    case.assert_loads_from(path, n_head=options["n_head"], activation=case.facts["activation"])


def test_transformer_lens_with_no_norms_and_no_config_is_asked_about(tmp_path, out):
    case = CASES["transformer-lens-lnpre"]
    state = open_weights(case.source, SourceFiles(tmp_path))
    path = saved({key: tensor.load() for key, tensor in state.tensors.items()}, tmp_path / "w.pt")
    options = {"activation": case.facts["activation"]}
    assert "--ignore-setting normalization_type" in refusal(path, out, **options)
    report = hf_gpt2_port.convert(path, out, ignore_setting="normalization_type", **options)
    assert "LayerNorms" in str(report.assumptions)


def test_bare_fairseq_weights_with_learned_positions_may_be_unscaled(tmp_path, out):
    case = CASES["fairseq-learned"]
    path = saved(
        torch.load(case.folder / "checkpoint_best.pt", weights_only=False)["model"],
        tmp_path / "w.pt",
    )
    options = {"activation": "relu", "n_head": case.facts["n_head"]}
    assert "--ignore-setting no_scale_embedding" in refusal(path, out, **options)
    assert not hf_gpt2_port.inspect(path, ignore_setting="no_scale_embedding", **options).needs


@pytest.mark.parametrize("adds_start", [True, False])
def test_fairseqs_start_id(adds_start, tmp_path):
    tree = torch.load(CASES["fairseq-lm"].source, weights_only=False)
    tree["cfg"]["task"] = {"add_bos_token": adds_start}
    config = hf_gpt2_port.load(saved(tree, tmp_path / "w.pt")).config
    assert (config.bos_token_id, config.eos_token_id) == (0 if adds_start else 2, 2)


@pytest.mark.parametrize(
    ("switches", "activation"),
    [
        ("squared_relu bias_gelu_fusion", "relu2"),
        ("onnx_safe bias_gelu_fusion", "gelu"),
        ("onnx_safe squared_relu", "gelu"),
        ("openai_gelu onnx_safe squared_relu", "gelu_new"),
        ("bias_gelu_fusion", "gelu_new"),
        ("", "gelu"),
    ],
)
def test_megatrons_order_of_activations(switches, activation, tmp_path):
    source = CASES["megatron-2023-12"].copy(tmp_path / "in")
    for path in (tmp_path / "in").rglob("model_optim_rng.pt"):
        tree = read_tree(path, SourceFiles(tmp_path))
        names = ("openai_gelu", "onnx_safe", "squared_relu", "bias_gelu_fusion")
        args = {k: v for k, v in tree["args"].state.items() if not isinstance(v, Opaque | list)}
        tree = loaded({key: tree[key] for key in ("model", "iteration", "checkpoint_version")})
        path.unlink()
        saved(tree | {"args": args | {name: name in switches for name in names}}, path)
    assert hf_gpt2_port.inspect(source).model["activation_function"] == activation


def loaded(tree):
    if isinstance(tree, dict):
        return {key: loaded(value) for key, value in tree.items()}
    return tree.load().clone() if hasattr(tree, "load") else tree


@pytest.mark.parametrize(
    "beside",
    [
        {"hyper_parameters": {"n_head": 4, "learning_rate": 1e-3}},
        {"a": {"b": {"c": {"d": [{"num_heads": 4, "lr": 1}]}}}},
        {"args": json.dumps({"heads": 4, "batch_size": 8})},
        {"n_heads": 4},
    ],
    ids=str,
)
@pytest.mark.parametrize("name", ["transformer-lm", "scratch-with-optimizer", "hf-legacy-bin"])
def test_a_head_count_among_other_settings(name, beside, tmp_path):
    path = saved({"state_dict": bare_state(name)[0], **beside}, tmp_path / "w.pt")
    assert hf_gpt2_port.inspect(path).model["n_head"] == 4


@pytest.mark.parametrize(
    "beside",
    [
        {"args": {"n_head": 4, "n_embd": 768, "lr": 1}},
        {"student": {"n_head": 4, "lr": 1}, "teacher": {"n_head": 8, "lr": 1}},
    ],
    ids=["stale", "two"],
)
def test_a_head_count_that_may_be_another_models_is_not_taken(beside, tmp_path):
    path = saved({"model": gpt2().state_dict(), **beside}, tmp_path / "w.pt")
    assert "--n-head" in hf_gpt2_port.inspect(path).needs


def test_settings_in_a_safetensors_files_metadata(tmp_path, out):
    model = gpt2(activation_function="relu", layer_norm_epsilon=0.1, tie_word_embeddings=False)
    metadata = {"config": model.config.to_json_string(use_diff=False)}
    save_file(model.state_dict(), tmp_path / "w.safetensors", metadata)
    converted = hf_gpt2_port.load(tmp_path / "w.safetensors")
    assert torch.allclose(converted(IDS).logits, model(IDS).logits, atol=1e-5)
    save_file(model.state_dict(), tmp_path / "w.safetensors", {"use_rope": "True"})
    assert "use_rope=True" in refusal(tmp_path / "w.safetensors", out, n_head=4)


@pytest.mark.parametrize(
    ("beside", "key"),
    [
        ({"a": {"b": {"c": {"d": {"e": {"use_rope": True}}}}}}, "use_rope"),
        ({"run": json.dumps({"model": {"causal": False}})}, "causal"),
        ({"config": Sizes(4, 16)}, "config"),
        ({"config": "GPTConfig(n_head=4, act='relu')"}, "config"),
        ({"run": {"cfg": "n_head: 4\nact: relu\n"}}, "cfg"),
        ({"model_args": pickle.dumps({"n_head": 4})}, "model_args"),
    ],
    ids=str,
)
def test_settings_that_are_deep_inside_or_unreadable_are_a_question(beside, key, tmp_path, out):
    path = saved({"model": gpt2().state_dict(), **beside}, tmp_path / "w.pt", pickle_protocol=4)
    assert f"{key}=" in refusal(path, out, n_head=4)
    assert not hf_gpt2_port.inspect(path, n_head=4, ignore_setting=key).needs


def test_the_name_of_a_config_file_is_no_question(tmp_path):
    path = saved({"model": gpt2().state_dict(), "config": "configs/small.yaml"}, tmp_path / "w.pt")
    assert not hf_gpt2_port.inspect(path, n_head=4).needs


def test_omegaconfs_objects_are_read_as_their_values():
    def node(kind, **state):
        return Opaque(f"omegaconf.{kind}", state={"_metadata": Opaque("a"), **state})

    inner = node("dictconfig.DictConfig", _content={"n_head": node("nodes.AnyNode", _val=4)})
    tree = {"cfg": node("dictconfig.DictConfig", _content={"model": inner})}
    unwrap_settings(tree)
    assert tree == {"cfg": {"model": {"n_head": 4}}}


def test_a_whole_tokenizer_inside_the_checkpoint(tmp_path, out):
    text = (REPORTED / "config-vocab-size-stale/input/tokenizer.json").read_text(encoding="utf-8")
    path = saved({"model": gpt2(vocab_size=300).state_dict(), "tok": text}, tmp_path / "w.pt")
    assert hf_gpt2_port.convert(path, out, n_head=4).tokenizer["origin"] == "tok in w.pt"
    assert AutoTokenizer.from_pretrained(out).encode("The small") == [52, 267, 259, 77, 260, 76]


def test_switches_that_are_numbers_mean_what_transformers_makes_of_them(tmp_path):
    gpt2().save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", scale_attn_weights=0)
    assert hf_gpt2_port.inspect(tmp_path).model["scale_attn_weights"] is False
    edit_json(tmp_path / "config.json", tie_word_embeddings=0)
    assert "lm_head" in refusal(tmp_path, tmp_path.with_name("elsewhere"))
