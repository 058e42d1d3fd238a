"""A state dict for the book's GPTModel, and the config that builds it."""

from pathlib import Path
from typing import Any

import torch

from hf_gpt2_port.checkpoint import SCORE, Checkpoint
from hf_gpt2_port.formats import scratch
from hf_gpt2_port.targets.base import (
    TORCH_DTYPES,
    Target,
    save_torch,
    state_dict,
    without_unused_biases,
)
from hf_gpt2_port.tokenization.writing import write_json


def config(checkpoint: Checkpoint) -> dict[str, Any]:
    sizes, tensors = checkpoint.sizes, checkpoint.tensors
    return {
        "vocab_size": sizes.vocab_size,
        "context_length": sizes.n_positions,
        "emb_dim": sizes.n_embd,
        "n_heads": checkpoint.n_head,
        "n_layers": sizes.n_layer,
        "drop_rate": checkpoint.settings.resid_pdrop,
        "qkv_bias": without_unused_biases(tensors, "c_attn.bias") is tensors,
    }


def weights(checkpoint: Checkpoint) -> dict[str, torch.Tensor]:
    layouts = scratch.CLASSIFIER_LAYOUTS if checkpoint.is_classifier else scratch.LAYOUTS
    state = state_dict(layouts[0], without_unused_biases(checkpoint.tensors, "c_attn.bias"))
    state.setdefault("out_head.weight", state["tok_emb.weight"])
    if checkpoint.is_classifier:
        head = checkpoint.tensors[SCORE]
        state["out_head.bias"] = torch.zeros(head.shape[0], dtype=head.dtype)
    context = checkpoint.sizes.n_positions
    mask = torch.ones(context, context).triu(1)
    return state | {f"trf_blocks.{n}.att.mask": mask for n in range(checkpoint.sizes.n_layer)}


def write(checkpoint: Checkpoint, path: Path) -> None:
    save_torch(weights(checkpoint), path)
    write_json(path.with_name(scratch.config_name(path)), config(checkpoint), indent=2)


def instructions(checkpoint: Checkpoint, path: Path) -> str:
    lines = [f"model = GPTModel({config(checkpoint)})"]
    if checkpoint.is_classifier:
        classes, width = checkpoint.tensors[SCORE].shape
        lines.append(f"model.out_head = torch.nn.Linear({width}, {classes})")
    return "\n".join([*lines, f"model.load_state_dict(torch.load({str(path)!r}))"])


TARGET = Target("scratch", "model.pth", write, instructions, TORCH_DTYPES, holds_own_head=True)
