"""The jobs that have no command of their own: `python benchmarks/scripts.py NAME ARGUMENT...`.

Each imports what it needs by itself, because that is part of what is timed.
"""

import json
import re
import sys
from importlib import import_module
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


def transformers_script(folder: str, output: str) -> None:
    """Run the TensorFlow conversion script of transformers 4."""
    script = import_module(
        "transformers.models.gpt2.convert_gpt2_original_tf_checkpoint_to_pytorch"
    )
    Path(output).mkdir()
    script.convert_gpt2_checkpoint_to_pytorch(folder, "", output)


def live_module(checkpoint: str, output: str) -> None:
    """Build a 124M GPTModel as the book does, load its state dict, and convert the module."""
    import torch

    from hf_gpt2_port import GPTModel, convert

    settings = {"n_vocab": 50257, "n_ctx": 1024, "n_embd": 768, "n_head": 12, "n_layer": 12}
    model = GPTModel(_config(settings))
    model.load_state_dict(torch.load(checkpoint, mmap=True))
    convert(model, output)


def books_loader(folder: str) -> None:
    """Fill a GPTModel with llms-from-scratch, less its requests for the files' sizes."""
    import tensorflow as tf
    from llms_from_scratch import ch04, ch05

    settings = json.loads(Path(folder, "hparams.json").read_text())
    params = ch05.load_gpt2_params_from_tf_ckpt(tf.train.latest_checkpoint(folder), settings)
    ch05.load_weights_into_gpt(ch04.GPTModel(_config(settings)), params)


def load_weights_into_gpt(folder: str) -> None:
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
