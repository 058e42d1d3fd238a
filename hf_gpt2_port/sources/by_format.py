"""Read tensors by their names, with a format's tables, and account for all that comes with them."""

import re
from dataclasses import replace
from functools import partial, reduce
from pathlib import Path

from hf_gpt2_port.containers.contents import Opaque
from hf_gpt2_port.containers.pickles import fields
from hf_gpt2_port.errors import ANY_MODEL, UsageError, grouped, some
from hf_gpt2_port.formats import plugins
from hf_gpt2_port.formats.toolkit.format import Format
from hf_gpt2_port.formats.toolkit.lora import with_factors
from hf_gpt2_port.formats.toolkit.module_attributes import apply_module_attributes, module_records
from hf_gpt2_port.formats.toolkit.records import (
    asking_about_the_rest,
    honour,
    require_stock,
    with_head_count_of_training,
)
from hf_gpt2_port.formats.toolkit.settings import (
    asking_for_activation,
    with_activation,
    with_head_count,
)
from hf_gpt2_port.formats.toolkit.source import Source
from hf_gpt2_port.formats.toolkit.stray_settings import stray_records
from hf_gpt2_port.model.activations import canonical
from hf_gpt2_port.model.checkpoint import Draft
from hf_gpt2_port.options import ReadOptions, texts
from hf_gpt2_port.plumbing import conversion_json
from hf_gpt2_port.sources.detection import detect
from hf_gpt2_port.sources.likely_scripts import suggested_model
from hf_gpt2_port.sources.several_models import Models
from hf_gpt2_port.tokenization.tables import as_table

UNCHANGED = "the trainer's code is unchanged; to prove it, {}"
PROOF_IN_TORCH = "name that code with --model"
PROOF_ELSEWHERE = "compare its logits with this model's"
RENAMED = (
    "names were changed by --rename, so the arithmetic, and the orientation of the square "
    "matrices, are unchecked; --text can refute a wrong one, but only --model proves them"
)


def read_by_format(source: Source) -> tuple[Draft, Source, Format]:
    """Choose the model and its format, and read it. The source is returned with that one model."""
    # A script in an archive is not a file that the user could name.
    place = source.path and Path(source.files.as_given(str(source.path)))
    suggestion = partial(suggested_model, place, list(source.state.tensors))
    source.files.fill_ins[ANY_MODEL] = suggestion
    format = detect(source)
    models = Models(source, format)
    source = models.chosen()
    format = detect(source) if source is not models.source else format
    with plugins.blaming(format):
        if expression := format.expression(source):
            source.files.fill_ins[ANY_MODEL] = partial(suggestion, expression)
        draft = noting_the_rest(models.accounted_for(_with_settings(source, format)), source)
    if not source.is_live:
        proof = PROOF_IN_TORCH if source.is_torch else PROOF_ELSEWHERE
        draft = draft.noting("assumptions", UNCHANGED.format(proof))
        if source.is_renamed:
            draft = replace(draft, is_renamed=True).noting("limits", RENAMED)
    return draft, source, format


def _with_settings(source: Source, format: Format) -> Draft:
    """Read the tensors, then honour every setting that comes with them, or ask about it."""
    ignored = texts(source.options.get("ignore_setting"))
    records = list(format.records(source))
    if not source.is_live:  # a live module is run, which shows more than what it happens to hold
        records += stray_records(source, records, format.schema)
        records += module_records(source.origin, source.state.modules)
    require_stock(records, ignored)

    draft = reduce(partial(honour, ignored=ignored), records, format.draft(source))
    draft = apply_module_attributes(draft, source.state.modules, format.activation_classes)
    draft = with_head_count_of_training(draft, records, ignored)
    if source.is_renamed and draft.is_activation_assumed:
        reason = f"{source.origin} does not record its activation, and new names cannot show it."
        draft = asking_for_activation(draft.answered("--activation"), reason)
    draft = _with_options(_as_it_was_exported(draft, source), source.options)
    return _with_own_lora(asking_about_the_rest(draft, records, ignored), source, format)


def _with_own_lora(draft: Draft, source: Source, format: Format) -> Draft:
    if source.lora_layers:
        return with_factors(draft, source, format)
    if source.options.get("lora_scale") is not None and not source.options.get("adapter"):
        raise UsageError(f"{draft.origin} has no LoRA adapters. Leave out --lora-scale.")
    return draft


def _as_it_was_exported(draft: Draft, source: Source) -> Draft:
    """Give weights that we exported their own GELU form, unless they have changed since."""
    path = source.path
    if not path or not draft.is_activation_assumed or source.options.get("activation"):
        return draft
    written = conversion_json.read_record(path.parent) or {}
    name = fields(written.get("model")).get("activation_function")
    is_other = written.get("exported_to") and name != draft.settings.activation_function
    if not is_other or conversion_json.has_changed(path.parent, written, path.name):
        return draft
    return with_activation(draft, path.with_name(conversion_json.NAME), name)


def _with_options(draft: Draft, options: ReadOptions) -> Draft:
    if count := options.get("n_head"):
        draft = with_head_count(draft, count, f"--n-head is {count}")
    if name := options.get("activation"):
        own = draft.settings.activation_function
        if not draft.is_activation_assumed and canonical(name) != canonical(own):
            raise UsageError(
                f"--activation is {name}, but {draft.origin} records {own}. Leave out, or "
                "correct, the one that is wrong."
            )
        draft = with_activation(draft, "--activation", name)
    return draft


def noting_the_rest(draft: Draft, source: Source) -> Draft:
    """List what a source holds besides the weights, and compare its files' checksums."""
    for part in (source, *source.companions):
        for verify_checksums in part.state.checks:
            verify_checksums()
    if removed := [key for key, name in source.names.items() if not name]:
        draft = draft.noting("dropped", f"by --rename: {grouped(removed)}")
    entries = [
        f"{key} (a {value.name}, not run)" if isinstance(value, Opaque) else key
        for key, value in source.state.beside.items()
        if not ((table := as_table(value)) and table.is_sizeable)  # the tokenizer accounts for it
    ]
    plain = [entry for entry in entries if not re.match(r"~|/|\w:\\", entry)]  # never a path
    if plain:
        draft = draft.noting("dropped", f"beside the weights: {some(plain, 12)}")
    return draft.noting("notices", *dict.fromkeys(source.notices))
