from dataclasses import replace

import pytest
import torch
from torch import nn
from transformers import AutoModel

import hf_gpt2_port
from hf_gpt2_port.containers.source_files import SourceFiles
from hf_gpt2_port.model.tensors import LazyTensor
from hf_gpt2_port.sources.reading import read_source
from hf_gpt2_port.transforms.folds import fold
from tests.support.cases import CASES
from tests.support.models import IDS, bare_state, book_model, randomised, saved


@pytest.mark.parametrize(
    "outputs", [1, 2, 16, 40, 96], ids=lambda n: f"{n} outputs from a width of 16"
)
def test_a_heads_bias_folds_exactly_whatever_its_rank(outputs, tmp_path):
    model = book_model()
    model.out_head = randomised(nn.Linear(16, outputs))
    converted = hf_gpt2_port.load(saved(model.state_dict(), tmp_path / "w.pth"), n_head=4)
    head = converted.lm_head if outputs == 96 else converted.score
    assert torch.allclose(head(converted.transformer(IDS)[0]), model(IDS), atol=1e-5)


@pytest.mark.parametrize("has_head_bias", [False, True])
def test_projections_fold_when_the_blocks_are_wider_than_the_embedding(has_head_bias, tmp_path):
    state, options = bare_state("transformer-lm")
    body = hf_gpt2_port.load(
        saved(state, tmp_path / "body.pt"), pad_vocab=False, **options
    ).transformer
    nn.init.zeros_(body.wpe.weight)
    into, back = randomised(nn.Linear(10, 24)), randomised(nn.Linear(24, 10))
    tokens, positions = state["wte.weight"][:, :10], state["wpe.weight"][:, :10]
    wanted = back(body(inputs_embeds=into(tokens[IDS] + positions[: IDS.shape[1]]))[0]) @ tokens.T

    if has_head_bias:
        state["lm_head.bias"] = torch.linspace(-1, 1, len(tokens))
        wanted += state["lm_head.bias"]
    state |= {"wte.weight": tokens, "wpe.weight": positions}
    state |= into.state_dict(prefix="in_proj.") | back.state_dict(prefix="out_proj.")
    path = saved(state, tmp_path / "w.pt")
    assert torch.allclose(
        hf_gpt2_port.load(path, **options)(IDS).logits[..., :250], wanted, atol=1e-5
    )
    assert "last hidden state" in hf_gpt2_port.inspect(path, **options).limits[0]


def test_a_tensor_that_no_fold_claims_is_an_error(tmp_path):
    draft = read_source(CASES["transformer-lm-projected"].source, SourceFiles(tmp_path), {})
    assert draft.unfolded and not fold(draft).unfolded
    stray = {"h.0.gate": LazyTensor.zeros((1,), torch.float32)}
    with pytest.raises(hf_gpt2_port.CheckpointError, match=r"cannot be folded in \(h.0.gate\)"):
        fold(replace(draft, unfolded=draft.unfolded | stray))


def test_tying_is_decided_by_every_value(tmp_path):
    state = book_model().state_dict()
    state["out_head.weight"] = state["tok_emb.weight"].clone()
    assert hf_gpt2_port.load(saved(state, tmp_path / "a.pth"), n_head=4).config.tie_word_embeddings
    state["out_head.weight"][-1, -1] += 1e-6
    assert not hf_gpt2_port.load(
        saved(state, tmp_path / "b.pth"), n_head=4
    ).config.tie_word_embeddings


def test_a_float32_norm_in_a_half_model_is_not_rounded(tmp_path, out):
    state = {k: t if "norm" in k else t.half() for k, t in book_model().state_dict().items()}
    hf_gpt2_port.convert(saved(state, tmp_path / "w.pth"), out, n_head=4)
    assert torch.equal(AutoModel.from_pretrained(out).ln_f.weight, state["final_norm.scale"])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_the_cost_of_a_cast_is_reported_apart(dtype, tmp_path, out):
    path = saved(book_model().state_dict(), tmp_path / "w.pth")
    report = hf_gpt2_port.convert(path, out, n_head=4, dtype=dtype)
    assert report.model["dtype"] == dtype
    assert report.verification["log_prob_error"] < 1e-5 < report.verification["cast_error"] < 0.5
    assert hf_gpt2_port.verify(path, out).model["dtype"] == dtype
