"""Find the model's state dict in a container's tree, and name what lies beside it."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from hf_gpt2_port.containers.contents import Opaque
from hf_gpt2_port.containers.pickles import fields
from hf_gpt2_port.containers.sniffing import Kind
from hf_gpt2_port.containers.wrapped_settings import TRAINING_STATE
from hf_gpt2_port.errors import CheckpointError
from hf_gpt2_port.model.tensors import LazyTensor
from hf_gpt2_port.plumbing import limits

MODEL_KEYS = ("state_dict", "model_state_dict", "model", "module")
# Lightning keeps the wrapper's arguments here, and one of them may be the model itself.
ARGUMENTS = "hyper_parameters"
WEIGHT_NAME = re.compile(r".*\..*|weight")
# An average of the parameters may be a plain list, of at least as many as a block has.
SHORTEST_LIST = 6
# What get_extra_state() returned. Transformer Engine keeps its float8 scales there.
EXTRA_STATE = re.compile(r"(?<![^.])_extra_state\b")
# What DataParallel, torch.compile and their kin put into names, at any depth.
WRAPPERS = re.compile(r"(?<![^.])(module|_orig_mod|_(checkpoint|fsdp)_wrapped_module)\.")
MODULE_PARTS = ("_parameters", "_buffers", "_modules")


@dataclass
class StateDict:
    """A model's tensors by name, and all that came with them."""

    tensors: dict[str, LazyTensor] = field(default_factory=dict)
    # Entries of the file that are no part of the model, such as "optimizer" and "iter_num".
    beside: dict[str, Any] = field(default_factory=dict)
    # Only from a whole module: each submodule's class and attributes, by its dotted name.
    modules: dict[str, Opaque] = field(default_factory=dict)
    # The dotted key of the entry that the tensors are from, and of others that hold weights too.
    key: str = ""
    rivals: list[str] = field(default_factory=list)
    kind: Kind | None = None
    has_byteorder: bool = False
    writer: str = ""
    saved_from: str = "cpu"
    # Whether its ranks have a folder to themselves, below that of the settings.
    is_sharded: bool = False
    # Each compares the checksums of one file.
    checks: list[Callable[[], None]] = field(default_factory=list)


def find_state_dict(file: object, tree: Any, choice: str | None = None) -> StateDict:
    """Descend to the model's tensors: along the dotted key `choice`, then by the usual names."""
    beside: dict[str, Any] = {}
    keys: list[str] = []
    rivals: list[str] = []
    for _ in range(limits.NESTING):
        entries = {str(key): value for key, value in _children(tree)}
        if _is_module(tree):
            break
        key = _chosen_key(entries, keys, choice) or _model_key(file, entries)
        if key is None:
            if _is_state_dict(entries):  # a step count or an optimizer may sit among the weights
                tree = {k: v for k, v in entries.items() if _may_be_weight(k, v)}
                beside |= {k: v for k, v in entries.items() if k not in tree}
            break
        tree = entries.pop(key)
        beside |= entries
        rivals += (".".join([*keys, name]) for name in _holding_weights(file, entries))
        keys.append(key)
    found = flatten(file, tree)
    found.beside, found.key, found.rivals = beside | found.beside, ".".join(keys), rivals
    return found


def flatten(file: object, tree: Any) -> StateDict:
    """Name every tensor, module and other value in a tree by its dotted path."""
    found = StateDict()
    for name, value in walk(file, tree):
        if isinstance(value, LazyTensor):
            found.tensors[name] = value
        elif _is_module(value):
            found.modules[name] = value
        elif extra := EXTRA_STATE.search(name):
            found.beside[extra[0]] = None
        elif isinstance(value, Opaque) and not value.items:
            raise _depends_on_call(file, name or "the whole model", value)
        elif name and not isinstance(value, dict | Opaque):
            found.beside[name] = value
    return found


def walk(file: object, tree: Any) -> Iterator[tuple[str, Any]]:
    """Yield every node with its dotted name, within limits, since a pickle can hold cycles."""
    pending, visited = [("", tree, 0)], 0
    while pending:
        name, value, depth = pending.pop()
        yield name, value
        children = _children(value)
        visited += len(children)
        limits.enforce(file, "levels of nesting", depth, limits.NESTING)
        limits.enforce(file, "entries", visited, limits.ENTRIES)
        for key, child in reversed(children):
            path = f"{name}.{key}" if name else str(key)
            limits.enforce(file, "characters in one name", len(path), limits.NAME_LENGTH)
            pending.append((path, child, depth + 1))


