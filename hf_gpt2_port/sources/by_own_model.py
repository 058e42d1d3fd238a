"""Read a checkpoint through the model that the user names: a module, or a script."""

from dataclasses import replace
from typing import Any

from torch import nn

from hf_gpt2_port.errors import UsageError, ask
from hf_gpt2_port.formats.toolkit.format import Format
from hf_gpt2_port.formats.toolkit.source import Source
from hf_gpt2_port.model.checkpoint import Draft
from hf_gpt2_port.options import PathLike
from hf_gpt2_port.sources.by_format import noting_the_rest
from hf_gpt2_port.sources.by_script import run_script
from hf_gpt2_port.sources.contradictions import asking_about_contradictions
from hf_gpt2_port.sources.handover import Answer
from hf_gpt2_port.sources.recorded import all_records, what_is_known
from hf_gpt2_port.sources.several_models import Models
from hf_gpt2_port.sources.unseen_settings import asking_about_activation, with_heads_settled
from hf_gpt2_port.tokenization.wanted import ScriptsTokenizer

# The options that bear on reading a module. Those that choose and rename tensors are spent by then.
FOR_THE_MODULE = ("call", "context", "format", "activation", "lora_scale")
MOST_SKIPPED = 10


def read_into_model(
    source: Source, model: PathLike | nn.Module, trainer: Format | None
) -> tuple[Draft, ScriptsTokenizer]:
    """Load a checkpoint into the model that the user names, and read that and its tokenizer."""
    models = Models(source, None)
    ask(models.questions())
    source = models.chosen()
    # Before any code is run, so that a damaged file is the first thing that the user hears of.
    rest = models.accounted_for(noting_the_rest(Draft(origin=source.origin, tensors={}), source))
    if not source.renamed:
        raise UsageError(
            f"{source.origin} has no named tensors to load into a model. Leave out --model."
        )
    records = all_records(source, trainer)
    known = what_is_known(source, records)
    options: Any = {name: source.options.get(name) for name in FOR_THE_MODULE}
    if isinstance(model, nn.Module):
        answer = _from_a_copy(source, model, options)
    else:
        answer = run_script(source, model, known, options)
    assert answer.draft
    draft = answer.draft.noting("dropped", *rest.notes.dropped)
    notes = replace(draft.notes, steps=(answer.how, *draft.notes.steps))
    draft = replace(draft, origin=source.origin, notes=notes).noting("notices", *_skipped(answer))
    draft = asking_about_contradictions(draft, source, records, answer)
    draft = asking_about_activation(draft, source, records, answer.defaults)
    return with_heads_settled(draft, known, answer.doubts, source.renamed), answer.tokenizer


def _from_a_copy(source: Source, model: nn.Module, options: Any) -> Answer:
    from hf_gpt2_port.live.loading import copied
    from hf_gpt2_port.sources.by_running import read_into_module

    stored, scratch = source.renamed, source.files.scratch
    draft, config = read_into_module(copied(model), stored, source.origin, options, scratch)
    return Answer(draft, config, "loaded the weights into a copy of the given model")


def _skipped(answer: Answer) -> list[str]:
    lines = [f"- {each}" for each in answer.skipped[:MOST_SKIPPED]]
    more = len(answer.skipped) - len(lines)
    lines += [f"- and {more} more"] if more else []
    return ["in the script, this was skipped or changed:", *lines] if lines else []
