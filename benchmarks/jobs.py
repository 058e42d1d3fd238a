"""The jobs that have no command of their own: `python benchmarks/jobs.py NAME ARGUMENT...`.

Each imports what it needs by itself, because that is part of what is timed.
"""

import json
import re
import shutil
import sys
from pathlib import Path
from typing import Any


def usual_script(checkpoint: str, stock_model: str, output: str) -> None:
    """Load the checkpoint whole, load a stock model of its size, copy the weights over, save."""
    import torch
    from transformers import GPT2LMHeadModel

    state = {}
    for key, tensor in torch.load(checkpoint, map_location="cpu")["state_dict"].items():
        name = re.sub(r"\.b$", ".bias", re.sub(r"\.g$", ".weight", key)).replace("blocks.", "h.")
        state[name] = tensor.T if name.startswith("h.") and tensor.ndim == 2 else tensor
    model: Any = GPT2LMHeadModel.from_pretrained(stock_model)
    missing = model.config.vocab_size - len(state["wte.weight"])
    state["wte.weight"] = torch.nn.functional.pad(state["wte.weight"], (0, 0, 0, missing))
    model.transformer.load_state_dict(state, strict=False)
    model.save_pretrained(output)


def floor(checkpoint: str, output: str) -> None:
    """Do what no converter built on transformers can avoid: import it, and copy the weights."""
    import gc
    import os

    gc.disable()
    from transformers import GPT2LMHeadModel  # noqa: F401

    shutil.copy(checkpoint, output)
    os._exit(0)


def books_loader(folder: str) -> None:
    """Fill a GPTModel with llms-from-scratch, less its requests for the files' sizes."""
    import tensorflow as tf
    from llms_from_scratch import ch04, ch05

    settings = json.loads(Path(folder, "hparams.json").read_text())
    params = ch05.load_gpt2_params_from_tf_ckpt(tf.train.latest_checkpoint(folder), settings)
    ch05.load_weights_into_gpt(ch04.GPTModel(_config(settings)), params)


def our_loader(folder: str) -> None:
    """Fill a GPTModel with our functions of the book's names."""
    from hf_gpt2_port import GPTModel, download_and_load_gpt2, load_weights_into_gpt

    settings, params = download_and_load_gpt2(Path(folder).name, Path(folder).parent)
    load_weights_into_gpt(GPTModel(_config(settings)), params)


def from_checkpoint(folder: str) -> None:
    """Build a GPTModel straight from the checkpoint."""
    from hf_gpt2_port import GPTModel

    GPTModel.from_checkpoint(folder)


def _config(settings: dict[str, int]) -> dict[str, Any]:
    names = {
        "vocab_size": "n_vocab",
        "context_length": "n_ctx",
        "emb_dim": "n_embd",
        "n_heads": "n_head",
        "n_layers": "n_layer",
    }
    return {ours: settings[theirs] for ours, theirs in names.items()} | {
        "drop_rate": 0.0,
        "qkv_bias": True,
    }


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
