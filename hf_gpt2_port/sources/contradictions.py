"""A checkpoint's recorded settings, against the model that --model has built for it.

Weights load just as well into a model with another head count, or with muP switched off.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from hf_gpt2_port.errors import some
from hf_gpt2_port.formats.toolkit.arithmetic import changes_arithmetic
from hf_gpt2_port.formats.toolkit.format import Format
from hf_gpt2_port.formats.toolkit.module_attributes import module_records
from hf_gpt2_port.formats.toolkit.records import Record, Schema
from hf_gpt2_port.formats.toolkit.settings import HEAD_COUNT_NAMES, shown
from hf_gpt2_port.formats.toolkit.source import Source
from hf_gpt2_port.formats.toolkit.stray_settings import stray_records
from hf_gpt2_port.model.checkpoint import Draft
from hf_gpt2_port.options import texts

ANY_TRAINER = Schema({"n_head": "n_head"})
FREE_TO_CHANGE = re.compile(r"drop|device|dtype|flash|compile|checkpoint")


def asking_about_contradictions(
    draft: Draft, source: Source, trainer: Format | None, config: Mapping[Any, Any]
) -> Draft:
    """Ask about a recorded setting that has another value in the built model or its `config`."""
    records = list(trainer.records(source)) if trainer else []
    records += stray_records(source, records, trainer.schema if trainer else ANY_TRAINER)
    records += module_records(source.origin, source.state.modules)
    built = {**dict.fromkeys(HEAD_COUNT_NAMES, draft.n_head), **config}
    ignored = texts(source.options.get("ignore_setting"))
    differing = {
        key: f"{key}={shown(value)}, not {shown(built[key])}"
        for key, value in _about_the_model(records, draft)
        if isinstance(value, str | int | float) and built.get(key, value) not in (value, None)
    }
    if waived := [key for key in differing if key in ignored]:
        note = f"by --ignore-setting, the model's own values count for: {some(waived)}"
        draft = draft.noting("assumptions", note)
    if not (found := [words for key, words in differing.items() if key not in ignored]):
        return draft
    return draft.asking(
        "--ignore-setting",
        f"{source.origin} records other settings than the model in --model has: {some(found, 24)}. "
        "Build the model with them or, if the record is wrong, pass --ignore-setting KEY.",
    )


def _about_the_model(records: list[Record], draft: Draft) -> Iterator[tuple[str, Any]]:
    """Yield the model's own settings or, if there are none, those of training that speak of it."""
    own = [record for record in records if record.values and not record.schema.is_training]
    for record in own:  # beside these, the others may be stale after a resume
        keys = (*record.schema.honoured.values(), *dict(record.undeclared()))
        yield from ((key, record.values.get(key)) for key in keys if not FREE_TO_CHANGE.search(key))
    for record in () if own else records:
        for key, value in record.undeclared():
            if key in HEAD_COUNT_NAMES or changes_arithmetic(key, value, draft):
                yield key, value
