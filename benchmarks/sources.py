"""Checkpoints with generated weights: `python -m benchmarks.sources KIND SIZE FOLDER`."""

import json
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast
from zipfile import ZIP_DEFLATED, ZipFile

import h5py
import msgpack
import numpy as np
import torch

from benchmarks import sharded
from hf_gpt2_port.containers.source_files import SourceFiles
from hf_gpt2_port.formats import transformer_lm
from hf_gpt2_port.formats.huggingface import hf_flax, hf_tf
from hf_gpt2_port.formats.registry import named
from hf_gpt2_port.formats.toolkit.export import Export, state_dict
from hf_gpt2_port.model.checkpoint import EMBEDDING, Checkpoint, Sizes
from hf_gpt2_port.model.tensors import LazyTensor
from hf_gpt2_port.model.vocabulary import GPT2_VOCAB_SIZE
from hf_gpt2_port.sources.tokenizer_choice import with_gpt2_tokenizer

# Width and layers. Converting the first measures start-up.
SIZES = {
    "tiny": (64, 1),
    "124M": (768, 12),
    "355M": (1024, 24),
    "774M": (1280, 36),
    "1558M": (1600, 48),
}
GERMAN_VOCAB_SIZE = 50000
ZIP_NAME = "run.zip"
Writer = Callable[[Checkpoint, Path], None]


def sizes(size: str) -> Sizes:
    """Return the sizes of the GPT-2 with this name."""
    width, layers = SIZES[size]
    return Sizes(GPT2_VOCAB_SIZE, 1024, width, layers, 4 * width)


def generated(size: str) -> Checkpoint:
    """Return a GPT-2 of this size, with random weights."""

    def tensor(seed: int, name: str, shape: tuple[int, ...]) -> LazyTensor:
        def load() -> torch.Tensor:
            noise = torch.rand(shape, generator=torch.Generator().manual_seed(seed))
            return noise.sub_(0.5).mul_(0.07).add_("ln_" in name and "weight" in name)

        return LazyTensor(shape, torch.float32, load)

    shapes = sizes(size).shapes()
    tensors = {name: tensor(n, name, shape) for n, (name, shape) in enumerate(shapes.items())}
    heads = SIZES[size][0] // 64
    return Checkpoint(origin=size, tensors=tensors, n_head=heads, implies_gpt2_tokenizer=True)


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


def write_nanogpt(checkpoint: Checkpoint, folder: Path) -> None:
    """Write a ckpt.pt with AdamW's moments, which triple it. NumPy's zeros take no memory."""
    exported("nanogpt", checkpoint, folder / "weights.pt")
    saved = torch.load(folder / "weights.pt", mmap=True)
    saved["optimizer"]["state"] = {
        number: {
            key: torch.from_numpy(np.zeros(t.shape, np.float32))
            for key in ("exp_avg", "exp_avg_sq")
        }
        for number, t in enumerate(checkpoint.tensors.values())
    }
    torch.save(saved, folder / "ckpt.pt")
    (folder / "weights.pt").unlink()


def write_safetensors(checkpoint: Checkpoint, folder: Path) -> None:
    """Write a Hugging Face folder with one file of weights."""
    from hf_gpt2_port.hf_folder.saving import save_folder

    save_folder(checkpoint, folder, max_shard_size=2**40)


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
    with ZipFile(folder / ZIP_NAME, "w", ZIP_DEFLATED, compresslevel=1) as archive:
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
    "nanogpt": write_nanogpt,
    "safetensors": write_safetensors,
    "hdf5": with_config(write_hdf5),
    "msgpack": with_config(write_msgpack),
    "llmc": lambda checkpoint, folder: exported("llmc", checkpoint, folder / "model.bin"),
    "zip": write_zipped,
    "peft": write_peft,
    "fsdp": with_config(sharded.write_fsdp),
    "zero3": with_config(sharded.write_zero3),
}

if __name__ == "__main__":
    kind, size, target = sys.argv[1:]
    Path(target).mkdir(parents=True)
    WRITERS[kind](generated(size), Path(target))
