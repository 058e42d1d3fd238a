"""What nanoGPT, build-nanogpt and minGPT share, and the evidence that tells them apart.

All three use Hugging Face's names with nn.Linear's orientation, but not the same GELU.
"""

from dataclasses import dataclass
from typing import Any

from hf_gpt2_port.containers.pickles import fields
from hf_gpt2_port.formats.toolkit import Source, gpt2_names
from hf_gpt2_port.formats.toolkit.layout import best_fit
from hf_gpt2_port.formats.toolkit.settings import asking_for_activation
from hf_gpt2_port.model.checkpoint import EMBEDDING, LM_HEAD, Draft
from hf_gpt2_port.model.tensors import same_bits

KEYS = {
    "vocab_size": "vocab_size",
    "n_positions": "block_size",
    "n_embd": "n_embd",
    "n_layer": "n_layer",
    "n_head": "n_head",
}


@dataclass(frozen=True)
class Evidence:
    """What a source shows of which of the three trainers wrote it."""

    model_args: dict[Any, Any]
    # A GPTConfig, saved beside the weights or held by a whole module.
    config: dict[Any, Any]
    # The "model" section of a config.json beside the file.
    model_section: dict[Any, Any]
    has_biases: bool
    has_masks: bool
    is_tied: bool

    @property
    def has_settings(self) -> bool:
        """Whether the model's settings were saved in any of the three ways."""
        return bool(self.model_args or self.config or self.model_section)


def has_their_names(source: Source) -> bool:
    """Tell whether the tensors are named and oriented as all three trainers' are."""
    return bool(gpt2_names.is_linear(source.tensors)) and not gpt2_names.is_mlx(source)


def asking_if_copied(draft: Draft, source: Source, trainer: str) -> Draft:
    """Ask for the activation of a file that has a trainer's names, but not its way of saving.

    A whole module shows its activation, and --format is the user's word for the trainer.
    """
    if source.state.modules or source.options.get("format"):
        return draft
    return asking_for_activation(
        draft,
        f"{source.origin} has the tensor names of {trainer}, but {trainer} does not save a file in "
        "this way. Many people copy those names and change the activation.",
    )


def gather(source: Source) -> Evidence:
    """Collect the evidence from a source's tensors, entries and config.json."""
    tensors, fit = source.tensors, best_fit(gpt2_names.LINEAR, source.tensors)
    head, embedding = (
        tensors.get(fit.prefix + fit.layout.native_names(name)[0]) for name in (LM_HEAD, EMBEDDING)
    )
    model_args = source.entry("model_args")
    config = source.entry("config") or source.module_config()
    # With out_dir, it is nanoGPT's command line, whose sizes are stale after a resume.
    config = {} if model_args or "n_head" not in config or "out_dir" in config else config
    return Evidence(
        model_args,
        config,
        {} if model_args or config else fields(source.json("config.json").get("model")),
        has_biases=any(key.endswith("c_fc.bias") for key in tensors),
        has_masks=any(key.endswith(".attn.bias") for key in tensors),
        is_tied=not (head and embedding) or same_bits(head.load(), embedding.load()),
    )
