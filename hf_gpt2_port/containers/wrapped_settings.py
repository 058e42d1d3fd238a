"""Settings that were saved as text, or inside OmegaConf's objects, as plain values."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from typing import Any

from hf_gpt2_port.containers.contents import Opaque
from hf_gpt2_port.containers.pickles import Blob, fields

TRAINING_STATE = re.compile(r"optim|sched|scaler|rng|loops|^opt$", re.IGNORECASE)
# A longer list holds samples or a log, and a larger dict is a table.
MOST_LISTED, MOST_ENTRIES = 16, 4096


def nested(tree: dict[Any, Any]) -> Iterator[tuple[str, str, Any]]:
    """Yield each value at any depth, apart from training state, with its dotted path and its key.

    The caller may change a value's own entries before they are visited.
    """
    pending: list[tuple[str, Any]] = [("", tree)]
    seen = {id(tree)}
    for above, holder in pending:
        for key, value in entries_of(holder).items():
            if not TRAINING_STATE.search(name := str(key)[:80]):
                yield (path := above[-160:] + name), name, value
                if id(value) not in seen and entries_of(value):
                    seen.add(id(value))
                    pending.append((f"{path}.", value))


def entries_of(value: Any) -> dict[Any, Any]:
    """Return what a dict, an object or a list holds, unless that is too much to be settings."""
    if isinstance(value, list | tuple):
        return dict(enumerate(value)) if len(value) <= MOST_LISTED else {}
    return fields(value) if len(fields(value)) <= MOST_ENTRIES else {}


def unwrap_settings(tree: dict[Any, Any]) -> None:
    """Replace JSON text and OmegaConf's objects, at any depth, by the values that they hold."""
    for holder in chain([tree], (entries_of(value) for *_, value in nested(tree))):
        holder.update({key: _unwrapped(value) for key, value in holder.items()})


def _unwrapped(value: Any) -> Any:
    match value:
        case Opaque(name=name) if name.startswith("omegaconf."):
            state = fields(value)
            return state.get("_content", state.get("_val", value))
        case str(text) | bytes(text) | Blob(text) if text[:1] in ("{", b"{"):
            with suppress(ValueError, RecursionError):
                return json.loads(text if isinstance(text, str) else bytes(text))
    return value
