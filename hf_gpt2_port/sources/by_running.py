"""Read a module by running it: by a format's tables if they agree with it, or else by tracing."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from hf_gpt2_port.containers.source_files import SourceFiles
from hf_gpt2_port.errors import CheckpointError, PortError, UsageError
from hf_gpt2_port.formats.toolkit.format import if_rounded_rows
from hf_gpt2_port.formats.toolkit.source import Source
from hf_gpt2_port.live.loading import load_strictly
from hf_gpt2_port.live.proof import agrees, proven
from hf_gpt2_port.live.state import MODULE, module_state
from hf_gpt2_port.live.tracing.anatomy import Anatomy, dissect
from hf_gpt2_port.live.tracing.positions import find_context
from hf_gpt2_port.live.tracing.refusals import following
from hf_gpt2_port.live.tracing.trace import trace_module
from hf_gpt2_port.live.tracing.weights import traced_draft
from hf_gpt2_port.model.activations import canonical
from hf_gpt2_port.model.checkpoint import LM_HEAD, SCORE, Draft
from hf_gpt2_port.model.tensors import Tensors
from hf_gpt2_port.options import ReadOptions
from hf_gpt2_port.sources.by_format import read_by_format
from hf_gpt2_port.transforms.values import require_finite

SETTLED_BY_RUNNING = ("--activation", "--ignore-setting")


def read_into_module(
    module: nn.Module, stored: Tensors, origin: str, options: ReadOptions, scratch: Path
) -> tuple[Draft, dict[Any, Any]]:
    """Load a checkpoint's tensors into a module and read that. Also return the module's config."""
    load_strictly(module, stored, origin)
    live = Source(None, module_state(module), SourceFiles(scratch), options, is_live=True)
    return read_module(live, module), live.module_config()


def read_module(source: Source, module: nn.Module) -> Draft:
    """Return a Draft that is proven to compute what the module does."""
    options, stored = source.options, source.state.tensors
    weights = {name: stored[name] for name, _ in module.named_parameters() if name in stored}
    require_finite(Draft(origin=MODULE, tensors=weights))
    table = _by_tables(source)
    with following():
        anatomy = dissect(trace_module(module, options.get("call")))
        likely = table.sizes.n_positions if table else None
        context = find_context(anatomy, options.get("context"), likely)
        draft = _confirmed(table, anatomy, context) or _traced(anatomy, context, table, source)
        _require_options(draft, options)
        draft = proven(draft, anatomy)
    is_float64 = any(tensor.dtype == torch.float64 for tensor in weights.values())
    return draft if is_float64 else replace(draft, tensors=_rounded(draft.tensors))


def _by_tables(source: Source) -> Draft | None:
    """Read a module by its names, if they are a known trainer's. They only suggest."""
    with suppress(PortError):
        # What is merely tried is no part of the source, and the options are judged afterwards.
        options: ReadOptions = {**source.options, "n_head": None, "activation": None}
        trial = replace(source, files=SourceFiles(source.files.scratch), options=options)
        draft = read_by_format(trial)[0].answered(*SETTLED_BY_RUNNING)
        return None if draft.questions else draft
    return None


def _confirmed(table: Draft | None, anatomy: Anatomy, context: int) -> Draft | None:
    """Return the tables' draft if it computes what the module does, with nothing more to fold."""
    if table is None or not anatomy.scale_settings or (table.has_lora and table.lora_scale is None):
        return None
    sizes, draft = table.sizes, _measured(table, anatomy)
    found = (anatomy.trace.vocab_size, context, anatomy.width)
    if (sizes.vocab_size, sizes.n_positions, sizes.n_embd) != found or not agrees(draft, anatomy):
        return None
    return draft.noting("steps", "confirmed the settings by running the module")


def _measured(draft: Draft, anatomy: Anatomy) -> Draft:
    """Give a draft the head count and the settings that the module showed."""
    settings, own = anatomy.settings, draft.settings.activation_function
    if settings.get("activation_function") == canonical(own):
        settings["activation_function"] = own
    draft = replace(draft, n_head=anatomy.n_head, is_activation_assumed=False)
    return draft.with_settings(**settings)


def _traced(anatomy: Anatomy, context: int, table: Draft | None, source: Source) -> Draft:
    """Trace the weights. What arithmetic cannot show, such as special ids, is still the table's."""
    rows, outputs = anatomy.trace.vocab_size, anatomy.stream.logits.width
    is_classifier = bool(table and table.is_classifier)
    if not anatomy.has_head or (outputs != rows and not is_classifier):
        found = f"{outputs:,} numbers" if anatomy.has_head else "its last hidden state"
        raise CheckpointError(
            f"The module takes {rows:,} ids, but returns {found} and not a logit for each id.",
            "Pass the whole language model or, in Python, call=lambda module, ids: ... with "
            "its head. Classifiers convert only under the names of a known format.",
        )
    draft = traced_draft(anatomy, context, SCORE if is_classifier else LM_HEAD)
    if table is None:
        return _measured(
            replace(draft, implies_gpt2_tokenizer=if_rounded_rows(source, rows)), anatomy
        )
    traced = {name: getattr(draft, name) for name in ("format", "tensors", "unfolded", "notes")}
    return _measured(replace(table, **traced, lora_scale=None), anatomy)


def _require_options(draft: Draft, options: ReadOptions) -> None:
    activation = canonical(draft.settings.activation_function)
    for flag, given, found in (
        ("--n-head", options.get("n_head"), draft.n_head),
        ("--activation", canonical(options.get("activation") or ""), activation),
    ):
        if given and given != found:
            raise UsageError(
                f"{flag} is {given}, but running the module shows {found}.",
                "Build the module as it was trained or, if it is, leave the option out.",
            )


def _rounded(tensors: Tensors) -> Tensors:
    """Round the folded tensors to float32, now that they are proven."""
    return {n: t.to(torch.float32) if t.dtype == torch.float64 else t for n, t in tensors.items()}
