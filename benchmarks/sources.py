"""Checkpoints with generated weights: `python -m benchmarks.sources KIND SIZE FOLDER`."""

import json
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast
from zipfile import ZIP_DEFLATED, ZipFile

import h5py
import msgpack
import numpy as np
import torch

from benchmarks import sharded
from benchmarks.own_model import OwnModel
from benchmarks.weights import CONTEXT, HEAD_SIZE, SIZES, able_to_copy, generated
from hf_gpt2_port.containers.source_files import SourceFiles
from hf_gpt2_port.containers.torch_writing import save_torch
from hf_gpt2_port.formats import fairseq, scratch, transformer_lens, transformer_lm
from hf_gpt2_port.formats.huggingface import hf_flax, hf_tf
from hf_gpt2_port.formats.registry import named
from hf_gpt2_port.formats.toolkit.export import Export, state_dict
from hf_gpt2_port.formats.toolkit.layout import Layout
from hf_gpt2_port.hf_folder.saving import save_folder
from hf_gpt2_port.model.checkpoint import EMBEDDING, Checkpoint
from hf_gpt2_port.model.tensors import LazyTensor
from hf_gpt2_port.model.vocabulary import GPT2_VOCAB_SIZE
from hf_gpt2_port.sources.tokenizer_choice import with_gpt2_tokenizer

GERMAN_VOCAB_SIZE = 50000
Writer = Callable[[Checkpoint, Path], None]


def exported(format: str, checkpoint: Checkpoint, path: Path) -> None:
    """Write the weights with a format's own export."""
    cast(Export, named(format, "--to").export).write(checkpoint, path)


def write_transformer_lm(checkpoint: Checkpoint, folder: Path, *, is_zip: bool = True) -> None:
    """Write a transformer-lm run with the German GPT-2's number of tokens."""
    embedding = checkpoint.tensors[EMBEDDING].narrowed(0, 0, GERMAN_VOCAB_SIZE)
    state = state_dict(transformer_lm.LAYOUT, {**checkpoint.tensors, EMBEDDING: embedding})
    torch.save({"state_dict": state}, folder / "model.pt", _use_new_zipfile_serialization=is_zip)
    (folder / "params.json").write_text(json.dumps({"hparams": {"n_head": checkpoint.n_head}}))


def write_openai_tf(checkpoint: Checkpoint, folder: Path) -> None:
    """Write a folder like those of OpenAI's release."""
    checkpoint = with_gpt2_tokenizer(checkpoint, SourceFiles(folder), {})
    exported("openai-tf", checkpoint, folder / "model.ckpt.index")


def write_scratch(checkpoint: Checkpoint, folder: Path) -> None:
    """Write a GPTModel's state dict with an untied head, as the book trains it."""
    head = LazyTensor.of(checkpoint.tensors[EMBEDDING].load().flip(0))
    exported("scratch", checkpoint.with_tensors({"lm_head.weight": head}), folder / "model.pth")


@contextmanager
def amending_nanogpt(checkpoint: Checkpoint, folder: Path) -> Iterator[dict[str, Any]]:
    """Write a ckpt.pt with the contents of our export, as the block leaves them."""
    exported("nanogpt", checkpoint, folder / "weights.pt")
    saved = torch.load(folder / "weights.pt", mmap=True)
    yield saved
    torch.save(saved, folder / "ckpt.pt")
    (folder / "weights.pt").unlink()


def write_nanogpt(checkpoint: Checkpoint, folder: Path) -> None:
    """Write a ckpt.pt with AdamW's moments, which triple it. NumPy's zeros take no memory."""
    with amending_nanogpt(checkpoint, folder) as saved:
        saved["optimizer"]["state"] = {
            number: {
                key: torch.from_numpy(np.zeros(t.shape, np.float32))
                for key in ("exp_avg", "exp_avg_sq")
            }
            for number, t in enumerate(checkpoint.tensors.values())
        }


def write_validated(checkpoint: Checkpoint, folder: Path) -> None:
    """Write a nanoGPT run with its validation data, on which it has the loss of guessing."""
    config = {"dataset": "noise", "block_size": CONTEXT, "eval_iters": 200, "batch_size": 12}
    with amending_nanogpt(checkpoint, folder) as saved:
        saved.update(config=config, best_val_loss=11.0)
    (folder / "data" / "noise").mkdir(parents=True)
    ids = np.random.default_rng(0).integers(GPT2_VOCAB_SIZE, size=2**20, dtype=np.uint16)
    ids.tofile(folder / "data" / "noise" / "val.bin")


def write_run(checkpoint: Checkpoint, folder: Path) -> None:
    """Write two checkpoints of one run."""
    for step in (100, 200):
        exported("nanogpt", checkpoint, folder / f"ckpt_{step}.pt")


def write_bare(checkpoint: Checkpoint, folder: Path) -> None:
    """Write a GPTModel's state dict alone, with weights that show their head count."""
    save_torch(scratch.book_weights(able_to_copy(checkpoint)), folder / "model.pth")


def write_own(checkpoint: Checkpoint, folder: Path) -> None:
    """Write the state dict of a home-made class."""
    torch.save(OwnModel(*SIZES[checkpoint.origin]).state_dict(), folder / "own.pt")


