"""The proof covers a module as people use it: on a batch, with its targets, and with padding."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional

import hf_gpt2_port
from hf_gpt2_port.live.tracing import recorder
from tests.support.cases import refusal
from tests.support.models import IDS, randomised


class Small(nn.Module):
    def __init__(self, quirk=None):
        super().__init__()
        self.quirk, self.tokens = quirk, nn.Embedding(96, 16)
        self.places = nn.Parameter(torch.zeros(12, 16))
        self.norm, self.last = nn.LayerNorm(16), nn.LayerNorm(16)
        self.qkv, self.head = nn.Linear(16, 48), nn.Linear(16, 96, bias=False)
        randomised(self)

    def forward(self, ids, labels=None):
        (rows, length), quirk = ids.shape, self.quirk
        places = self.places[:rows, None] if quirk == "places by row" else self.places[:length]
        x = self.tokens(ids) + places + 0 * self.places[torch.arange(length)]
        logits = self.head(self.last(x + self.attend(self.norm(x), ids)))
        if isinstance(quirk, float):
            logits[..., 5] = quirk
        if labels is None:
            return logits
        logits = logits * 3 if quirk == "factor" else logits
        return logits, functional.cross_entropy(logits.flatten(0, 1), labels.flatten())

    def attend(self, x, ids):
        (rows, length), quirk = ids.shape, self.quirk
        q, k, v = (
            part.reshape(rows, 4, length, 4)
            if quirk == "no transpose"
            else part.unflatten(-1, (4, 4)).transpose(1, 2)
            for part in self.qkv(x).chunk(3, -1)
        )
        seen = torch.ones(length, length, dtype=torch.bool).tril()
        if callable(quirk):
            seen = seen & quirk(ids)[:, None, None]
        scores = (q @ k.mT / 2).masked_fill(~seen, -1e9)
        weights = scores.softmax(-2 if quirk == "wrong axis" else -1)
        return (weights @ v).transpose(1, 2).flatten(2)


def test_a_module_that_is_right_only_for_a_batch_of_one(out):
    assert "in a batch" in refusal(Small("places by row"), out)


@pytest.mark.parametrize("quirk", [None, "factor"])
def test_the_logits_are_those_of_the_call_with_targets(quirk, out):
    module = Small(quirk)
    report = hf_gpt2_port.convert(module, out)
    assert torch.allclose(hf_gpt2_port.load(out)(IDS).logits, module(IDS, IDS)[0], atol=1e-4)
    assert ("given targets" in str(report.limits)) == bool(quirk)


@pytest.mark.parametrize(
    ("mask", "ids"),
    [
        (lambda ids: ids.bool(), "0"),
        (lambda ids: ~ids.logical_not(), "0"),
        (lambda ids: ids.sign() > 0.5, "0"),
        (lambda ids: ~torch.isin(ids, torch.tensor([7, 9])), "7, 9"),
    ],
)
def test_a_padding_mask_in_any_spelling_is_noted(mask, ids, out):
    assert f"treats the id {ids} specially" in str(hf_gpt2_port.convert(Small(mask), out).limits)


@pytest.mark.parametrize("value", [-1e4, -1e9, -math.inf])
def test_a_forbidden_token_is_refused_by_name(value, out):
    message = refusal(Small(value), out)
    assert "forbid the id 5" in message and "report" not in message


@pytest.mark.parametrize("quirk", ["no transpose", "wrong axis"])
@pytest.mark.parametrize("returns_last", [False, True])
def test_a_leak_is_named_before_anything_that_it_looks_like(quirk, returns_last, out):
    module = Small(quirk)
    if returns_last:
        whole = module.forward
        module.forward = lambda ids, targets=None: (
            whole(ids)[:, -1:] if targets is None else whole(ids)
        )
    (_, feature, advice) = refusal(module, out).split("\n")
    assert "not causal" in feature and "bug" in advice


def test_a_mistake_of_ours_is_not_blamed_on_the_module(out, monkeypatch):
    monkeypatch.setattr(recorder, "_geometry", lambda: None)
    with pytest.raises(TypeError):
        hf_gpt2_port.convert(Small(), out)


def test_a_mistake_in_the_module_is_its_own(out):
    module = Small(lambda ids: torch.ones_like(ids, colour="red"))
    assert "test_ordinary_use.py" in refusal(module, out)
