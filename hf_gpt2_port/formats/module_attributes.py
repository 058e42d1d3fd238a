"""The settings that a whole module shows in its submodules' classes and attributes."""

import re
from collections.abc import Mapping

from hf_gpt2_port.checkpoint import Checkpoint
from hf_gpt2_port.containers.contents import Opaque
from hf_gpt2_port.containers.pickles import fields
from hf_gpt2_port.errors import not_gpt2
from hf_gpt2_port.formats.recorded import (
    FOREIGN_PARTS,
    HEAD_COUNT_NAMES,
    apply_recorded,
    with_activation,
    with_head_count,
)

ACTIVATION_PACKAGES = ("torch.nn.modules.activation.", "transformers.activations.")
ACTIVATION_CLASSES = {
    "GELU": "gelu",
    "GELUActivation": "gelu",
    "NewGELUActivation": "gelu_new",
    "ReLU": "relu",
    "ReLUSquaredActivation": "relu2",
    "QuickGELUActivation": "quick_gelu",
    "SiLU": "silu",
    "SiLUActivation": "silu",
}


def apply_module_attributes(checkpoint: Checkpoint, modules: Mapping[str, Opaque]) -> Checkpoint:
    where, activations = checkpoint.origin, set()
    for name, module in modules.items():
        attributes, kind = fields(module), module.name.rpartition(".")[2]
        if FOREIGN_PARTS.match(kind) or kind.endswith("RMSNorm") or kind.startswith("Rotary"):
            raise not_gpt2(where, f"a {kind} module")
        for values in (attributes, fields(attributes.get("hparams"))):
            for key in HEAD_COUNT_NAMES:
                if type(count := values.get(key)) is int and count > 0:
                    checkpoint = with_head_count(checkpoint, count, f"{name} has {key}={count}")
        if "Norm" in kind and isinstance(attributes.get("eps"), float):
            checkpoint = apply_recorded(checkpoint, where, attributes, layer_norm_epsilon="eps")
        if module.name.startswith(ACTIVATION_PACKAGES) and kind != "Softmax":
            activation = _activation(kind, attributes.get("approximate"))
            checkpoint = with_activation(checkpoint, where, activation)
            activations.add(activation)
        if kind == "Dropout":
            checkpoint = apply_recorded(checkpoint, where, attributes, **{_dropout_role(name): "p"})
    if len(activations) > 1:
        raise not_gpt2(where, f"several activations ({', '.join(sorted(activations))})")
    return checkpoint


def _activation(kind: str, approximate: object) -> str:
    is_tanh_gelu = approximate == "tanh" or "Tanh" in kind[1:] or "Fast" in kind
    return "gelu_new" if is_tanh_gelu else ACTIVATION_CLASSES.get(kind, kind)


def _dropout_role(name: str) -> str:
    if not re.search(r"\.\d+\.", name):
        return "embd_pdrop"
    return "attn_pdrop" if ".att" in name and "resid" not in name else "resid_pdrop"
