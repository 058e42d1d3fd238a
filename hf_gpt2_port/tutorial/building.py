"""Build a GPTModel around the weights of any checkpoint."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from torch import nn

from hf_gpt2_port.activations import canonical
from hf_gpt2_port.checkpoint import EMBEDDING, Checkpoint
from hf_gpt2_port.errors import UsageError
from hf_gpt2_port.memory import on_meta_device
from hf_gpt2_port.operations.preparing import resolve, source_files, wanted_dtype
from hf_gpt2_port.options import ExportOptions, validate
from hf_gpt2_port.sources.reading import AnySource, read_source
from hf_gpt2_port.targets import scratch
from hf_gpt2_port.transforms.values import with_dtype

Module = TypeVar("Module", bound=nn.Module)
ACTIVATION_MODULES: dict[str, Callable[[], nn.Module]] = {
    "gelu_new": lambda: nn.GELU(approximate="tanh"),
    "gelu": nn.GELU,
    "relu": nn.ReLU,
    "silu": nn.SiLU,
}


def build_from_checkpoint(
    construct: Callable[[Mapping[str, Any]], Module], source: AnySource, options: ExportOptions
) -> Module:
    validate(options, ExportOptions)
    with source_files(options) as files:
        checkpoint = resolve(read_source(source, files, options), source, options).checkpoint
        checkpoint = with_dtype(checkpoint, wanted_dtype(options) or checkpoint.dtype)
        config = scratch.config(checkpoint)
        with on_meta_device():
            model = construct(config)
            _adapt(model, checkpoint)
        model.load_state_dict(scratch.weights(checkpoint), assign=True)
    if checkpoint.head_name == EMBEDDING:
        model.get_submodule("out_head").weight = model.get_parameter("tok_emb.weight")
    return model.eval()


def _adapt(model: Any, checkpoint: Checkpoint) -> None:
    """What the config has no key for is swapped in, as the book does with a classifier's head."""
    sizes, settings = checkpoint.sizes, checkpoint.settings
    activation = ACTIVATION_MODULES.get(canonical(settings.activation_function))
    if activation is None or not settings.has_usual_attention_scale:
        what = (
            "another attention scale"
            if activation
            else f"the activation {settings.activation_function}"
        )
        raise UsageError(
            f"{checkpoint.origin} has {what}, which GPTModel lacks. Use load() instead."
        )
    for block in model.trf_blocks:
        widen, narrow = (
            nn.Linear(sizes.n_embd, sizes.n_inner),
            nn.Linear(sizes.n_inner, sizes.n_embd),
        )
        block.ff.layers = nn.Sequential(widen, activation(), narrow)
        block.norm1.eps = block.norm2.eps = settings.layer_norm_epsilon
    model.final_norm.eps = settings.layer_norm_epsilon
    if checkpoint.is_classifier:
        model.out_head = nn.Linear(sizes.n_embd, checkpoint.tensors[checkpoint.head_name].shape[0])
