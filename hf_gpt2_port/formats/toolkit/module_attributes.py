"""The evidence that a whole module gives in its submodules' classes and attributes."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from hf_gpt2_port.containers.contents import Opaque
from hf_gpt2_port.containers.pickles import fields
from hf_gpt2_port.containers.state_dicts import MODULE_PARTS, unsaved_tensors
from hf_gpt2_port.errors import named_like, not_gpt2
from hf_gpt2_port.formats.toolkit.arithmetic import PARTS, words
from hf_gpt2_port.formats.toolkit.masks import require_causal
from hf_gpt2_port.formats.toolkit.records import TRAINING, Record, Schema
from hf_gpt2_port.formats.toolkit.settings import (
    HEAD_COUNT_NAMES,
    apply_recorded,
    asking_for_activation,
    with_activation,
    with_head_count,
)
from hf_gpt2_port.model.checkpoint import Draft

Modules = Mapping[str, Opaque]
LIBRARIES = ("torch.", "transformers.")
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
IN_MLP = re.compile(r"\.(mlp|ff)\.")
INERT_CLASSES = ("Dropout", "Identity", "Softmax", "CrossEntropyLoss", "HookPoint")
MASK = re.compile(r"bias|masked_bias|tril|(\w+_)?mask")
EMBEDDINGS = Schema(harmless=r".*", fixed={"max_norm": None})


def apply_module_attributes(
    draft: Draft, modules: Modules, own_classes: Collection[str] | None
) -> Draft:
    """Apply what the submodules show. `own_classes` names the trainer's own activation."""
    where, epsilons = draft.origin, set()
    for name, module in modules.items():
        attributes, kind = fields(module), _kind(module)
        if re.search(rf"(^|_)({PARTS})(_|$)", words(kind)) or kind.endswith("RMSNorm"):
            raise named_like(where, f"a {kind} module")
        for values in (attributes, fields(attributes.get("hparams"))):
            for key in HEAD_COUNT_NAMES:
                if type(count := values.get(key)) is int and count > 0:
                    draft = with_head_count(draft, count, f"{name} has {key}={count}")
        for key in ("eps", "epsilon") if "Norm" in kind else ():
            if isinstance(attributes.get(key), float):
                draft = apply_recorded(draft, where, attributes, layer_norm_epsilon=key)
                epsilons.add(attributes[key])
        if kind == "Dropout":
            draft = apply_recorded(draft, where, attributes, **{_dropout_role(name): "p"})
        for key, tensor in unsaved_tensors(module).items():
            if MASK.fullmatch(key):
                require_causal(where, f"{name}.{key}", tensor)
    if len(epsilons) > 1:
        raise not_gpt2(where, f"norms with several epsilons ({min(epsilons)}, {max(epsilons)})")
    return _with_their_activation(draft, modules, own_classes)


def module_records(origin: str, modules: Modules) -> list[Record]:
    """Return, as settings, the attributes of a fork's classes and the parts that it added."""
    where, records, added = f"the modules of {origin}", [], dict[str, Any]()
    for name, module in modules.items():
        attributes = {k: v for k, v in fields(module).items() if not str(k).startswith("_")}
        if not module.name.startswith(LIBRARIES):
            records.append(Record(where, attributes, TRAINING))
        elif _kind(module) == "Embedding":
            records.append(Record(where, attributes, EMBEDDINGS))
        if _has_no_parts(module) and _kind(module) not in INERT_CLASSES and not IN_MLP.search(name):
            added[name.rpartition(".")[2]] = _kind(module)
        added |= {key: "a tensor" for key in unsaved_tensors(module) if not MASK.fullmatch(key)}
    return [*records, Record(where, added, Schema())]


def _with_their_activation(
    draft: Draft, modules: Modules, own_classes: Collection[str] | None
) -> Draft:
    origin, known, own = draft.origin, set(), set()
    for name, module in modules.items():
        kind = _kind(module)
        if module.name.startswith(ACTIVATION_PACKAGES) and kind != "Softmax":
            known.add(_activation(kind, fields(module).get("approximate")))
        elif IN_MLP.search(name) and _has_no_parts(module) and kind not in INERT_CLASSES:
            own.add(kind)
    usual = {draft.settings.activation_function} if own & set(own_classes or ()) else set()
    if len(known | usual) > 1:
        raise not_gpt2(origin, f"several activations ({', '.join(sorted(known | usual))})")
    if unknown := own - set(own_classes or ()):
        reason = f"{origin} has an activation of its own class, {min(unknown)}, but not its code."
        return asking_for_activation(draft, reason)
    if known:
        return with_activation(draft, origin, known.pop())
    if modules and own_classes is not None and not own and draft.is_activation_assumed:
        reason = f"{origin} has no activation module, where {draft.format} has one."
        return asking_for_activation(draft, reason)
    return draft


def _kind(module: Opaque) -> str:
    return module.name.rpartition(".")[2]


def _has_no_parts(module: Opaque) -> bool:
    return not any(fields(fields(module).get(part)) for part in MODULE_PARTS)


def _activation(kind: str, approximate: object) -> str:
    is_tanh_gelu = approximate == "tanh" or "Tanh" in kind[1:] or "Fast" in kind
    return "gelu_new" if is_tanh_gelu else ACTIVATION_CLASSES.get(kind, kind)


def _dropout_role(name: str) -> str:
    if not re.search(r"\.\d+\.", name):
        return "embd_pdrop"
    return "attn_pdrop" if ".att" in name and "resid" not in name else "resid_pdrop"
