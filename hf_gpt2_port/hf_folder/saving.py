"""Write a Hugging Face folder with save_pretrained, without ever holding the whole model.

Tensors are held in memory one batch at a time. Where there are several batches, each is saved as
two shards at once, because one thread's writing is the slowest step of a conversion. Importing
transformers takes as long, so only the last shard waits for it: the others go straight to
safetensors, as save_pretrained would send them.
"""

import errno
import json
import os
import re
import shutil
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import accumulate
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from hf_gpt2_port.hf_folder.names import SHARD_INDEX, WEIGHTS
from hf_gpt2_port.model.checkpoint import Checkpoint, stored_name
from hf_gpt2_port.model.tensors import Tensors
from hf_gpt2_port.plumbing import progress
from hf_gpt2_port.plumbing.memory import dense, reusing_memory, trim_heap
from hf_gpt2_port.plumbing.paths import write_json
from hf_gpt2_port.tokenization.self_padding import padding_itself
from hf_gpt2_port.tokenization.writing import write_tokenizer

Shard = list[str]
State = dict[str, Tensor]


def save_folder(checkpoint: Checkpoint, folder: Path, max_shard_size: int) -> None:
    """Write the weights, the configs and the tokenizer."""
    folder.mkdir(exist_ok=True)
    with _as_os_errors():
        _save_model(checkpoint, folder, max_shard_size)
    for weights in folder.glob("*.safetensors"):  # written as 0600, whatever the umask
        shutil.copymode(folder / "config.json", weights)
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
    tensors = checkpoint.tensors
    plan, total = batches(tensors, max_shard_size), sum(t.nbytes for t in tensors.values())
    count = sum(map(len, plan))
    paths = (folder / _file_name(number, count) for number in range(1, count + 1))
    weight_map: dict[str, str] = {}
    with progress.bar("Writing", total) as bar, reusing_memory():
        for batch in plan:
            shards = {next(paths): shard for shard in batch}
            _save_batch(checkpoint, shards, is_last=batch is plan[-1])
            weight_map |= {stored_name(key): p.name for p, s in shards.items() for key in s}
            bar.update(sum(tensors[key].nbytes for shard in batch for key in shard))
    if count > 1:
        metadata = {"total_parameters": checkpoint.parameters, "total_size": total}
        write_json(folder / SHARD_INDEX, {"metadata": metadata, "weight_map": weight_map}, indent=2)


def _file_name(number: int, count: int) -> str:
    return WEIGHTS if count == 1 else f"model-{number:05d}-of-{count:05d}.safetensors"


def _computed(checkpoint: Checkpoint, shard: Shard) -> State:
    state, storages = {}, set()
    for name in shard:
        values = dense(checkpoint.tensors[name].load())
        if values.untyped_storage().data_ptr() in storages:  # safetensors refuses sharing
            values = values.clone()
        storages.add(values.untyped_storage().data_ptr())
        state[stored_name(name)] = values
    return state


def _save_batch(checkpoint: Checkpoint, shards: dict[Path, Shard], *, is_last: bool) -> None:
    trim_heap()
    *others, (path, shard) = shards.items()
    save = partial(_save_pretrained, checkpoint) if is_last else _save_shard
    with ThreadPoolExecutor(1) as helper:  # whose end lets go of its tensors
        jobs = [helper.submit(_save_shard, _computed(checkpoint, s), p) for p, s in others]
        save(_computed(checkpoint, shard), path)
    for job in jobs:
        job.result()


def _save_shard(state: State, path: Path) -> None:
    save_file(state, path, metadata={"format": "pt"})


def _save_pretrained(checkpoint: Checkpoint, state: State, path: Path) -> None:
    """Load the shapes into a stock model, and have it save its configs and these tensors."""
    from hf_gpt2_port.hf_folder.stock_model import attention, build_model, quiet_transformers

    # config.json takes its dtype from these. It must hold every tensor, or loading would round.
    empty = partial(torch.empty, dtype=checkpoint.dtype, device="meta")
    part = path.with_suffix(".part")  # save_pretrained would delete the other shards
    with quiet_transformers():
        model = build_model(checkpoint, {n: empty(t.shape) for n, t in checkpoint.tensors.items()})
        # Older releases refuse to save settings that they load, such as an unused temperature.
        if generation := getattr(model, "generation_config", None):
            model.generation_config = type(generation)()
        model.save_pretrained(part, state_dict=state, max_shard_size=sys.maxsize)
        if generation:
            generation.to_json_file(part / "generation_config.json")
    if attention(checkpoint) == "eager":  # saving leaves this key out
        entries = json.loads((part / "config.json").read_bytes())
        write_json(part / "config.json", entries | {"_attn_implementation": "eager"}, indent=2)
    for file in part.iterdir():
        file.rename(path if file.name == WEIGHTS else path.with_name(file.name))
    part.rmdir()


@contextmanager
def _as_os_errors() -> Iterator[None]:
    try:
        yield
    except SafetensorError as error:
        number = re.search(r"os error (\d+)", str(error))
        code = int(number[1]) if number else errno.EIO
        raise OSError(code, os.strerror(code)) from error
