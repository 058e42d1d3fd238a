"""The stored tensors against the Checkpoint's, bit for bit, with a diagnosis of each difference."""

import re
from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from hf_gpt2_port.containers.opening import open_weights
from hf_gpt2_port.containers.source_files import SourceFiles
from hf_gpt2_port.errors import CheckpointError, some
from hf_gpt2_port.hf_folder.names import SHARD_INDEX, WEIGHTS
from hf_gpt2_port.model.checkpoint import EMBEDDING, LM_HEAD, MASKS, Checkpoint
from hf_gpt2_port.model.tensors import LazyTensor, Tensors, dtype_name, holds, same_bits
from hf_gpt2_port.plumbing import progress

BLOCK = re.compile(r"h\.(\d+)\.(.+)")


def stored_tensors(folder: Path, scratch: Path) -> dict[str, LazyTensor]:
    """Map a folder's tensors under GPT2Model's names, less any stored masks."""
    path = next(
        (folder / name for name in (WEIGHTS, SHARD_INDEX) if (folder / name).is_file()), None
    )
    if path is None or not (folder / "config.json").is_file():
        raise CheckpointError(
            f"{folder} is not a folder with config.json and model.safetensors. "
            "To check weights in another format, convert them first."
        )
    return {
        key.removeprefix("transformer."): tensor
        for key, tensor in open_weights(path, SourceFiles(scratch)).tensors.items()
        if not re.search(MASKS, key)
    }


def compare_tensors(checkpoint: Checkpoint, stored: Tensors) -> list[str]:
    """List how the stored tensors differ from a Checkpoint's."""
    expected = dict(checkpoint.tensors)
    if LM_HEAD in stored and checkpoint.head_name == EMBEDDING:  # a tied head may be saved twice
        expected[LM_HEAD] = expected[EMBEDDING]
    faults = {name: "is not in the checkpoint" for name in stored if name not in expected}
    for name in progress.track(expected, "Comparing"):
        if name not in stored:
            faults[name] = "is missing"
        elif not holds(stored[name].load(), expected[name]):
            faults[name] = _diagnose(name, stored[name].load(), expected)
    if faults.get(LM_HEAD) == "is missing":
        faults[LM_HEAD] += ": the checkpoint's head is not tied to the embedding, and was dropped"
    return _merged(faults, checkpoint.sizes.n_layer)


def _diagnose(name: str, found: Tensor, expected: Tensors) -> str:
    wanted = expected[name].load()
    if wanted.ndim == 2 and same_bits(found, wanted.T):
        return "is the transpose of what it should be"
    if found.shape != wanted.shape:
        return f"has the shape {list(found.shape)}, not {list(wanted.shape)}"
    if found.dtype != wanted.dtype:
        return f"is {dtype_name(found.dtype)}, not {dtype_name(wanted.dtype)}"
    if not all(end.isfinite() for end in found.aminmax()):
        return "has NaN or infinite values"
    own = BLOCK.fullmatch(name)
    for other, tensor in expected.items():
        theirs = BLOCK.fullmatch(other)
        is_kin = own and theirs and own[2] == theirs[2]
        could_be = is_kin or (
            tensor.shape == found.shape and (not theirs or (own and own[1] == theirs[1]))
        )
        if other != name and could_be and same_bits(found, tensor.load()):
            holder = f"block {theirs[1]}" if theirs and is_kin else other
            return f"holds the values of {holder}"
    return "has other values than the checkpoint's"


def _merged(faults: Mapping[str, str], n_layer: int) -> list[str]:
    """Make one line of a fault that a tensor has in many blocks, or many tensors in a block."""
    lines = []
    blocks: dict[tuple[str, str], list[str]] = {}
    for name, fault in faults.items():
        if match := BLOCK.fullmatch(name):
            blocks.setdefault((match[2], fault), []).append(match[1])
        else:
            lines.append(f"{name} {fault}")
    parts: dict[tuple[str, str], list[str]] = {}
    for (part, fault), numbers in blocks.items():
        everywhere = sorted(numbers, key=int) == [str(number) for number in range(n_layer)]
        where = "every block" if everywhere else f"block{'s' * (len(numbers) > 1)} {some(numbers)}"
        parts.setdefault((fault, where), []).append(part)
    for (fault, where), names in parts.items():
        if len(names) == 1:
            lines.append(f"{names[0]} {fault} in {where}")
        else:
            lines.append(f"in {where}, each of {some(names, 4)} {fault}")
    return lines
