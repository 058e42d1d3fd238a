"""Read a checkpoint through the model that the user names: a module, or a file that builds one."""

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import cloudpickle
from torch import nn

from hf_gpt2_port.containers.torch_writing import save_torch
from hf_gpt2_port.errors import UsageError, ask
from hf_gpt2_port.formats.toolkit.format import Format
from hf_gpt2_port.formats.toolkit.source import Source
from hf_gpt2_port.live.guard.child import started
from hf_gpt2_port.live.loading import copied
from hf_gpt2_port.model.checkpoint import Draft
from hf_gpt2_port.options import DEFAULT_TIME_LIMIT, parse_model
from hf_gpt2_port.plumbing.paths import user_path
from hf_gpt2_port.sources import handover
from hf_gpt2_port.sources.by_format import noting_the_rest
from hf_gpt2_port.sources.by_running import read_into_module
from hf_gpt2_port.sources.contradictions import asking_about_contradictions
from hf_gpt2_port.sources.several_models import Models

# The options that bear on reading a module. Those that choose and rename tensors are spent.
FOR_THE_MODULE = ("call", "context", "format", "n_head", "activation", "lora_scale")


def read_into_model(source: Source, model: str | nn.Module, trainer: Format | None) -> Draft:
    """Load a checkpoint into the model that the user names, and read that."""
    models = Models(source, None)
    ask(models.questions())
    source = models.chosen()
    # Before any code is run, so that a damaged file is the first thing that the user hears of.
    rest = models.accounted_for(noting_the_rest(Draft(origin=source.origin, tensors={}), source))
    options: Any = {name: source.options.get(name) for name in FOR_THE_MODULE}
    if isinstance(model, str):
        draft, config, how = _in_a_child(source, model, options)
    else:
        how, scratch = "loaded the weights into a copy of the given model", source.files.scratch
        draft, config = read_into_module(
            copied(model), source.renamed, source.origin, options, scratch
        )
    draft = draft.noting("dropped", *rest.notes.dropped)
    notes = replace(draft.notes, steps=(how, *draft.notes.steps))
    draft = replace(draft, origin=source.origin, notes=notes)
    return asking_about_contradictions(draft, source, trainer, config)


def _in_a_child(source: Source, model: str, options: Any) -> tuple[Draft, dict[Any, Any], str]:
    path = user_path(parse_model(model)[0])
    if not path.is_file():
        raise UsageError(f"{path} is not a file. Pass --model the file that defines your model.")
    exchange = Path(tempfile.mkdtemp(dir=source.files.scratch)).resolve()
    limit = source.options.get("time_limit") or DEFAULT_TIME_LIMIT
    job = {
        "model": model,
        "file": source.files.use(path),
        "origin": source.origin,
        "exchange": exchange,
        "options": options,
        "allow_network": bool(source.options.get("allow_network")),
        "time_limit": limit,
    }
    with started("hf_gpt2_port.sources.script_child") as child:
        save_torch(source.renamed, exchange / handover.WEIGHTS)
        if status := child.run(cloudpickle.dumps(job)):
            if "Timeout (" in child.errors:
                raise UsageError(f"{path} did not end in {limit} s. Pass a longer --time-limit.")
            raise UsageError(f"{path} ended with status {status}: {child.errors[-2000:]}")
    answer = handover.read_tree(exchange / handover.ANSWER)
    if "error" in answer:
        raise handover.error_from_data(answer["error"])
    return handover.draft_from_data(answer["draft"]), answer["config"], answer["how"]