def unsaved_tensors(module: Opaque) -> dict[str, LazyTensor]:
    """Return the tensors that a whole module holds outside its state dict."""
    attributes, saved = fields(module), dict(_children(module))
    held = attributes | fields(attributes.get("_buffers"))
    return {str(k): v for k, v in held.items() if isinstance(v, LazyTensor) and k not in saved}


def name_of(tensors: Sequence[LazyTensor], tree: Any) -> str | None:
    """Return the dotted name of any of these tensors, for a message."""
    named = walk("the checkpoint", tree)
    return next((name for name, value in named if any(value is t for t in tensors)), None)


def _chosen_key(entries: dict[str, Any], keys: list[str], choice: str | None) -> str | None:
    if not choice:
        return None
    paths = {key: ".".join([*keys, key, ""]) for key, value in entries.items() if _children(value)}
    return next((key for key, path in paths.items() if f"{choice}.".startswith(path)), None)


def _holding_weights(file: object, entries: dict[str, Any]) -> list[str]:
    """Name the entries, at any depth, that hold trained tensors and are not training state."""
    found, pending = [], [(key, value, 0) for key, value in entries.items() if key != ARGUMENTS]
    for name, value, depth in pending:
        if TRAINING_STATE.search(name.rpartition(".")[2]) or depth > 2:
            continue
        children = _children(value)
        if isinstance(value, list | tuple) and len(value) >= SHORTEST_LIST:
            named = [("weight", item) for item in value]
        else:
            named = children if depth else [*children, (name, value)]
        if (_is_module(value) and children) or any(_is_matrix(*each) for each in named):
            found.append(name)
        else:
            inner = (each for each in children if isinstance(each[1], dict | list | Opaque))
            pending += [(f"{name}.{key}", child, depth + 1) for key, child in inner]
            limits.enforce(file, "entries", len(pending), limits.ENTRIES)
    return found


def _is_matrix(name: object, value: Any) -> bool:
    return (
        isinstance(value, LazyTensor)
        and len(value.shape) > 1
        and value.dtype.is_floating_point
        and bool(WEIGHT_NAME.fullmatch(str(name)))
    )


def _model_key(file: object, entries: dict[str, Any]) -> str | None:
    """Return the entry to look into, or None if `entries` is the state dict itself."""
    for key in MODEL_KEYS:
        value = entries.get(key)
        if _children(value):
            return key
        if isinstance(value, Opaque) and not any(map(_is_state_dict, entries.values())):
            raise _depends_on_call(file, key, value)
    if _is_state_dict(entries):
        return None
    kept = {key: value for key, value in entries.items() if not TRAINING_STATE.search(key)}
    return next(
        (k for holds in (_is_state_dict, _has_model) for k, v in kept.items() if holds(v)), None
    )


def _has_model(value: Any) -> bool:
    return isinstance(value, dict) and any(_is_state_dict(value.get(key)) for key in MODEL_KEYS)


def _may_be_weight(key: str, value: Any) -> bool:
    if isinstance(value, LazyTensor):
        return "." in key or bool(value.shape)
    return "." in key or _is_state_dict(value)


def _is_state_dict(value: Any) -> bool:
    return _is_module(value) or any(
        isinstance(tensor, LazyTensor) and isinstance(name, str) and "." in name
        for name, tensor in _children(value)
    )


def _is_module(value: Any) -> bool:
    return isinstance(value, Opaque) and "_modules" in fields(value)


def _children(value: Any) -> list[tuple[Any, Any]]:
    if _is_module(value):
        attributes = fields(value)
        transient = attributes.get("_non_persistent_buffers_set")
        if isinstance(transient, Opaque):  # the call set([...]), in older protocols
            transient = transient.args[0] if transient.args else []
        names = transient if isinstance(transient, list) else []
        skipped = {name for name in names if isinstance(name, str)}
        parts = [item for part in MODULE_PARTS for item in fields(attributes.get(part)).items()]
        return [(name, part) for name, part in parts if part is not None and name not in skipped]
    if isinstance(value, Opaque):  # a subclass of dict has items
        return list(value.items.items())
    if isinstance(value, list | tuple) and all(isinstance(v, dict | Opaque) for v in value[:1]):
        return list(enumerate(value))
    return list(value.items()) if isinstance(value, dict) else []


def _depends_on_call(file: object, what: str, call: Opaque) -> CheckpointError:
    return CheckpointError(
        f"In {file}, {what} is the result of {call.name}, which was not run: a checkpoint's code "
        "never is. If you trust the file, load it in Python and pass the model to convert()."
    )
