"""Small random models, and the weights of the torch cases in a form that tests can alter."""

import itertools
import json
import string
import sys
import types
from contextlib import contextmanager

import pytest
import torch
import transformers
from packaging.version import Version
from tokenizers.pre_tokenizers import ByteLevel
from transformers import GPT2Config, GPT2LMHeadModel

from hf_gpt2_port import GPTModel
from tests.support.cases import CASES

needs_recent_libraries = pytest.mark.skipif(
    Version(transformers.__version__) < Version("5.10"),
    reason="it compares with how transformers and the Hub's client behave today",
)
SIZES = {"vocab_size": 96, "n_positions": 16, "n_embd": 16, "n_layer": 2, "n_head": 4}
BOOK_CONFIG = {
    "vocab_size": 96,
    "context_length": 16,
    "emb_dim": 16,
    "n_heads": 4,
    "n_layers": 2,
    "drop_rate": 0.1,
    "qkv_bias": True,
}
IDS = torch.randint(72, (2, 12), generator=torch.Generator().manual_seed(0))
# For each case that is one torch file: that file, the key of its state dict, and what it would
# have to be told without the rest.
TORCH_FILES = {
    "transformer-lm": ("model.pt", "state_dict", {}),
    "scratch-with-optimizer": ("model_and_optimizer.pth", "model_state_dict", {}),
    "scratch-lora": ("model.pth", None, {}),
    "nanogpt-char": ("out-shakespeare-char/ckpt.pt", "model", {"format": "nanogpt"}),
    "build-nanogpt": ("log/model_10000.pt", "model", {"format": "build-nanogpt"}),
    "mingpt": ("model.pt", None, {"format": "mingpt"}),
    "mingpt-2020": ("model.pt", None, {}),
    "hf-legacy-bin": ("pytorch_model.bin", None, {}),
    "loralib-nlg": ("e2e/model.20.pt", "model_state_dict", {}),
    "peft-state-dict": ("model.pt", None, {}),
    "transformer-lens": ("model.pth", None, {}),
    "fairseq-lm": ("checkpoints/checkpoint_last.pt", "model", {"activation": "gelu"}),
    "hf-trainer-lightning": ("epoch=0-step=500.ckpt", "state_dict", {}),
}


class Call:
    """Pickles as a call to `function`."""

    def __init__(self, function, *arguments):
        self.reduced = function, arguments

    def __reduce__(self):
        return self.reduced


def randomised(model, seed=0):
    """Norms and biases too: at ones and zeros they would hide a swap."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            is_scale = parameter.ndim == 1 and name.endswith(("weight", "scale"))
            parameter.copy_(0.25 * torch.randn(parameter.shape, generator=generator) + is_scale)
    return model.eval()


def gpt2(kind=GPT2LMHeadModel, seed=0, **config):
    return randomised(
        kind(GPT2Config(**SIZES | {"bos_token_id": None, "eos_token_id": None} | config)), seed
    )


def book_model(seed=0, **config):
    return randomised(GPTModel(BOOK_CONFIG | config), seed)


def saved(value, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(value, path, **options)
    return path


def trusted_load(path):
    class GPTConfig:
        pass

    with torch.serialization.safe_globals([(GPTConfig, "__main__.GPTConfig")]):
        return torch.load(path, map_location="cpu")


def bare_state(name):
    """A case's state dict by itself, and the options that it then needs."""
    file, key, options = TORCH_FILES[name]
    case = CASES[name]
    tree = trusted_load(case.folder / file)
    return dict(tree[key] if key else tree), case.options | options | {
        "n_head": case.facts["n_head"]
    }


@contextmanager
def class_that_vanishes(*bases):
    """Importable while it is being pickled, and never again."""
    module = sys.modules["vanished"] = types.ModuleType("vanished")
    module.Thing = type("Thing", bases, {"__module__": "vanished"})
    try:
        yield module.Thing
    finally:
        del sys.modules["vanished"]


def gpt2_sized_tokenizer():
    """A byte-level BPE with as many tokens as GPT-2's, to stand in for it."""
    alphabet = sorted(ByteLevel.alphabet())
    pairs = list(itertools.product(string.ascii_letters, repeat=2))
    triples = itertools.product(map("".join, pairs), string.ascii_letters)
    merges = list(itertools.islice(itertools.chain(pairs, triples), 50000))
    tokens = [*alphabet, *map("".join, merges), "<|endoftext|>"]
    return {
        "vocab.json": json.dumps({token: number for number, token in enumerate(tokens)}).encode(),
        "merges.txt": "\n".join(["#version: 0.2", *map(" ".join, merges), ""]).encode(),
    }
