"""Fill a GPTModel, ours or a learner's own, with OpenAI's weights."""

from collections.abc import Mapping
from typing import Annotated, Any

import torch
from torch import nn

from hf_gpt2_port.errors import RUN_IT, CheckpointError, UsageError, grouped
from hf_gpt2_port.formats import scratch
from hf_gpt2_port.formats.toolkit.accounting import import_tensors
from hf_gpt2_port.formats.toolkit.layout import best_fit
from hf_gpt2_port.formats.toolkit.settings import HEAD_COUNT_NAMES
from hf_gpt2_port.model.checkpoint import Draft
from hf_gpt2_port.model.tensors import LazyTensor
from hf_gpt2_port.options import Switch
from hf_gpt2_port.plumbing.arguments import ValueKind, checked
from hf_gpt2_port.plumbing.memory import copy_into, reusing_memory
from hf_gpt2_port.tutorial.params import read_params

MODULE = ValueKind("a torch module", lambda value: isinstance(value, nn.Module))


@checked
def load_weights_into_gpt(
    gpt: Annotated[nn.Module, MODULE], params: Mapping[str, Any], *, tie_weights: Switch = True
) -> None:
    """Copy the weights into the model's own parameters, whose device and dtype stay as they are.

    `out_head` becomes the same parameter as `tok_emb` or, without `tie_weights`, a copy of it.
    A model that does not fit is left untouched.
    """
    draft = read_params(params)
    own = dict(gpt.named_parameters(remove_duplicate=False))
    fit = best_fit(scratch.LAYOUTS, own)
    native = {fit.prefix + key: t for key, t in fit.layout.to_native(draft.tensors).items()}
    _require_fit(gpt, own, draft, native)
    with torch.no_grad(), reusing_memory():
        for key, tensor in native.items():
            copy_into(own[key], tensor.load())
        embedding = own[f"{fit.prefix}tok_emb.weight"]
        head = gpt.get_submodule(f"{fit.prefix}out_head")
        if tie_weights:
            head.weight = embedding
        elif head.weight is embedding:
            head.weight = nn.Parameter(embedding.clone(), embedding.requires_grad)
        else:
            own[f"{fit.prefix}out_head.weight"].copy_(embedding)


def _require_fit(
    gpt: nn.Module, own: Mapping[str, nn.Parameter], draft: Draft, native: Mapping[str, LazyTensor]
) -> None:
    if any(parameter.is_meta for parameter in own.values()):
        raise UsageError("The model is on the meta device. Build it on a real one.")
    try:
        lazy = {key: LazyTensor.of(parameter) for key, parameter in own.items()}
        model = import_tensors("The model", lazy, scratch.LAYOUTS, needs_head=True)
    except CheckpointError as error:
        raise UsageError(
            error.finding.replace(f" {RUN_IT}", ""),
            "It needs the book's attribute names, and its language-model head: load the weights "
            "before you add a classifier or LoRA.",
        ) from None
    have, need = vars(model.sizes), vars(draft.sizes)
    changes = [
        f'"{key}" from {have[name]} to {need[name]}'
        for name, key in scratch.KEYS.items()
        if have.get(name) != need.get(name)
    ]
    attributes = (vars(part).get(name) for part in gpt.modules() for name in HEAD_COUNT_NAMES)
    heads = next((count for count in attributes if isinstance(count, int)), None)
    if heads and draft.n_head not in (None, heads):
        changes.append(f'"n_heads" from {heads} to {draft.n_head}')
    if not any(key.endswith(("W_query.bias", "qkv.bias")) for key in own):
        changes.append('"qkv_bias" from False to True')
    if changes:
        raise UsageError(
            f"The model does not fit these weights. In its config, change {', '.join(changes)}."
        )
    unfit = [key for key, t in native.items() if key not in own or own[key].shape != t.shape]
    if unfit or model.unfolded:
        raise UsageError(
            f"The model does not fit these weights, in {grouped(unfit) or 'out_head.bias'}. "
            "Build those layers as the book does."
        )
