"""The child process of `--tokenizer FILE:EXPRESSION`, for a file other than that of `--model`.

The file first runs as if it were imported, since its main block may train a new tokenizer over the
saved one. That block runs only if the tokenizer is not there without it.
"""

from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NoReturn

from torch import nn

from hf_gpt2_port.errors import PortError
from hf_gpt2_port.live.script.clock import Clock
from hf_gpt2_port.live.script.own_tokenizer import has_size_for, scripts_tokenizer
from hf_gpt2_port.live.script.watching import ModuleCall, Modules
from hf_gpt2_port.sources import handover
from hf_gpt2_port.sources.answering import Answering
from hf_gpt2_port.tokenization.wanted import ScriptsTokenizer, Wanted


def work(job: handover.Job, workspace: Path) -> NoReturn:
    """Run the file until it ends or is about to train the model, and write its tokenizer."""
    assert job.tokenizer
    child, (expression, wanted) = Answering(job, workspace), job.tokenizer
    run = child.execution()
    find = partial(scripts_tokenizer, run, job.known, expression, wanted, workspace)
    modules, tried = Modules({}, run.code), set[int]()

    def conclude() -> NoReturn:
        with modules.looking_away():
            child.finish(lambda: handover.tokenizer_as_data(find(), child.as_typed))

    def finish_if_it_fits() -> None:
        found = ScriptsTokenizer()
        with suppress(PortError), clock.paused(), modules.looking_away():
            found = find()
        if found.vocabulary and has_size_for(found.vocabulary.size, wanted.rows):
            child.finish(lambda: handover.tokenizer_as_data(found, child.as_typed))

    def on_call(call: ModuleCall) -> None:
        if call.is_outermost and id(call.module) not in tried and _has_rows(call.module, wanted):
            tried.add(id(call.module))
            finish_if_it_fits()
        if call.is_outermost:
            run.loops.count_round()

    def on_time_limit() -> NoReturn:
        run.note_time_limit()
        conclude()

    clock = Clock(job.script.time_limit, on_time_limit)
    modules.watch(on_call, run.loops.count_round, run.loops.start_afresh)
    if run.run_as_imported():
        finish_if_it_fits()
        run.run_the_rest()
    conclude()


def _has_rows(module: nn.Module, wanted: Wanted) -> bool:
    return any(weight.shape[:1] == (wanted.rows,) for weight in module.parameters())
