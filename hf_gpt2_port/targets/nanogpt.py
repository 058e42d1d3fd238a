"""A ckpt.pt that nanoGPT's sampler loads, and that its trainer resumes from."""

import pickle
import shlex
from pathlib import Path
from typing import Any

import torch

from hf_gpt2_port.checkpoint import LM_HEAD, Checkpoint
from hf_gpt2_port.layouts.gpt2_names import LINEAR
from hf_gpt2_port.targets.base import (
    TORCH_DTYPES,
    Target,
    save_torch,
    state_dict,
    without_unused_biases,
)
from hf_gpt2_port.tokenization.vocabulary import CHARACTERS

DATASET = "exported"
# train.py's defaults. On resuming, these replace its own, except for the scheduled learning rate.
ADAMW = {"lr": 6e-4, "betas": (0.9, 0.95), "eps": 1e-8}
WEIGHT_DECAY = 0.1


def write(checkpoint: Checkpoint, path: Path) -> None:
    tensors, sizes = without_unused_biases(checkpoint.tensors, ".bias"), checkpoint.sizes
    state = state_dict(LINEAR[0], tensors)
    saved = {
        "model": state | {LM_HEAD: state["transformer.wte.weight"]},
        "optimizer": _fresh_optimizer(list(state.values())),
        "model_args": {
            "n_layer": sizes.n_layer,
            "n_head": checkpoint.n_head,
            "n_embd": sizes.n_embd,
            "block_size": sizes.n_positions,
            "bias": tensors is checkpoint.tensors,
            "vocab_size": sizes.vocab_size,
            "dropout": checkpoint.settings.resid_pdrop,
        },
        "iter_num": 0,
        "best_val_loss": 1e9,
        "config": {},
    }
    if characters := _characters(checkpoint):
        saved["config"] = {"dataset": DATASET}
        table = {
            "vocab_size": len(characters),
            "stoi": characters,
            "itos": {n: c for c, n in characters.items()},
        }
        path.with_name("meta.pkl").write_bytes(pickle.dumps(table))
    save_torch(saved, path)


def instructions(checkpoint: Checkpoint, path: Path) -> str:
    folder = shlex.quote(str(path.parent.absolute()))
    lines = ["# in a checkout of nanoGPT, which loads the file by the name ckpt.pt"]
    if _characters(checkpoint):
        lines.append(f"mkdir -p data/{DATASET} && cp {folder}/meta.pkl data/{DATASET}/")
    resume = f"--init_from=resume --out_dir={folder}"
    block = checkpoint.sizes.n_positions
    return "\n".join(
        [
            *lines,
            f"python sample.py {resume}",
            f"python train.py {resume} --block_size={block} --dataset=YOURS",
        ]
    )


def _characters(checkpoint: Checkpoint) -> dict[str, int]:
    vocabulary = checkpoint.vocabulary
    if vocabulary is None or vocabulary.kind != CHARACTERS:
        return {}
    return {token: number for token, number in vocabulary.ids.items() if len(token) == 1}


def _fresh_optimizer(parameters: list[torch.Tensor]) -> dict[str, Any]:
    """nanoGPT decays its matrices, and keeps the vectors in a second group."""
    matrices = sum(parameter.ndim >= 2 for parameter in parameters)
    groups = [(range(matrices), WEIGHT_DECAY), (range(matrices, len(parameters)), 0.0)]
    return {
        "state": {},
        "param_groups": [
            ADAMW | {"params": list(ids), "weight_decay": decay} for ids, decay in groups
        ],
    }


TARGET = Target(
    "nanogpt", "ckpt.pt", write, instructions, TORCH_DTYPES, "gelu", tokenizer_kind=CHARACTERS
)
