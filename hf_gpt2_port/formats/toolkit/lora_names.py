"""How peft, loralib and the book spell a layer that has a LoRA adapter."""

import re
from dataclasses import dataclass

from hf_gpt2_port.errors import MERGE_IT, CheckpointError, some
from hf_gpt2_port.model.tensors import LazyTensor, Tensors

FACTOR = re.compile(
    r"(?P<layer>.+)\.lora(?P<style>\.|_|_embedding_)(?P<side>[AB])"
    r"(\.(?P<adapter>(?!weight$|bias$)[^.]+))?(\.weight)?"
)
# peft trains a copy of a module in modules_to_save, and keeps the original beside it.
COPY, ORIGINAL = (
    re.compile(r"\.modules_to_save(\.(?!weight$|bias$)[^.]+)?(?=\.)"),
    ".original_module.",
)


@dataclass(frozen=True)
class Factors:
    """A layer's adapter, which adds up @ down to its [out, in] matrix."""

    down: LazyTensor
    up: LazyTensor


def adapted_layers(tensors: Tensors) -> set[str]:
    """Name the layers that have any part of an adapter."""
    return {found["layer"] for found in map(FACTOR.fullmatch, tensors) if found}


def without_factors(tensors: Tensors) -> dict[str, LazyTensor]:
    """Return all other tensors, under the names that they would have without adapters."""
    layers, base = adapted_layers(tensors), {}
    for key, tensor in tensors.items():
        wrapped = re.fullmatch(r"(.+)\.(?:base_layer|linear)(\.\w+)", key)
        if wrapped and wrapped[1] in layers:
            base[wrapped[1] + wrapped[2]] = tensor
        elif not FACTOR.fullmatch(key) and not (layers and ORIGINAL in key):
            base[COPY.sub("", key) if layers else key] = tensor
    return base


def factors_of(origin: str, tensors: Tensors) -> dict[str, Factors]:
    """Pair the factors by their layer."""
    found = [match for match in map(FACTOR.fullmatch, tensors) if match]
    if len(names := sorted({match["adapter"] or "" for match in found})) > 1:
        raise CheckpointError(
            f"{origin} has several LoRA adapters ({some(names)}), and does not show which is used.",
            "Save the one that you want with peft's save_pretrained, and convert that.",
        )
    sides = {(match["layer"], match["side"]): match for match in found}
    factors = {}
    for layer in dict.fromkeys(layer for layer, _ in sides):
        pair = [tensors[sides[layer, s][0]] for s in "AB" if (layer, s) in sides]
        if len(pair) < 2 or any(len(t.shape) != 2 or 0 in t.shape for t in pair):
            raise CheckpointError(
                f"In {origin}, {layer} lacks one of its two LoRA matrices, or has an empty one.",
                "Save it again, from the whole model and not from one rank's part of it.",
            )
        if not all(tensor.dtype.is_floating_point for tensor in pair):
            raise CheckpointError(f"In {origin}, the adapter of {layer} is quantised.", MERGE_IT)
        is_books = sides[layer, "A"]["style"] == "."  # it keeps both as [in, out]
        factors[layer] = Factors(*(t.transposed() if is_books else t for t in pair))
    return factors
