"""A checkpoint's recorded settings, against the model that --model has built for it.

Weights load just as well into a model with another head count, or with muP switched off.
"""

from collections.abc import Iterator
from typing import Any

from hf_gpt2_port.errors import some
from hf_gpt2_port.formats.toolkit.arithmetic import ACTIVATION, changes_arithmetic, words
from hf_gpt2_port.formats.toolkit.records import Record
from hf_gpt2_port.formats.toolkit.settings import named_activation, shown
from hf_gpt2_port.formats.toolkit.source import Source
from hf_gpt2_port.live.script.names import FREE_TO_CHANGE
from hf_gpt2_port.model.checkpoint import Draft
from hf_gpt2_port.options import texts
from hf_gpt2_port.sources.handover import Answer
from hf_gpt2_port.sources.recorded import head_counts


def asking_about_contradictions(
    draft: Draft, source: Source, records: list[Record], answer: Answer
) -> Draft:
    """Ask about a recorded setting that has another value in the built model or its config."""
    counts = head_counts(records)
    recorded = [*_about_the_model(records, draft), *counts.items()]
    defaults = {words(flag): value for flag, value in answer.defaults.items()}
    built: dict[Any, Any] = {}
    for key, value in recorded:
        if changes_arithmetic(key, value, draft):
            is_activation = ACTIVATION.fullmatch(words(key)) and named_activation(value)
            own = draft.settings.activation_function if is_activation else defaults.get(words(key))
            built[key] = own
    built |= {**dict.fromkeys(counts, draft.n_head), **answer.config}
    ignored = texts(source.options.get("ignore_setting"))
    differing = {
        key: f"{key}={shown(value)}, not {shown(built[key])}"
        for key, value in recorded
        if isinstance(value, str | int | float) and built.get(key, value) not in (value, None)
    }
    if waived := [key for key in differing if key in ignored]:
        note = f"by --ignore-setting, the model's own values count for: {some(waived)}"
        draft = draft.noting("assumptions", note)
    if not (found := [text for key, text in differing.items() if key not in ignored]):
        return draft
    return draft.asking(
        "--ignore-setting",
        f"{source.origin} records other settings than the model in --model has: {some(found, 24)}. "
        "Build the model with the recorded ones; a script's own arguments go at the end of the "
        "command, after --. Only if the record is wrong, pass --ignore-setting KEY.",
    )


def _about_the_model(records: list[Record], draft: Draft) -> Iterator[tuple[str, Any]]:
    """Yield the model's own settings or, if there are none, those of training that speak of it."""
    own = [record for record in records if record.values and not record.schema.is_training]
    for record in own:  # beside these, the others may be stale after a resume
        keys = (*record.schema.honoured.values(), *dict(record.undeclared()))
        yield from ((key, record.values.get(key)) for key in keys if not FREE_TO_CHANGE.search(key))
    for record in () if own else records:
        for key, value in record.undeclared():
            if changes_arithmetic(key, value, draft):
                yield key, value
