"""What a checkpoint records about its model, for a script that is to build that model again."""

import re
from collections.abc import Sequence
from typing import Any

from hf_gpt2_port.containers.contents import Opaque
from hf_gpt2_port.containers.pickles import fields
from hf_gpt2_port.containers.wrapped_settings import TRAINING_STATE
from hf_gpt2_port.formats.toolkit.format import Format
from hf_gpt2_port.formats.toolkit.module_attributes import module_records
from hf_gpt2_port.formats.toolkit.records import TRAINING, Record, Schema
from hf_gpt2_port.formats.toolkit.source import Source
from hf_gpt2_port.formats.toolkit.stray_settings import stray_records
from hf_gpt2_port.live.script.names import is_head_count
from hf_gpt2_port.live.script.script import Known
from hf_gpt2_port.options import texts

ANY_TRAINER = Schema({"n_head": "n_head"})
# The user's code may pass a setting to eval or getattr, so the checkpoint supplies only such words.
PLAIN_WORD = re.compile(r"[\w.-]{0,40}")
DEPTH, MOST_ENTRIES = 3, 256
LEFT_OUT = object()


def all_records(source: Source, trainer: Format | None) -> list[Record]:
    """List every collection of settings that comes with the weights."""
    records = list(trainer.records(source)) if trainer else []
    records += stray_records(source, records, trainer.schema if trainer else ANY_TRAINER)
    records += module_records(source.origin, source.state.modules)
    # Those leave out torch's own layers, of which MultiheadAttention has the head count.
    attributes = (item for part in source.state.modules.values() for item in fields(part).items())
    counts = {key: value for key, value in attributes if is_head_count(key)}
    return [*records, Record(f"the modules of {source.origin}", counts, TRAINING)]


def head_counts(records: Sequence[Record]) -> dict[str, int]:
    """Return the recorded head counts by key. Beside the model's own, training's may be stale."""
    for kept in ([r for r in records if not r.schema.is_training], records):
        items = (item for record in kept for item in record.values.items())
        if found := {str(k): n for k, n in items if is_head_count(k) and type(n) is int and n > 0}:
            return found
    return {}


def what_is_known(source: Source, records: Sequence[Record]) -> Known:
    """Collect the recorded settings as plain values, with the head count if anything gives it."""
    ignored = texts(source.options.get("ignore_setting"))
    counts = {count for key, count in head_counts(records).items() if key not in ignored}
    own_last = sorted(records, key=lambda record: not record.schema.is_training)
    merged = {key: value for record in own_last for key, value in _plain(record.values).items()}
    entries = {k: v for k, v in source.state.beside.items() if not TRAINING_STATE.search(k)}
    return Known(
        source.origin,
        entries=_plain(entries),
        settings={key: value for key, value in merged.items() if key not in ignored},
        given_heads=source.options.get("n_head"),
        recorded_heads=counts.pop() if len(counts) == 1 else None,
        saved_from=source.state.saved_from,
    )


def _plain(values: Any, depth: int = 0) -> dict[str, Any]:
    named = [(k, v) for k, v in fields(values).items() if isinstance(k, str) and k.isidentifier()]
    kept = ((key, _plain_value(value, depth)) for key, value in named[:MOST_ENTRIES])
    return {key: value for key, value in kept if value is not LEFT_OUT and key[:2] != "__"}


def _plain_value(value: Any, depth: int) -> Any:
    if isinstance(value, str):
        return value if PLAIN_WORD.fullmatch(value) else LEFT_OUT
    if isinstance(value, list | tuple):
        are_numbers = len(value) <= MOST_ENTRIES and all(isinstance(n, int | float) for n in value)
        return value if are_numbers else LEFT_OUT
    if isinstance(value, dict | Opaque) and fields(value) and depth < DEPTH:
        return _plain(value, depth + 1)
    return value if isinstance(value, int | float | None) else LEFT_OUT
