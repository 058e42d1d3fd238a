"""What particular formats honour, or refuse by name."""

import argparse
import io
import json
import shutil
import struct

import h5py
import pytest
import torch
from transformers import GPT2DoubleHeadsModel, GPT2ForSequenceClassification, GPT2Model

import hf_gpt2_port
from hf_gpt2_port.formats.megatron.ranks import QKV_ORDERS, _thirds
from hf_gpt2_port.model.tensors import LazyTensor
from tests.support.cases import CASES, edit_json, for_cases, opened, refusal
from tests.support.models import IDS, book_model, gpt2, saved

RANK = "checkpoints/iter_0000100/mp_rank_00/model_optim_rng.pt"


def megatron_with(tmp_path, change):
    source = CASES["megatron-v2"].copy(tmp_path / "in")
    with torch.serialization.safe_globals([argparse.Namespace]):
        tree = torch.load(tmp_path / "in" / RANK)
    change(tree)
    saved(tree, tmp_path / "in" / RANK)
    return source


@pytest.mark.parametrize(
    ("version", "query"),
    [(0, [0, 1, 2, 3]), (1, [0, 3, 6, 9]), (2, [0, 1, 6, 7]), (3, [0, 1, 6, 7])],
)
def test_megatron_query_rows_by_version(version, query):
    thirds = _thirds(LazyTensor.of(torch.arange(12)), 2, QKV_ORDERS[version])
    assert thirds[0].load().tolist() == query


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("swiglu", True),
        ("position_embedding_type", "rope"),
        ("normalization", "RMSNorm"),
        ("apply_residual_connection_post_layernorm", True),
        ("apply_layernorm_1p", True),
        ("group_query_attention", True),
        ("num_experts", 8),
        ("num_unique_layers", 1),
        ("layernorm_zero_centered_gamma", True),
        ("use_mup", True),
        ("softmax_type", "off-by-one"),
        ("window_size", (8, 0)),
    ],
)
def test_megatron_arguments_that_change_the_arithmetic_are_refused(key, value, tmp_path, out):
    assert key in refusal(
        megatron_with(tmp_path, lambda tree: setattr(tree["args"], key, value)), out
    )


def test_transformer_engines_whole_layers_are_refused_by_name(tmp_path, out):
    def respell(tree):
        model = tree["model"]["language_model"]
        body = model["transformer"].items()
        model["transformer"] = {k.replace("query_key_value", "layernorm_qkv"): v for k, v in body}

    assert "Transformer Engine" in refusal(megatron_with(tmp_path, respell), out)


def test_an_untied_megatron_head_cannot_go_missing(tmp_path, out):
    def untie(tree):
        tree["args"].untie_embeddings_and_output_weights = True

    assert "Missing, 1 tensor" in refusal(megatron_with(tmp_path, untie), out)


@for_cases("megatron-v3", "megatron-core")
@pytest.mark.parametrize("extra", [None, io.BytesIO(b"fp8"), torch.ones(9, dtype=torch.uint8)])
def test_megatron_weights_out_of_their_file_keep_the_order_of_their_rows(case, extra, tmp_path):
    state = {key: tensor.load() for key, tensor in opened(case, tmp_path).tensors.items()}
    if case.name == "megatron-core":  # as Transformer Engine has written it over the years
        state["decoder.layers.0.mlp.linear_fc1._extra_state"] = extra
    case.assert_loads_from(saved(state, tmp_path / "w.pt"), n_head=case.facts["n_head"])


def test_mlx_computes_the_tanh_gelu_whatever_its_config_says(tmp_path):
    source = CASES["mlx-lm"].copy(tmp_path / "in")
    edit_json(source / "config.json", activation_function="relu", scale_attn_weights=False)
    CASES["mlx-lm"].assert_loads_from(source)
    (source / "config.json").unlink()
    CASES["mlx-lm"].assert_loads_from(source, n_head=4)


@pytest.mark.parametrize(
    ("key", "value"),
    [("decoder_normalize_before", False), ("layernorm_embedding", True), ("scale_heads", True)],
)
def test_fairseq_settings_that_change_the_arithmetic_are_refused(key, value, tmp_path, out):
    tree = torch.load(CASES["fairseq-lm"].source)
    tree["cfg"]["model"][key] = value
    assert f"{key}={value}" in refusal(saved(tree, tmp_path / "w.pt"), out)


def test_fairseqs_last_checkpoint_comes_first(tmp_path):
    folder = CASES["fairseq-lm"].copy(tmp_path / "in").parent
    for name in ("checkpoint_best.pt", "checkpoint7.pt", "checkpoint_7_900.pt"):
        shutil.copy(CASES["fairseq-learned"].folder / "checkpoint_best.pt", folder / name)
    CASES["fairseq-lm"].assert_loads_from(folder)


