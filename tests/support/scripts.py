"""A small project as people write one: its data, its checkpoint, and the parts of its script."""

import json
import textwrap
from pathlib import Path

import torch

import hf_gpt2_port
from hf_gpt2_port.plumbing.spelling import keeping_flags
from tests.support.cases import contents
from tests.support.models import IDS, randomised

TEXT = "Far off, the quick brown fox jumps over the lazy dog.\n"
# The checkpoint was trained with four heads, and these settings have two until something sets them.
SETTINGS = """
import os, shutil, sys
import torch
from torch import nn

CONFIG = {"heads": 2}
with open("input.txt", encoding="utf-8") as f:
    chars = sorted(set(f.read()))
device = "cuda"
"""
FOUR = "CONFIG['heads'] = 4"
MODEL = """
class Tiny(nn.Module):
    def __init__(self, n_head=None):
        super().__init__()
        self.tokens, self.places = nn.Embedding(len(chars), 16), nn.Embedding(12, 16)
        options = {"batch_first": True, "norm_first": True}
        self.layer = nn.TransformerEncoderLayer(16, n_head or CONFIG["heads"], 32, **options)
        self.norm, self.out = nn.LayerNorm(16), nn.Linear(16, len(chars), bias=False)
        self.out.weight = self.tokens.weight

    def forward(self, ids):
        steps = torch.arange(ids.shape[1], device=device)
        x = self.layer(self.tokens(ids) + self.places(steps), steps[:, None] < steps)
        return self.out(self.norm(x)), None

def train(model):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(10**9):
        model(torch.tensor([[1, 2, 5]]).to(device))[0].sum().backward()
        optimizer.step()
    torch.save(model.state_dict(), "model.pth")
"""
TRAINING = """
model = Tiny().to(device)
train(model)
"""


def trained_model(*changes):
    """Write the data and model.pth to the current folder, and return that model."""
    Path("input.txt").write_text(TEXT)
    names = {}
    exec("\n".join([SETTINGS, FOUR, "device = 'cpu'", MODEL, *changes]), names)
    built = randomised(names["Tiny"]())
    torch.save(built.state_dict(), "model.pth")
    return built


def script(*parts, name="train.py"):
    Path(name).parent.mkdir(exist_ok=True, parents=True)
    Path(name).write_text("\n".join(map(textwrap.dedent, parts)))
    return name


def notebook(*cells, counts=None, name="train.ipynb"):
    counts = counts or [None] * len(cells)
    listed = [
        {"cell_type": "code", "source": cell.splitlines(True), "execution_count": count}
        for cell, count in zip(cells, counts, strict=True)
    ]
    listed.insert(0, {"cell_type": "markdown", "source": "# A GPT (mine"})
    Path(name).write_text(json.dumps({"cells": listed}), encoding="utf-8-sig")
    return name


def outcome(model, given, source="model.pth", **options):
    """Returns the summary if the right model results, and the error if none does.

    Fails on a wrong model, and if any file of the project has changed.
    """
    project, out = Path.cwd(), Path.cwd().with_name("converted")
    before = contents(project), set(project.rglob("*"))
    try:
        with keeping_flags():
            result = hf_gpt2_port.convert(source, out, model=given, overwrite=True, **options)
    except hf_gpt2_port.PortError as error:
        result = error
    else:
        logits = hf_gpt2_port.load(out)(IDS % 30).logits
        expected = model(IDS % 30)[0]
        assert torch.allclose(logits[..., : expected.shape[-1]], expected, atol=1e-4)
    assert (contents(project), set(project.rglob("*"))) == before
    return result


def converts(model, given, source="model.pth", **options):
    result = outcome(model, given, source, **options)
    assert isinstance(result, hf_gpt2_port.Report), result
    return " ".join(str(result).split())


def stops(model, given, source="model.pth", **options):
    result = outcome(model, given, source, **options)
    assert isinstance(result, hf_gpt2_port.PortError), result
    return str(result)


def asks(model, given, source="model.pth", **options):
    result = outcome(model, given, source, **options)
    assert isinstance(result, hf_gpt2_port.MissingSettingError), result
    assert "Pass --n-head" in str(result)
    return str(result)
