"""Read a source into a Draft: find its weights, read them, and attach its tokenizer."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import cast

from torch import nn

from hf_gpt2_port.containers.opening import open_weights
from hf_gpt2_port.containers.source_files import SourceFiles
from hf_gpt2_port.errors import NetworkError, UsageError, some
from hf_gpt2_port.formats import plugins
from hf_gpt2_port.formats.registry import named
from hf_gpt2_port.formats.toolkit.format import Format
from hf_gpt2_port.formats.toolkit.source import Source
from hf_gpt2_port.formats.toolkit.training import saved_training
from hf_gpt2_port.live.state import mapping_state, module_state
from hf_gpt2_port.model.activations import GELU_FORMS
from hf_gpt2_port.model.checkpoint import Draft
from hf_gpt2_port.options import AnySource, ReadOptions, names_code
from hf_gpt2_port.sources.adapter_base import base_address, name_the_base
from hf_gpt2_port.sources.adapters import is_adapter, with_adapter
from hf_gpt2_port.sources.addresses import obtain
from hf_gpt2_port.sources.by_format import read_by_format
from hf_gpt2_port.sources.candidates import Obtained, adapter_as_base, candidate
from hf_gpt2_port.sources.detection import claimants
from hf_gpt2_port.sources.locating import Located, locate
from hf_gpt2_port.sources.nearby_adapters import asking_about_adapters
from hf_gpt2_port.sources.tokenizer_choice import with_tokenizer
from hf_gpt2_port.sources.tokenizer_places import has_tokenizer_files
from hf_gpt2_port.tokenization.wanted import NOT_SOUGHT, ScriptsTokenizer

NAMED_BASE = "the base that the adapter names has not changed since the adapter was trained"


@dataclass(frozen=True)
class Opened:
    """A source, and what was seen on the way to it."""

    source: Source
    module: nn.Module | None = None
    found: Located | None = None
    # The folder up to which the surroundings of the weights belong to the source.
    top: Path | None = None


def read_source(address: AnySource, files: SourceFiles, options: ReadOptions) -> Draft:
    """Read a path, an address, a state dict or a module. Questions may still be open."""
    _require_suited(options, is_module=isinstance(address, nn.Module))
    choice = options.get("adapter")
    opened = _open(address, files, options, adapter=None if choice is None else False)
    if opened.module is not None or not is_adapter(opened.source):
        adapter = (
            _open(choice, files, {**options, "weights": None}, adapter=True) if choice else None
        )
        return _read(opened, adapter)
    if choice is not None:
        raise adapter_as_base(opened.source.origin)
    return _read_with_its_base(opened)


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


def _open(
    address: AnySource, files: SourceFiles, options: ReadOptions, *, adapter: bool | None
) -> Opened:
    """Open a source. `adapter` says whether a folder's adapter is meant, if that is known."""
    if isinstance(address, nn.Module):
        return Opened(Source(None, module_state(address), files, options, is_live=True), address)
    if isinstance(address, Mapping):
        return Opened(Source(None, mapping_state(address, options.get("weights")), files, options))
    if isinstance(address, Located):
        obtained, found = Obtained(address.path), address
    else:
        obtained = obtain(address, files, options.get("base_url"), adapter=adapter)
        found = locate(obtained.path, files, options, adapter=adapter)
    source = Source(
        found.path, open_weights(found.path, files, options.get("weights")), files, options
    )
    found = replace(found, others=obtained.others or found.others)
    return Opened(source, found=found, top=obtained.top or found.folder)


def _read_with_its_base(adapter: Opened) -> Draft:
    source, where = adapter.source, base_address(adapter.source)
    try:
        base = _open(
            where, source.files, {**source.options, "adapter": source.origin}, adapter=False
        )
    except NetworkError as error:
        advice = f"That is the base which {source.origin} names. {name_the_base(source)}"
        raise NetworkError(str(error), advice) from error
    how = "from the Hub" if isinstance(where, str) else "found near it"
    draft = _read(base, adapter).noting("assumptions", NAMED_BASE)
    return draft.noting("notices", f"{source.origin} was applied to its base, {how}: {where}")


def _read(base: Opened, adapter: Opened | None) -> Draft:
    draft, source, format, scripts = _read_weights(base)
    draft = _with_training(
        draft, adapter.source if adapter else source, None if adapter else format
    )
    holder, top = source, base.top
    if adapter:
        draft = with_adapter(draft, adapter.source, format)
        if has_tokenizer_files(adapter.source):  # fine-tuning may have added tokens
            holder, format, top = adapter.source, named("transformers"), None
    elif base.found and not source.lora_layers:
        draft = asking_about_adapters(draft, base.found, source)
    draft = with_tokenizer(draft, holder, format, top, scripts)
    if others := [
        name for each in (base, adapter) if each and each.found for name in each.found.others
    ]:
        note = f"other checkpoints there, which were not taken: {some(others)}"
        draft = draft.noting("notices", note)
    return draft


def _with_training(draft: Draft, source: Source, format: Format | None) -> Draft:
    """Attach the step and the losses, from the trainer's records or else from the file's name."""
    if format is None:
        training = saved_training(source)
    else:
        with plugins.blaming(format):
            training = format.training(source, draft)
    if source.state.rivals:  # nothing tells which of the file's models a loss is of
        training = replace(training, validation=None)
    path = source.path and source.path.absolute()
    if path and (step := candidate(path, Path(path.anchor)).step) is not None:
        training = replace(training, recorded={"step": step, **training.recorded})
    return replace(draft, training=training)


def _read_weights(opened: Opened) -> tuple[Draft, Source, Format | None, ScriptsTokenizer]:
    """Read weights by their names or, if their code is there, by running it."""
    source, model = opened.source, opened.source.options.get("model")
    if opened.module is None and model is None:
        return *read_by_format(source), NOT_SOUGHT
    if model is None:
        from hf_gpt2_port.sources.by_running import read_module

        return read_module(source, cast(nn.Module, opened.module)), source, None, NOT_SOUGHT
    from hf_gpt2_port.sources.by_own_model import read_into_model

    # A fork still keeps its settings and its tokenizer where the trainer does.
    trainer = next(iter(claimants(source)), None)
    draft, scripts = read_into_model(source, model, trainer)
    return draft, source, trainer, scripts


def _require_suited(options: ReadOptions, *, is_module: bool) -> None:
    has_model = options.get("model") is not None
    if is_module and has_model:
        raise UsageError("The source is a module already. Leave out model=.")
    if not (is_module or has_model) and (options.get("context") or options.get("call")):
        raise UsageError("--context and call= are for a model that is run. Name it with --model.")
    is_script = names_code(options.get("model")) or names_code(options.get("tokenizer"))
    if not is_script and any(map(options.get, ("script_args", "allow_network", "time_limit"))):
        raise UsageError(
            "--allow-network, --time-limit and a script's arguments are for a script that is run. "
            "Name it with --model."
        )
    if options.get("characters") and options.get("tokenizer") is not None:
        raise UsageError("--characters makes the tokenizer. Leave out the other tokenizer option.")
