import json

import numpy as np
import pytest
import torch
from torch import nn

from hf_gpt2_port import GPTModel, PortError, download_and_load_gpt2, load_weights_into_gpt
from tests.support.cases import CASES, TOLERANCE, cases_but
from tests.support.models import BOOK_CONFIG, IDS, bare_state, gpt2

OPENAI = CASES["openai-tf"]
CONFIG = BOOK_CONFIG | {"vocab_size": 401, "context_length": 48, "emb_dim": 32, "n_layers": 11}


@pytest.fixture
def params(mirror, tmp_path):
    return download_and_load_gpt2("124M", tmp_path)[1]


def error(model):
    with torch.no_grad():
        return OPENAI.logits_error(model.eval()(OPENAI.expected["input_ids"]))


def test_settings_and_params_have_the_books_shape(mirror, tmp_path, capfd):
    settings, params = download_and_load_gpt2("124M", str(tmp_path))
    assert capfd.readouterr() == ("", "")
    assert settings == json.loads((tmp_path / "124M" / "hparams.json").read_text())
    assert params.keys() == {"blocks", "wte", "wpe", "g", "b"} and len(params["blocks"]) == 11
    block = params["blocks"][10]
    assert block.keys() == {"attn", "mlp", "ln_1", "ln_2"} and block["ln_1"].keys() == {"g", "b"}
    assert (block["attn"]["c_attn"]["w"].shape, block["mlp"]["c_proj"]["w"].shape) == (
        (32, 96),
        (128, 32),
    )
    assert isinstance(params["wte"], np.ndarray) and params["wte"].flags.writeable


@pytest.mark.parametrize("tie", [True, False])
def test_loaded_weights_give_openais_logits(tie, params):
    model = GPTModel(CONFIG)
    for _ in range(2):
        load_weights_into_gpt(model, params, tie_weights=not tie)
        load_weights_into_gpt(model, dict(params), tie_weights=tie)
    assert error(model) < TOLERANCE
    assert (model.out_head.weight is model.tok_emb.weight) == tie
    assert (model.out_head.weight.data_ptr() == model.tok_emb.weight.data_ptr()) == tie
    assert not np.shares_memory(model.tok_emb.weight.detach().numpy(), params["wte"])


def test_a_learners_own_class_keeps_its_parameters_and_dtype(params):
    model = GPTModel(CONFIG)
    for block in model.trf_blocks:
        block.norm1, block.norm2 = nn.LayerNorm(32), nn.LayerNorm(32)
    model.final_norm = nn.LayerNorm(32)
    query = model.double().trf_blocks[3].att.W_query.weight
    load_weights_into_gpt(model, params)
    assert model.trf_blocks[3].att.W_query.weight is query and query.requires_grad
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float64}
    assert error(model) < TOLERANCE


@pytest.mark.parametrize(
    "wrong",
    [
        {"emb_dim": 16},
        {"n_layers": 12},
        {"context_length": 16},
        {"vocab_size": 400},
        {"n_heads": 2},
        {"qkv_bias": False},
        {"context_length": 16, "qkv_bias": False},
    ],
    ids=str,
)
def test_a_model_that_does_not_fit_is_told_what_to_change_and_left_untouched(wrong, params):
    model = GPTModel(CONFIG | wrong)
    before = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    with pytest.raises(PortError) as caught:
        load_weights_into_gpt(model, params)
    assert all(
        f'"{key}" from {value} to {CONFIG[key]}' in str(caught.value)
        for key, value in wrong.items()
    )
    assert all(torch.equal(tensor, before[key]) for key, tensor in model.state_dict().items())


def test_a_model_that_is_no_longer_the_books(params):
    model = GPTModel(CONFIG)
    model.out_head = nn.Linear(32, 2)
    with pytest.raises(PortError, match=r"out_head.*before you add a classifier"):
        load_weights_into_gpt(model, params)


def test_the_books_own_state_dict_loads_strictly():
    case = CASES["scratch-with-optimizer"]
    model = GPTModel(
        BOOK_CONFIG | {"vocab_size": 72, "context_length": 32, "emb_dim": 32, "qkv_bias": False}
    )
    model.load_state_dict(bare_state(case.name)[0])
    assert case.logits_error(model.eval()(case.expected["input_ids"])) < TOLERANCE


@cases_but("hf-bin-sharded", "megatron-core-relu2")
def test_from_checkpoint_reads_every_format(case):
    model = GPTModel.from_checkpoint(case.source, **case.options)
    assert all(parameter.requires_grad for parameter in model.parameters())
    assert case.logits_error(model.float()(case.expected["input_ids"])) < TOLERANCE


def test_from_checkpoint_refuses_arithmetic_that_it_lacks():
    with pytest.raises(PortError, match="attention scale"):
        GPTModel.from_checkpoint(CASES["hf-bin-sharded"].source)


def test_from_checkpoint_reads_the_hub(hub, tmp_path):
    stock = gpt2()
    stock.save_pretrained(tmp_path)
    hub.put("account/tiny", {path.name: path.read_bytes() for path in tmp_path.iterdir()})
    model = GPTModel.from_checkpoint("hf:account/tiny")
    assert model.out_head.weight is model.tok_emb.weight
    assert torch.allclose(model(IDS), stock(IDS).logits, atol=1e-5)