@pytest.mark.parametrize(
    "setting",
    [{"normalization_type": "RMSPre"}, {"parallel_attn_mlp": True}, {"attn_scale": "large"}],
    ids=str,
)
def test_transformer_lens_settings_that_change_the_arithmetic_are_refused(setting, tmp_path, out):
    case, config = CASES["transformer-lens"], {"d_model": 32, "d_head": 8, "act_fn": "gelu_new"}
    tree = {"model": torch.load(case.source), "cfg": config}
    assert not hf_gpt2_port.inspect(saved(tree, tmp_path / "w.pt")).needs
    config |= setting
    assert next(iter(setting)) in refusal(saved(tree, tmp_path / "w.pt"), out)


def test_heads_beside_the_language_model_are_dropped_and_listed(tmp_path):
    assert "value head (2 tensors)" in str(hf_gpt2_port.inspect(CASES["trl-value-head"].source))
    model = gpt2(GPT2DoubleHeadsModel)
    model.save_pretrained(tmp_path)
    assert "multiple-choice head (2 tensors)" in str(hf_gpt2_port.inspect(tmp_path))
    assert torch.allclose(hf_gpt2_port.load(tmp_path)(IDS).logits, model(IDS).logits, atol=1e-6)


def test_flat_and_interleaved_megatron_checkpoints_are_refused_by_name(tmp_path, out):
    def flatten(tree):
        tree["model"] = {
            f"transformer.{k}": v for k, v in tree["model"]["language_model"]["transformer"].items()
        }

    def interleave(tree):
        tree["model0"] = tree["model1"] = tree.pop("model")

    assert "2019" in refusal(megatron_with(tmp_path / "flat", flatten), out)
    assert "interleaved" in refusal(megatron_with(tmp_path / "interleaved", interleave), out)


def test_megatron_without_args_needs_the_head_count_to_order_its_rows(tmp_path, out):
    source = megatron_with(tmp_path, lambda tree: tree.pop("args"))
    assert "--n-head" in refusal(source, out)
    CASES["megatron-v2"].assert_loads_from(source, n_head=4)


@pytest.mark.parametrize("rank", ["00_000", "01_000", "01_001"])
def test_a_missing_megatron_rank_is_named(rank, tmp_path, out):
    source = CASES["megatron-tp2-pp2"].copy(tmp_path / "in")
    shutil.rmtree(source / "iter_0000200" / f"mp_rank_{rank}")
    assert f"mp_rank_{rank}" in refusal(source, out)


def test_any_megatron_rank_stands_for_the_whole():
    case = CASES["megatron-tp2-pp2"]
    for path in [
        *case.folder.glob("iter*/mp_rank_01_001/*"),
        *case.folder.glob("iter*"),
        *case.folder.glob("*.txt"),
    ]:
        case.assert_loads_from(path)


def test_megatrons_tracker_picks_the_iteration(tmp_path):
    source = CASES["megatron-v2"].copy(tmp_path / "in")
    shutil.copytree(CASES["megatron-v1-tp2"].source / "iter_0000100", source / "iter_0000200")
    CASES["megatron-v2"].assert_loads_from(source)
    (source / "latest_checkpointed_iteration.txt").unlink()
    CASES["megatron-v1-tp2"].assert_loads_from(source)


@pytest.mark.parametrize(
    ("field", "value", "said"),
    [
        (0, 20240520, "token data"),
        (0, 20240327, "debug state"),
        (1, 2, "version 2"),
        (1, 4, "version 4"),
        (4, 2**31 - 1, "limit"),
        (6, 2**31 - 1, "limit"),
        (2, -1, "impossible"),
        (2, 8, "header calls for"),
        (5, 3, "does not divide"),
    ],
)
def test_llmc_headers_that_are_no_model_of_ours(field, value, said, tmp_path, out):
    source = CASES["llmc-v1"].copy(tmp_path / "in")
    data = bytearray(source.read_bytes())
    struct.pack_into("<i", data, 4 * field, value)
    source.write_bytes(data)
    assert said in refusal(source, out)


def test_keras_presets_of_other_kinds_are_refused_by_name(tmp_path, out):
    source = CASES["keras-hub"].copy(tmp_path / "in")
    edit_json(source / "config.json", class_name="OPTBackbone")
    assert "OPTBackbone" in refusal(source, out)