def write_fairseq(checkpoint: Checkpoint, folder: Path) -> None:
    """Write a fairseq language model, whose embedding is scaled and so must be untied."""
    settings = {
        "decoder_embed_dim": checkpoint.sizes.n_embd,
        "decoder_attention_heads": checkpoint.n_head,
        "activation_fn": "gelu",
        "share_decoder_input_output_embed": True,
    }
    state = fairseq.LAYOUT.to_native(checkpoint.tensors)
    save_torch({"model": state, "cfg": {"model": settings}}, folder / "checkpoint_last.pt")


def write_lens(checkpoint: Checkpoint, folder: Path) -> None:
    """Write a HookedTransformer, which has an axis for the heads and a bias on its logits."""
    rows, width, heads = GPT2_VOCAB_SIZE, checkpoint.sizes.n_embd, checkpoint.n_head
    head = {"lm_head.weight": checkpoint.tensors[EMBEDDING].transposed()}
    state = Layout(transformer_lens.LAYOUT.renames).to_native({**checkpoint.tensors, **head})
    for name, tensor in state.items():
        if name.endswith(("W_Q", "W_K", "W_V", "W_O")):
            state[name] = tensor.reshaped(
                heads, *((HEAD_SIZE, width) if name[-1] == "O" else (width, HEAD_SIZE))
            )
        elif name.endswith(("b_Q", "b_K", "b_V")):
            state[name] = tensor.reshaped(heads, HEAD_SIZE)
    save_torch(state | {"unembed.b_U": torch.rand(rows)}, folder / "model.pth")


def write_safetensors(checkpoint: Checkpoint, folder: Path) -> None:
    """Write a Hugging Face folder with one file of weights."""
    save_folder(with_gpt2_tokenizer(checkpoint, SourceFiles(folder), {}), folder, 2**40)


def write_hdf5(checkpoint: Checkpoint, folder: Path) -> None:
    """Write transformers' TensorFlow files."""
    with h5py.File(folder / "tf_model.h5", "w") as file:
        for name, tensor in hf_tf.LAYOUTS[0].to_native(checkpoint.tensors).items():
            file[name] = tensor.owned().numpy()


def write_msgpack(checkpoint: Checkpoint, folder: Path) -> None:
    """Write transformers' Flax files."""
    tree: dict[str, Any] = {}
    for name, tensor in hf_flax.LAYOUTS[0].to_native(checkpoint.tensors).items():
        *parents, leaf = name.split(".")
        node = tree
        for key in parents:
            node = node.setdefault(key, {})
        array = (tensor.shape, "float32", tensor.owned().numpy().tobytes())
        node[leaf] = msgpack.ExtType(1, msgpack.packb(array))
    (folder / "flax_model.msgpack").write_bytes(msgpack.packb(tree))


def write_zipped(checkpoint: Checkpoint, folder: Path) -> None:
    """Write a transformer-lm run into a compressed zip."""
    run = folder / "run"
    run.mkdir()
    write_transformer_lm(checkpoint, run)
    with ZipFile(folder / "run.zip", "w", ZIP_DEFLATED, compresslevel=1) as archive:
        for path in run.iterdir():
            archive.write(path, path.name)
    shutil.rmtree(run)


def write_peft(checkpoint: Checkpoint, folder: Path) -> None:
    """Write a PEFT adapter, with its base in a subfolder."""
    (folder / "base").mkdir()
    write_safetensors(checkpoint, folder / "base")
    sharded.write_adapter(checkpoint, folder, "base")


def with_config(write: Writer) -> Writer:
    """Make a writer leave transformers' config too."""

    def write_both(checkpoint: Checkpoint, folder: Path) -> None:
        write(checkpoint, folder)
        config = {"n_head": checkpoint.n_head}
        (folder / "config.json").write_text(json.dumps(config))

    return write_both


WRITERS: dict[str, Writer] = {
    "transformer-lm": write_transformer_lm,
    "transformer-lm-2019": lambda checkpoint, folder: write_transformer_lm(
        checkpoint, folder, is_zip=False
    ),
    "openai-tf": write_openai_tf,
    "scratch": write_scratch,
    "bare": write_bare,
    "own": write_own,
    "nanogpt": write_nanogpt,
    "validated": write_validated,
    "run": write_run,
    "fairseq": write_fairseq,
    "transformer-lens": write_lens,
    "megatron": sharded.write_megatron,
    "safetensors": write_safetensors,
    "hdf5": with_config(write_hdf5),
    "msgpack": with_config(write_msgpack),
    "llmc": lambda checkpoint, folder: exported("llmc", checkpoint, folder / "model.bin"),
    "zip": write_zipped,
    "peft": write_peft,
    "fsdp": with_config(sharded.write_fsdp),
    "zero3": with_config(sharded.write_zero3),
}


def generate(kind: str, size: str, folder: Path) -> None:
    """Write a source of this kind and size into a new folder."""
    folder.mkdir(parents=True)
    WRITERS[kind](generated(size), folder)


if __name__ == "__main__":
    generate(sys.argv[1], sys.argv[2], Path(sys.argv[3]))
