"""Read a source into a Checkpoint, and account for all the evidence that comes with it."""

import re
from dataclasses import replace
from functools import reduce

from torch import nn

from hf_gpt2_port import record
from hf_gpt2_port.activations import GELU_FORMS, canonical
from hf_gpt2_port.checkpoint import Checkpoint
from hf_gpt2_port.containers.contents import Opaque
from hf_gpt2_port.containers.live_module import module_state
from hf_gpt2_port.containers.opening import open_weights
from hf_gpt2_port.containers.pickles import fields
from hf_gpt2_port.errors import UsageError, some
from hf_gpt2_port.files import SourceFiles
from hf_gpt2_port.formats import settings
from hf_gpt2_port.formats.base import Format, Source
from hf_gpt2_port.formats.detection import detect
from hf_gpt2_port.formats.module_attributes import apply_module_attributes, module_records
from hf_gpt2_port.formats.recorded import asking_for_activation, with_activation, with_head_count
from hf_gpt2_port.formats.stray_settings import stray_records
from hf_gpt2_port.layouts.importing import grouped
from hf_gpt2_port.options import PathLike, ReadOptions, texts
from hf_gpt2_port.sources.adapters import asking_about_adapters
from hf_gpt2_port.sources.addresses import obtain
from hf_gpt2_port.sources.locating import locate
from hf_gpt2_port.sources.several_models import Models
from hf_gpt2_port.sources.tokenizer_choice import with_tokenizer

AnySource = PathLike | nn.Module
UNCHANGED = "the trainer's code is unchanged; to prove it, {}"
PROOF_IN_TORCH = "pass the live model to convert() in Python"
PROOF_ELSEWHERE = "compare its logits with this model's"
RENAMED = (
    "names were changed by --rename, so the arithmetic, and the orientation of the square "
    "matrices, are unchecked"
)


def read_source(address: AnySource, files: SourceFiles, options: ReadOptions) -> Checkpoint:
    """Read a path, an address or a module. Questions may still be open, and nothing is folded."""
    if isinstance(address, nn.Module):
        checkpoint, source, format = _read(Source(None, module_state(address), files, options))
        return with_tokenizer(checkpoint, source, format, None)
    obtained = obtain(address, files, options.get("base_url"))
    found = locate(obtained.path, files, options)
    state = open_weights(found.path, files, options.get("weights"))
    checkpoint, source, format = _read(Source(found.path, state, files, options))
    checkpoint = asking_about_adapters(checkpoint, found, leave_out=options.get("adapter") is False)
    if others := obtained.others or found.others:
        note = f"other checkpoints there, which were not taken: {some(others)}"
        checkpoint = checkpoint.noting("notices", note)
    proof = PROOF_IN_TORCH if source.is_torch else PROOF_ELSEWHERE
    checkpoint = checkpoint.noting("assumptions", UNCHANGED.format(proof))
    if source.is_renamed:
        checkpoint = checkpoint.noting("limits", RENAMED)
    return with_tokenizer(checkpoint, source, format, obtained.top or found.folder)


def noting_assumptions(checkpoint: Checkpoint) -> Checkpoint:
    """List what is taken for granted, now that all else has had its say."""
    notes, name = [], checkpoint.settings.activation_function
    if checkpoint.implies_gpt2_tokenizer:
        notes.append("GPT-2's tokenizer, from the size of the vocabulary; --tokenizer changes it")
    if checkpoint.is_activation_assumed and name in GELU_FORMS:
        form = f"the {GELU_FORMS[name]} GELU ({name})"
        notes.append(f"{form}, the trainer's usual one; --activation changes it")
    assumptions = (*notes, *checkpoint.notes.assumptions)
    return replace(checkpoint, notes=replace(checkpoint.notes, assumptions=assumptions))


def _read(source: Source) -> tuple[Checkpoint, Source, Format]:
    models = Models(source, detect(source))
    source = models.chosen()
    format = detect(source) if source is not models.source else models.format
    ignored = texts(source.options, "ignore_setting")
    records = list(format.records(source))
    if source.path:  # a live module is run, which shows more than what it happens to hold
        records += stray_records(source, records, format.schema)
        records += module_records(source.origin, source.state.modules)
    settings.require_stock(records, ignored)

    checkpoint = replace(format.read(source), format=format.name)
    checkpoint = reduce(settings.honour, records, checkpoint)
    checkpoint = apply_module_attributes(
        checkpoint, source.state.modules, format.activation_classes
    )
    if source.is_renamed and checkpoint.is_activation_assumed:
        reason = f"{source.origin} does not record its activation, and new names cannot show it."
        checkpoint = asking_for_activation(checkpoint.answered("--activation"), reason)
    checkpoint = _with_options(_as_it_was_exported(checkpoint, source), source.options)
    checkpoint = settings.asking_about_the_rest(checkpoint, records, ignored)
    for part in (source, *source.companions):
        for verify_checksums in part.state.checks:
            source.files.check(verify_checksums)
    return _noting_the_rest(models.accounted_for(checkpoint), source), source, format


def _as_it_was_exported(checkpoint: Checkpoint, source: Source) -> Checkpoint:
    """Weights that we exported keep their GELU form, until a trainer with another changes them."""
    path, is_open = source.path, checkpoint.is_activation_assumed
    written = record.read_record(path.parent) if path and is_open else None
    if (
        not path
        or not written
        or not written.get("exported_to")
        or source.options.get("activation")
    ):
        return checkpoint
    name = fields(written.get("model")).get("activation_function")
    if name == checkpoint.settings.activation_function or record.has_changed(
        path.parent, written, path.name
    ):
        return checkpoint
    return with_activation(checkpoint, path.with_name(record.NAME), name)


def _with_options(checkpoint: Checkpoint, options: ReadOptions) -> Checkpoint:
    if count := options.get("n_head"):
        checkpoint = with_head_count(checkpoint, count, f"--n-head is {count}")
    if name := options.get("activation"):
        own = checkpoint.settings.activation_function
        if not checkpoint.is_activation_assumed and canonical(name) != canonical(own):
            raise UsageError(
                f"--activation is {name}, but {checkpoint.origin} records {own}. Leave out, or "
                "correct, the one that is wrong."
            )
        checkpoint = with_activation(checkpoint, "--activation", name)
    if (scale := options.get("lora_scale")) is not None:
        if not checkpoint.lora:
            raise UsageError(f"{checkpoint.origin} has no LoRA adapters. Leave out --lora-scale.")
        checkpoint = replace(checkpoint, lora_scale=float(scale))
    return checkpoint


def _noting_the_rest(checkpoint: Checkpoint, source: Source) -> Checkpoint:
    if removed := [key for key, name in source.names.items() if not name]:
        checkpoint = checkpoint.noting("dropped", f"by --rename: {grouped(removed)}")
    entries = [
        f"{key} (a {value.name}, not run)" if isinstance(value, Opaque) else key
        for key, value in source.state.beside.items()
    ]
    plain = [entry for entry in entries if not re.match(r"~|/|\w:\\", entry)]  # never a path
    if plain:
        checkpoint = checkpoint.noting("dropped", f"beside the weights: {some(plain, 12)}")
    return checkpoint
