"""Write a Hugging Face folder with save_pretrained, without ever holding the whole model.

Tensors are held in memory one batch at a time. Where there are several batches, each is saved as
two shards at once, because one thread's writing is the slowest step of a conversion.
"""

import errno
import json
import os
import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import accumulate
from pathlib import Path

import torch
from safetensors import SafetensorError
from torch import Tensor
from transformers import GenerationConfig

from hf_gpt2_port.hf_folder.names import SHARD_INDEX, WEIGHTS
from hf_gpt2_port.hf_folder.stock_model import Model, attention, build_model, quiet_transformers
from hf_gpt2_port.model.checkpoint import Checkpoint, stored_name
from hf_gpt2_port.model.tensors import Tensors
from hf_gpt2_port.plumbing import progress
from hf_gpt2_port.plumbing.memory import dense, reusing_memory
from hf_gpt2_port.plumbing.paths import write_json
from hf_gpt2_port.tokenization.self_padding import padding_itself
from hf_gpt2_port.tokenization.writing import write_tokenizer

Shard = list[str]


def save_folder(checkpoint: Checkpoint, folder: Path, max_shard_size: int) -> None:
    """Write the weights, the configs and the tokenizer."""
    with quiet_transformers():
        _save_model(checkpoint, folder, max_shard_size)
    config = folder / "config.json"
    if attention(checkpoint) == "eager":  # saving leaves this key out
        entries = json.loads(config.read_bytes()) | {"_attn_implementation": "eager"}
        write_json(config, entries, indent=2)
    for weights in folder.glob("*.safetensors"):  # written as 0600, whatever the umask
        shutil.copymode(config, weights)
    sizes, vocabulary = checkpoint.sizes, checkpoint.vocabulary
    if vocabulary and checkpoint.padded_length:
        vocabulary = padding_itself(vocabulary, checkpoint.padded_length, sizes.n_positions)
    write_tokenizer(vocabulary, folder, sizes)


def batches(tensors: Tensors, size: int) -> list[list[Shard]]:
    """Group the tensors' names into batches of at most `size` bytes, or of a single tensor."""
    groups: list[list[str]] = []
    room = -1
    for name, tensor in tensors.items():
        if tensor.nbytes > room:
            groups.append([])
            room = size
        groups[-1].append(name)
        room -= tensor.nbytes
    return [groups] if len(groups) == 1 else [_halves(tensors, names) for names in groups]


def _halves(tensors: Tensors, names: list[str]) -> list[Shard]:
    ends = list(accumulate(tensors[name].nbytes for name in names))
    cut = 1 + min(range(len(ends)), key=lambda last: abs(2 * ends[last] - ends[-1]))
    return [half for half in (names[:cut], names[cut:]) if half]


def _save_model(checkpoint: Checkpoint, folder: Path, max_shard_size: int) -> None:
    # config.json takes its dtype from these. It must hold every tensor, or loading would round.
    empty = partial(torch.empty, dtype=checkpoint.dtype, device="meta")
    tensors = checkpoint.tensors
    model = build_model(checkpoint, {name: empty(t.shape) for name, t in tensors.items()})
    # Older releases refuse to save settings that they load, such as a temperature with no sampling.
    generation = getattr(model, "generation_config", None)
    model.generation_config = GenerationConfig()
    plan, total = batches(tensors, max_shard_size), sum(t.nbytes for t in tensors.values())
    count = sum(map(len, plan))
    names = (_file_name(number, count) for number in range(1, count + 1))
    weight_map: dict[str, str] = {}
    with progress.bar("Writing", total) as bar, reusing_memory():
        for batch in plan:
            shards = {next(names): shard for shard in batch}
            _save_batch(model, folder, {n: _computed(checkpoint, s) for n, s in shards.items()})
            weight_map |= {stored_name(key): n for n, shard in shards.items() for key in shard}
            bar.update(sum(tensors[key].nbytes for shard in batch for key in shard))
    if generation:
        generation.to_json_file(folder / "generation_config.json")
    if count > 1:
        metadata = {"total_parameters": model.num_parameters(), "total_size": total}
        write_json(folder / SHARD_INDEX, {"metadata": metadata, "weight_map": weight_map}, indent=2)


def _file_name(number: int, count: int) -> str:
    return WEIGHTS if count == 1 else f"model-{number:05d}-of-{count:05d}.safetensors"


def _computed(checkpoint: Checkpoint, shard: Shard) -> dict[str, Tensor]:
    state, storages = {}, set()
    for name in shard:
        values = dense(checkpoint.tensors[name].load())
        if values.untyped_storage().data_ptr() in storages:  # safetensors refuses sharing
            values = values.clone()
        storages.add(values.untyped_storage().data_ptr())
        state[stored_name(name)] = values
    return state


def _save_batch(model: Model, folder: Path, states: dict[str, dict[str, Tensor]]) -> None:
    """Save shards side by side, each to a folder of its own as if it were the whole model."""
    parts = [folder / f"{name}.part" for name in states]
    with ThreadPoolExecutor() as writers:
        list(writers.map(partial(_save_shard, model), parts, states.values()))
    for name, part in zip(states, parts, strict=True):
        (part / WEIGHTS).rename(folder / name)
        for config in part.iterdir():  # the same each time
            config.replace(folder / config.name)
        part.rmdir()


def _save_shard(model: Model, folder: Path, state: dict[str, Tensor]) -> None:
    try:
        model.save_pretrained(folder, state_dict=state, max_shard_size=sys.maxsize)
    except SafetensorError as error:
        number = re.search(r"os error (\d+)", str(error))
        code = int(number[1]) if number else errno.EIO
        raise OSError(code, os.strerror(code)) from error