@pytest.mark.parametrize(
    ("name", "dropout"),
    [
        ("transformer-lm", 0),
        ("openai-tf", 0),
        ("mingpt", 0.1),
        ("nanogpt-bias", 0.1),
        ("hf-flax", 0.1),
        ("hf-legacy-bin", 0),
    ],
)
def test_the_trainers_dropout_carries_over(name, dropout):
    config = hf_gpt2_port.load(CASES[name].source).config
    assert config.embd_pdrop == config.attn_pdrop == config.resid_pdrop == dropout


@for_cases("openai-tf-half", "scratch-fast", "hf-flax-chunked", "megatron-v0", "llmc-bf16")
def test_half_precision_is_kept(case):
    assert hf_gpt2_port.load(case.source, **case.options).dtype.itemsize == 2


def test_a_base_model_and_a_classifier_of_transformers_convert(tmp_path, out):
    base = gpt2(GPT2Model)
    base.save_pretrained(tmp_path / "base")
    assert torch.equal(hf_gpt2_port.load(tmp_path / "base").transformer(IDS)[0], base(IDS)[0])

    classifier = gpt2(
        GPT2ForSequenceClassification, id2label={0: "a", 1: "b", 2: "c"}, pad_token_id=5
    )
    classifier.save_pretrained(tmp_path / "classifier")
    hf_gpt2_port.convert(tmp_path / "classifier", out)
    again = GPT2ForSequenceClassification.from_pretrained(out)
    assert (again.config.id2label, again.config.pad_token_id) == ({0: "a", 1: "b", 2: "c"}, 5)
    assert torch.allclose(again(IDS).logits, classifier(IDS).logits, atol=1e-6)


def test_an_untied_config_without_a_head_is_damage(tmp_path, out):
    gpt2().save_pretrained(tmp_path / "in")
    edit_json(tmp_path / "in" / "config.json", tie_word_embeddings=False)
    assert "lm_head.weight" in refusal(tmp_path / "in", out)


def test_sampling_settings_carry_over(tmp_path, out):
    source = CASES["hf-flax"].copy(tmp_path / "in")
    edit_json(source / "generation_config.json", do_sample=True, top_k=7, eos_token_id=[400, 198])
    hf_gpt2_port.convert(source, out)
    written = json.loads((out / "generation_config.json").read_text())
    assert (written["do_sample"], written["top_k"], written["eos_token_id"]) == (
        True,
        7,
        [400, 198],
    )


def test_a_flag_may_not_contradict_the_record(out):
    assert "records gelu_new" in refusal(CASES["hf-flax"].source, out, activation="gelu")
    assert "4 heads" in refusal(CASES["hf-flax"].source, out, n_head=2)
    assert "no LoRA" in refusal(CASES["hf-flax"].source, out, lora_scale=2)
    report = hf_gpt2_port.inspect(CASES["nanogpt-bias"].source, activation="gelu_new")
    assert report.model["activation_function"] == "gelu_new"
    assert "GELU" not in str(report.assumptions)
    assert "GELU" in hf_gpt2_port.inspect(CASES["nanogpt-bias"].source).assumptions[0]


def test_keras_stores_bfloat16_as_tagged_bytes(tmp_path):
    source = CASES["keras-hub"].copy(tmp_path / "in")
    wanted = hf_gpt2_port.load(source, dtype="bfloat16").transformer.wpe.weight.detach()
    with h5py.File(source / "model.weights.h5", "a") as file:
        name = "layers/position_embedding/vars/0"
        del file[name]
        file[name] = wanted.view(torch.int16).numpy().view("V2")
        file[name].attrs["dtype"] = "bfloat16"
    assert torch.equal(hf_gpt2_port.load(source).transformer.wpe.weight, wanted.float())


def test_a_module_with_two_activations_is_refused(tmp_path, out):
    model = book_model()
    model.trf_blocks[0].ff.layers[1] = torch.nn.ReLU()
    assert "several activations" in refusal(saved(model, tmp_path / "whole.pt"), out)


def test_an_empty_special_token_is_none(tmp_path, out):
    source = CASES["hf-flax"].copy(tmp_path / "in")
    edit_json(source / "special_tokens_map.json", pad_token="", additional_special_tokens=[None])
    assert hf_gpt2_port.convert(source, out).tokenizer["tokens"] == 401


@pytest.mark.parametrize(("recorded", "written"), [([], None), ([3], 3)])
@pytest.mark.parametrize("key", ["bos_token_id", "pad_token_id"])
def test_a_list_where_transformers_takes_one_id(key, recorded, written, tmp_path):
    gpt2().save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", **{key: recorded})
    assert getattr(hf_gpt2_port.load(tmp_path).config, key) == written
