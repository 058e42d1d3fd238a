"""A call leaves no trace in the caller's process, however many threads make one."""

import gc
import logging
import os
import random
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import torch
import transformers
from huggingface_hub.utils import are_progress_bars_disabled

import hf_gpt2_port
from hf_gpt2_port.plumbing import host
from tests.support.cases import CASES
from tests.support.models import book_model, gpt2, needs_recent_libraries


def process_state():
    layer, model = torch.nn.Linear(2, 2), transformers.PreTrainedModel
    return {
        "new layers": (layer.weight.device, layer.weight.dtype),
        "patched": (torch.nn.init.normal_, torch.linspace, model.tie_weights, model.init_weights),
        "logs": [logging.getLogger(name).level for name in ("transformers", "huggingface_hub")],
        "bars": (are_progress_bars_disabled(), transformers.logging.is_progress_bar_enabled()),
        "environment": dict(os.environ),
        "warnings": list(warnings.filters),
        "interpreter": (gc.get_threshold(), sys.getswitchinterval()),
        "random": random.getstate(),
    }


def test_conversions_at_once_are_right_and_leave_nothing_patched(tmp_path):
    cases = [CASES[name] for name in ("openai-tf-half", "llmc-fp32", "llmc-bf16", "mingpt")]
    models = [book_model(), gpt2()]

    def convert(number):
        case, out = cases[number % len(cases)], tmp_path / str(number)
        hf_gpt2_port.convert(case.source, out, prompt="To be")
        hf_gpt2_port.convert(models[number % 2], tmp_path / f"live-{number}")
        case.assert_loads_from(out)

    convert(-1)  # imports may add warning filters
    before, draws = process_state(), torch.get_rng_state()
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(convert, range(8)))
    assert torch.equal(torch.get_rng_state(), draws)
    assert process_state() == before


@needs_recent_libraries
def test_the_callers_other_threads_build_real_layers_meanwhile(out):
    done, devices = threading.Event(), set()

    def build():
        while not done.wait(0.001):
            devices.add(torch.nn.Linear(2, 2).weight.device.type)

    with ThreadPoolExecutor() as threads:
        threads.submit(build)
        try:
            hf_gpt2_port.convert(gpt2(n_layer=24), out)
        finally:
            done.set()
    assert devices == {"cpu"}


def test_a_shared_change_lasts_from_its_first_user_to_its_last():
    events = []

    @host.shared
    def change():
        events.append("changed")
        yield
        events.append("restored")

    first, second = change(), change()
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    assert events == ["changed"]
    second.__exit__(None, None, None)
    assert events == ["changed", "restored"]
