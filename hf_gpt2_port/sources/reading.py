"""Read a source into a Draft, and account for all the evidence that comes with it."""

import re
from dataclasses import replace
from functools import reduce
from pathlib import Path

from torch import nn

from hf_gpt2_port.containers.contents import Opaque
from hf_gpt2_port.containers.opening import open_weights
from hf_gpt2_port.containers.pickles import fields
from hf_gpt2_port.containers.source_files import SourceFiles
from hf_gpt2_port.errors import UsageError, grouped, some
from hf_gpt2_port.formats import plugins
from hf_gpt2_port.formats.toolkit.format import Format
from hf_gpt2_port.formats.toolkit.module_attributes import apply_module_attributes, module_records
from hf_gpt2_port.formats.toolkit.records import asking_about_the_rest, honour, require_stock
from hf_gpt2_port.formats.toolkit.settings import (
    asking_for_activation,
    with_activation,
    with_head_count,
)
from hf_gpt2_port.formats.toolkit.source import Source
from hf_gpt2_port.formats.toolkit.stray_settings import stray_records
from hf_gpt2_port.live.state import module_state
from hf_gpt2_port.model.activations import GELU_FORMS, canonical
from hf_gpt2_port.model.checkpoint import Draft
from hf_gpt2_port.options import AnySource, ReadOptions, texts
from hf_gpt2_port.plumbing import conversion_json
from hf_gpt2_port.sources.adapters import asking_about_adapters
from hf_gpt2_port.sources.addresses import obtain
from hf_gpt2_port.sources.detection import detect
from hf_gpt2_port.sources.locating import locate
from hf_gpt2_port.sources.several_models import Models
from hf_gpt2_port.sources.tokenizer_choice import with_tokenizer

UNCHANGED = "the trainer's code is unchanged; to prove it, {}"
PROOF_IN_TORCH = "pass the live model to convert() in Python"
PROOF_ELSEWHERE = "compare its logits with this model's"
RENAMED = (
    "names were changed by --rename, so the arithmetic, and the orientation of the square "
    "matrices, are unchecked"
)


def read_source(address: AnySource, files: SourceFiles, options: ReadOptions) -> Draft:
    """Read a path, an address or a module. Questions may still be open, and nothing is folded."""
    if isinstance(address, nn.Module):
        draft = _read(Source(None, module_state(address), files, options), None)
        return draft.answered("--activation", "--ignore-setting")  # running it will show
    obtained = obtain(address, files, options.get("base_url"))
    found = locate(obtained.path, files, options)
    state = open_weights(found.path, files, options.get("weights"))
    source = Source(found.path, state, files, options)
    draft = _read(source, obtained.top or found.folder)
    draft = asking_about_adapters(draft, found, leave_out=options.get("adapter") is False)
    if others := obtained.others or found.others:
        note = f"other checkpoints there, which were not taken: {some(others)}"
        draft = draft.noting("notices", note)
    return draft


def noting_assumptions(draft: Draft) -> Draft:
    """List what is taken for granted, now that all else has had its say."""
    notes, name = [], draft.settings.activation_function
    if draft.implies_gpt2_tokenizer:
        notes.append("GPT-2's tokenizer, from the size of the vocabulary; --tokenizer changes it")
    if draft.is_activation_assumed and name in GELU_FORMS and "--activation" not in draft.questions:
        form = f"the {GELU_FORMS[name]} GELU ({name})"
        notes.append(f"{form}, the trainer's usual one; --activation changes it")
    assumptions = (*notes, *draft.notes.assumptions)
    return replace(draft, notes=replace(draft.notes, assumptions=assumptions))


def _read(source: Source, top: Path | None) -> Draft:
    """Choose the model and its format, read it, and attach its tokenizer."""
    models = Models(source, detect(source))
    source = models.chosen()
    format = detect(source) if source is not models.source else models.format
    with plugins.blaming(format):
        draft = _noting_the_rest(models.accounted_for(_with_settings(source, format)), source)
        for part in (source, *source.companions):
            for verify_checksums in part.state.checks:
                verify_checksums()
        return with_tokenizer(draft, source, format, top)


def _with_settings(source: Source, format: Format) -> Draft:
    """Read the tensors, then honour every setting that comes with them, or ask about it."""
    ignored = texts(source.options.get("ignore_setting"))
    records = list(format.records(source))
    if source.path:  # a live module is run, which shows more than what it happens to hold
        records += stray_records(source, records, format.schema)
        records += module_records(source.origin, source.state.modules)
    require_stock(records, ignored)

    draft = reduce(honour, records, format.draft(source))
    draft = apply_module_attributes(draft, source.state.modules, format.activation_classes)
    if source.is_renamed and draft.is_activation_assumed:
        reason = f"{source.origin} does not record its activation, and new names cannot show it."
        draft = asking_for_activation(draft.answered("--activation"), reason)
    draft = _with_options(_as_it_was_exported(draft, source), source.options)
    return asking_about_the_rest(draft, records, ignored)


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
    if (scale := options.get("lora_scale")) is not None:
        if not draft.has_lora:
            raise UsageError(f"{draft.origin} has no LoRA adapters. Leave out --lora-scale.")
        draft = replace(draft, lora_scale=float(scale))
    return draft


def _noting_the_rest(draft: Draft, source: Source) -> Draft:
    if removed := [key for key, name in source.names.items() if not name]:
        draft = draft.noting("dropped", f"by --rename: {grouped(removed)}")
    entries = [
        f"{key} (a {value.name}, not run)" if isinstance(value, Opaque) else key
        for key, value in source.state.beside.items()
    ]
    plain = [entry for entry in entries if not re.match(r"~|/|\w:\\", entry)]  # never a path
    if plain:
        draft = draft.noting("dropped", f"beside the weights: {some(plain, 12)}")
    draft = draft.noting("notices", *dict.fromkeys(source.notices))
    if source.path:
        proof = PROOF_IN_TORCH if source.is_torch else PROOF_ELSEWHERE
        draft = draft.noting("assumptions", UNCHANGED.format(proof))
        draft = draft.noting("limits", RENAMED) if source.is_renamed else draft
    return draft
