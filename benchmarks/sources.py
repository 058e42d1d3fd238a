"""Checkpoints with generated weights: `python -m benchmarks.sources KIND SIZE FOLDER`."""

import json
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any
from zipfile import ZIP_DEFLATED, ZipFile

import h5py
import msgpack
import numpy as np
import torch

from hf_gpt2_port.checkpoint import EMBEDDING, Checkpoint, Settings, Sizes
from hf_gpt2_port.files import SourceFiles
from hf_gpt2_port.formats import hf_flax, hf_tf, transformer_lm
from hf_gpt2_port.sources.tokenizer_choice import with_gpt2_tokenizer
from hf_gpt2_port.targets import llmc, nanogpt, openai_tf, scratch
from hf_gpt2_port.targets.base import state_dict
from hf_gpt2_port.tensors import LazyTensor
from hf_gpt2_port.tokenization.vocabulary import GPT2_VOCAB_SIZE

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


def sizes(size: str) -> Sizes:
    width, layers = SIZES[size]
    return Sizes(GPT2_VOCAB_SIZE, 1024, width, layers, 4 * width)


def generated(size: str) -> Checkpoint:
    def tensor(seed: int, name: str, shape: tuple[int, ...]) -> LazyTensor:
        def load() -> torch.Tensor:
            noise = torch.rand(shape, generator=torch.Generator().manual_seed(seed))
            return noise.sub_(0.5).mul_(0.07).add_("ln_" in name and "weight" in name)

        return LazyTensor(shape, torch.float32, load)

    shapes = sizes(size).shapes()
    tensors = {name: tensor(n, name, shape) for n, (name, shape) in enumerate(shapes.items())}
    settings = Settings(n_head=SIZES[size][0] // 64)
    return Checkpoint(size, tensors, settings=settings, implies_gpt2_tokenizer=True)


def write_transformer_lm(checkpoint: Checkpoint, folder: Path, *, is_zip: bool = True) -> None:
    embedding = checkpoint.tensors[EMBEDDING].narrowed(0, 0, GERMAN_VOCAB_SIZE)
    state = state_dict(transformer_lm.LAYOUT, {**checkpoint.tensors, EMBEDDING: embedding})
    torch.save({"state_dict": state}, folder / "model.pt", _use_new_zipfile_serialization=is_zip)
    (folder / "params.json").write_text(json.dumps({"hparams": {"n_head": checkpoint.n_head}}))


def write_openai_tf(checkpoint: Checkpoint, folder: Path) -> None:
    checkpoint = with_gpt2_tokenizer(checkpoint, SourceFiles(folder), {})
    openai_tf.write(checkpoint, folder / "model.ckpt.index")


def write_scratch(checkpoint: Checkpoint, folder: Path) -> None:
    """With an untied head, as the book trains it."""
    head = LazyTensor.of(checkpoint.tensors[EMBEDDING].load().flip(0))
    scratch.write(checkpoint.with_tensors({"lm_head.weight": head}), folder / "model.pth")


def write_nanogpt(checkpoint: Checkpoint, folder: Path) -> None:
    """With AdamW's two moments, which triple the file. NumPy's zeros take no memory."""
    nanogpt.write(checkpoint, folder / "weights.pt")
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
    from hf_gpt2_port.output.saving import save_folder

    save_folder(checkpoint, folder, max_shard_size=2**40)


def write_hdf5(checkpoint: Checkpoint, folder: Path) -> None:
    with h5py.File(folder / "tf_model.h5", "w") as file:
        for name, tensor in hf_tf.LAYOUTS[0].to_native(checkpoint.tensors).items():
            file[name] = tensor.owned().numpy()
    _write_config(checkpoint, folder)


def write_msgpack(checkpoint: Checkpoint, folder: Path) -> None:
    tree: dict[str, Any] = {}
    for name, tensor in hf_flax.LAYOUTS[0].to_native(checkpoint.tensors).items():
        *parents, leaf = name.split(".")
        node = tree
        for key in parents:
            node = node.setdefault(key, {})
        array = (tensor.shape, "float32", tensor.owned().numpy().tobytes())
        node[leaf] = msgpack.ExtType(1, msgpack.packb(array))
    (folder / "flax_model.msgpack").write_bytes(msgpack.packb(tree))
    _write_config(checkpoint, folder)


def write_zipped(checkpoint: Checkpoint, folder: Path) -> None:
    run = folder / "run"
    run.mkdir()
    write_transformer_lm(checkpoint, run)
    with ZipFile(folder / ZIP_NAME, "w", ZIP_DEFLATED, compresslevel=1) as archive:
        for path in run.iterdir():
            archive.write(path, path.name)
    shutil.rmtree(run)


def _write_config(checkpoint: Checkpoint, folder: Path) -> None:
    (folder / "config.json").write_text(json.dumps({"n_head": checkpoint.n_head}))


WRITERS: dict[str, Callable[[Checkpoint, Path], None]] = {
    "transformer-lm": write_transformer_lm,
    "transformer-lm-2019": lambda checkpoint, folder: write_transformer_lm(
        checkpoint, folder, is_zip=False
    ),
    "openai-tf": write_openai_tf,
    "scratch": write_scratch,
    "nanogpt": write_nanogpt,
    "safetensors": write_safetensors,
    "hdf5": write_hdf5,
    "msgpack": write_msgpack,
    "llmc": lambda checkpoint, folder: llmc.write(checkpoint, folder / "model.bin"),
    "zip": write_zipped,
}

if __name__ == "__main__":
    kind, size, target = sys.argv[1:]
    Path(target).mkdir(parents=True)
    WRITERS[kind](generated(size), Path(target))
