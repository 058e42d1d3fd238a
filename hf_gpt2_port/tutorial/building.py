"""Build a GPTModel around the weights of any checkpoint."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, TypeVar

from torch import nn

from hf_gpt2_port.errors import UsageError
from hf_gpt2_port.formats.scratch import book_config, book_weights
from hf_gpt2_port.model.activations import canonical
from hf_gpt2_port.model.checkpoint import EMBEDDING, Checkpoint
from hf_gpt2_port.model.tensors import LazyTensor
from hf_gpt2_port.operations.pipeline import prepare
from hf_gpt2_port.operations.session import Session, reading
from hf_gpt2_port.options import AnySource, CastOptions
from hf_gpt2_port.plumbing.memory import on_meta_device
from hf_gpt2_port.transforms.values import with_dtype

Module = TypeVar("Module", bound=nn.Module)
ACTIVATION_MODULES: dict[str, Callable[[], nn.Module]] = {
    "gelu_new": lambda: nn.GELU(approximate="tanh"),
    "gelu": nn.GELU,
    "relu": nn.ReLU,
    "silu": nn.SiLU,
}


def build_from_checkpoint(
    construct: Callable[[Mapping[str, Any]], Module], source: AnySource, options: CastOptions
) -> Module:
    """Build a model with `construct`, and give it a source's weights."""
    with reading(source, options) as session:
        return _built(construct, session)


def _built(construct: Callable[[Mapping[str, Any]], Module], session: Session) -> Module:
    checkpoint = prepare(session, needs_tokenizer=False).checkpoint
    checkpoint = with_dtype(checkpoint, checkpoint.dtype)  # one for all its tensors
    config = book_config(checkpoint)
    with on_meta_device():
        model = construct(config)
        _adapt(model, checkpoint)
    owned = cache(LazyTensor.owned)  # the blocks share a mask, and a head may be tied
    model.load_state_dict({n: owned(t) for n, t in book_weights(checkpoint).items()}, assign=True)
    if checkpoint.head_name == EMBEDDING:
        model.get_submodule("out_head").weight = model.get_parameter("tok_emb.weight")
    return model.eval()


def _adapt(model: Any, checkpoint: Checkpoint) -> None:
    """Swap in what the config has no key for, as the book does with a classifier's head."""
    sizes, settings = checkpoint.sizes, checkpoint.settings
    activation = ACTIVATION_MODULES.get(canonical(settings.activation_function))
    if activation is None or not settings.has_usual_attention_scale:
        name = settings.activation_function
        what = "another attention scale" if activation else f"the activation {name}"
        raise UsageError(
            f"{checkpoint.origin} has {what}, which GPTModel lacks. Use load() instead."
        )
    for block in model.trf_blocks:
        widen = nn.Linear(sizes.n_embd, sizes.n_inner)
        narrow = nn.Linear(sizes.n_inner, sizes.n_embd)
        block.ff.layers = nn.Sequential(widen, activation(), narrow)
        block.norm1.eps = block.norm2.eps = settings.layer_norm_epsilon
    model.final_norm.eps = settings.layer_norm_epsilon
    if checkpoint.is_classifier:
        model.out_head = nn.Linear(sizes.n_embd, checkpoint.tensors[checkpoint.head_name].shape[0])
