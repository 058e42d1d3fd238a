"""What a trainer's format can hold, and what writes it."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from hf_gpt2_port.errors import UsageError
from hf_gpt2_port.formats.toolkit.layout import Layout
from hf_gpt2_port.model.activations import GELU_FORMS, canonical
from hf_gpt2_port.model.checkpoint import LM_HEAD, Checkpoint
from hf_gpt2_port.model.tensors import Tensors, dtype_name


@dataclass(frozen=True)
class Export:
    """The way back to a trainer, which runs its format's layout backwards."""

    file_name: str
    # Writes the weights to the path, and whatever else the trainer needs beside it.
    write: Callable[[Checkpoint, Path], None]
    # What the trainer must be told, given where the weights are.
    instructions: Callable[[Checkpoint, Path], str]
    dtypes: tuple[torch.dtype, ...] = (torch.float32, torch.float16, torch.bfloat16)
    holds_own_head: bool = False
    # The kind of tokenizer that the trainer can read from files, if any.
    tokenizer_kind: str | None = None
    is_one_file: bool = True
    require_installed: Callable[[], object] = lambda: None

    def require_holds(self, checkpoint: Checkpoint, name: str, own_activation: str) -> None:
        """Refuse a model that the trainer of this name and activation cannot compute."""
        sizes, settings = checkpoint.sizes, checkpoint.settings
        dtypes = {tensor.dtype for tensor in checkpoint.tensors.values()}
        held = " or ".join(map(dtype_name, self.dtypes))
        activation, usual_inner = settings.activation_function, 4 * sizes.n_embd
        computable = GELU_FORMS if own_activation in GELU_FORMS else [own_activation]
        must_tie = not self.holds_own_head
        obstacles = {
            "a head that is not tied to the embedding": must_tie and LM_HEAD in checkpoint.tensors,
            "a classifier's head": must_tie and checkpoint.is_classifier,
            f"an MLP of width {sizes.n_inner}, not {usual_inner}": sizes.n_inner != usual_inner,
            f"the activation {activation}": canonical(activation) not in computable,
            f"a norm epsilon of {settings.layer_norm_epsilon}": settings.layer_norm_epsilon != 1e-5,
            "another attention scale": not settings.has_usual_attention_scale,
        }
        if found := [obstacle for obstacle, present in obstacles.items() if present]:
            raise UsageError(
                f"{name} cannot hold {checkpoint.origin}, which has {', and '.join(found)}. "
                "Choose another target, or keep it as a Hugging Face folder."
            )
        if len(dtypes) > 1 or not dtypes <= set(self.dtypes):
            raise UsageError(
                f"{name} holds {held}, but {checkpoint.origin} has "
                f"{' and '.join(sorted(map(dtype_name, dtypes)))}. Pass --dtype to cast it."
            )


def without_unused_biases(tensors: Tensors, ending: str) -> Tensors:
    """Leave out the biases with this ending if all are zero. Otherwise return `tensors`."""
    rest = {name: tensor for name, tensor in tensors.items() if not name.endswith(ending)}
    biases = (tensor.load() for name, tensor in tensors.items() if name not in rest)
    return tensors if any(bias.any() or bias.signbit().any() for bias in biases) else rest


def state_dict(layout: Layout, tensors: Tensors) -> dict[str, torch.Tensor]:
    """Return the tensors under the trainer's names and in its arrangement, all in memory."""
    return {name: tensor.owned() for name, tensor in layout.to_native(tensors).items()}
