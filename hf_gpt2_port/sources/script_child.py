"""The child process of `--model FILE`: it runs the file under the guard, and proves the model."""

from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import nn

from hf_gpt2_port.live.running import Call
from hf_gpt2_port.live.script.own_tokenizer import scripts_tokenizer
from hf_gpt2_port.live.script.searching import Found, Search
from hf_gpt2_port.model.checkpoint import Draft
from hf_gpt2_port.plumbing.memory import reusing_memory
from hf_gpt2_port.sources import handover
from hf_gpt2_port.sources.answering import Answering
from hf_gpt2_port.sources.by_running import read_into_module


def work(job: handover.Job, workspace: Path) -> NoReturn:
    """Find the model and its tokenizer, and write what they compute, or why they cannot be read."""
    assert job.weights
    known, stored = job.known, job.weights.open(workspace)
    child = Answering(job, workspace)
    run = child.execution()

    def read(module: nn.Module, call: Call | None) -> tuple[Draft, dict[Any, Any]]:
        options: Any = {**job.options, "call": job.options.get("call") or call}
        with torch.no_grad(), reusing_memory():
            return read_into_module(module, stored, known.origin, options, workspace)

    def with_tokenizer(found: Found) -> dict[str, Any]:
        data = handover.found_as_data(found, child.as_typed)
        if job.tokenizer is None:
            return data
        expression, wanted = job.tokenizer
        wanted = replace(wanted, rows=found.draft.sizes.vocab_size)
        tokenizer = scripts_tokenizer(run, known, expression, wanted, workspace)
        return data | handover.tokenizer_as_data(tokenizer, child.as_typed)

    def finish(result: Found | BaseException) -> NoReturn:
        if isinstance(result, BaseException):
            child.fail(result)
        child.finish(lambda: with_tokenizer(result))

    Search(run, known, stored, read, finish).start()
