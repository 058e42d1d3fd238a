"""The head count is measured rightly or asked for. It is never wrong."""

import itertools

import pytest
import torch

import hf_gpt2_port
from hf_gpt2_port import GPTModel
from tests.support.models import BOOK_CONFIG, saved

VOCABULARY, COPY = 64, 24


def training(heads, steps, tied=False):
    """A small model that learns to copy, after each step."""
    torch.manual_seed(heads)
    sizes = {"vocab_size": VOCABULARY, "context_length": 2 * COPY, "emb_dim": 64, "n_layers": 1}
    model = GPTModel(BOOK_CONFIG | sizes | {"n_heads": heads, "drop_rate": 0.0})
    if tied:
        model.tok_emb.weight = model.out_head.weight
        model.pos_emb.weight.data *= 0.2
        model.tok_emb.weight.data *= 3
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(steps):
        yield model
        ids = torch.randint(VOCABULARY, (16, COPY)).repeat(1, 2)
        loss = torch.nn.functional.cross_entropy(model(ids)[:, COPY:-1].mT, ids[:, COPY + 1 :])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


def measured(model, path):
    return hf_gpt2_port.inspect(saved(model.state_dict(), path)).model["n_head"]


def specialised(heads, tied=False):
    """As in a large model, its heads can be neither merged nor split: one copies, and the rest
    attend to something else, each in a basis of its own."""
    size = 64 // heads
    for model in training(heads, 100, tied):
        attention = model.trf_blocks[0].att
        attention.out_proj.weight.data[:, size:] = 0
    attention.out_proj.weight.data[:, size:] = 0
    basis = torch.randn(size, size)
    for layer, change in (
        (attention.W_query, 10 * basis),
        (attention.W_key, basis.inverse().T / 10),
    ):
        for parameter in (layer.weight.data, layer.bias.data):
            parameter[:size] = change @ parameter[:size]
            parameter[size:] = 5 * torch.randn_like(parameter[size:])
    return model


@pytest.mark.parametrize("heads", [1, 2, 4, 8, 16])
def test_untrained_and_partly_trained_models_never_give_a_wrong_count(heads, tmp_path):
    snapshots = itertools.islice(training(heads, 60), 0, None, 5)
    counts = [measured(model, tmp_path / f"{n}.pth") for n, model in enumerate(snapshots)]
    assert counts[0] is None
    assert set(counts) <= {None, heads}


@pytest.mark.parametrize("heads", [1, 2, 4])
def test_a_model_that_copies_only_with_its_own_count_is_measured(heads, tmp_path):
    assert measured(specialised(heads), tmp_path / "w.pth") == heads


def test_a_classifier_is_measured_through_the_head_that_it_once_had(tmp_path):
    model = specialised(2, tied=True)
    model.out_head = torch.nn.Linear(64, 2)
    model.out_head.bias.data[0] = 50
    assert measured(model, tmp_path / "w.pth") == 2


def test_heads_too_small_to_accept_are_not_taken_for_larger_ones(tmp_path):
    assert measured(specialised(8), tmp_path / "w.pth") is None


def test_the_question_offers_no_count_to_guess_with(tmp_path):
    path = saved(GPTModel(BOOK_CONFIG | {"emb_dim": 192}).state_dict(), tmp_path / "w.pth")
    with pytest.raises(
        hf_gpt2_port.MissingSettingError, match=r"n_head= \D* Do not guess\D*192\D*$"
    ):
        hf_gpt2_port.load(path)
