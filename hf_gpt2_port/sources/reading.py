"""Read a source into a Draft: find its weights, read them, and attach its tokenizer."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from torch import nn

from hf_gpt2_port.containers.opening import open_weights
from hf_gpt2_port.containers.source_files import SourceFiles
from hf_gpt2_port.errors import UsageError, some
from hf_gpt2_port.formats.toolkit.source import Source
from hf_gpt2_port.live.state import mapping_state, module_state
from hf_gpt2_port.model.activations import GELU_FORMS
from hf_gpt2_port.model.checkpoint import Draft
from hf_gpt2_port.options import AnySource, ReadOptions
from hf_gpt2_port.sources.adapters import asking_about_adapters
from hf_gpt2_port.sources.addresses import obtain
from hf_gpt2_port.sources.by_format import read_by_format
from hf_gpt2_port.sources.detection import claimants
from hf_gpt2_port.sources.locating import locate
from hf_gpt2_port.sources.tokenizer_choice import with_tokenizer


def read_source(address: AnySource, files: SourceFiles, options: ReadOptions) -> Draft:
    """Read a path, an address, a state dict or a module. Questions may still be open."""
    _require_suited(options, is_module=isinstance(address, nn.Module))
    if isinstance(address, nn.Module):
        from hf_gpt2_port.sources.by_running import read_module

        source = Source(None, module_state(address), files, options, is_live=True)
        return with_tokenizer(read_module(source, address), source, None, None)
    if isinstance(address, Mapping):
        state = mapping_state(address, options.get("weights"))
        return _read_weights(Source(None, state, files, options), None)
    obtained = obtain(address, files, options.get("base_url"))
    found = locate(obtained.path, files, options)
    state = open_weights(found.path, files, options.get("weights"))
    draft = _read_weights(Source(found.path, state, files, options), obtained.top or found.folder)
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


def _read_weights(source: Source, top: Path | None) -> Draft:
    """Read weights that come without their code, unless the user names that."""
    if (model := source.options.get("model")) is None:
        return with_tokenizer(*read_by_format(source), top)
    from hf_gpt2_port.sources.by_running import read_into_model

    # A fork still keeps its settings and its tokenizer where the trainer does.
    trainer = next(iter(claimants(source)), None)
    return with_tokenizer(read_into_model(source, model, trainer), source, trainer, top)


def _require_suited(options: ReadOptions, *, is_module: bool) -> None:
    has_model = options.get("model") is not None
    if is_module and has_model:
        raise UsageError("The source is a module already. Leave out model=.")
    if not (is_module or has_model) and (options.get("context") or options.get("call")):
        raise UsageError("--context and call= are for a model that is run. Name it with --model.")
    if options.get("characters") and options.get("tokenizer") is not None:
        raise UsageError("--characters makes the tokenizer. Leave out the other tokenizer option.")
