"""What runs in the background changes no result and no error, and never outlives its call."""

import itertools
import struct
import threading
import weakref
from concurrent.futures import CancelledError
from dataclasses import replace

import pytest
import torch

import hf_gpt2_port
from hf_gpt2_port import progress
from hf_gpt2_port.background import Background
from hf_gpt2_port.files import SourceFiles
from hf_gpt2_port.operations import writing
from hf_gpt2_port.output.shards import with_first_batch_started
from hf_gpt2_port.sources.reading import read_source
from tests.support.cases import CASES, contents, refusal
from tests.support.models import bare_state, saved


def overwritten_with(value, tmp_path):
    """A torch file in which one weight no longer is what its checksum was taken from."""
    state, options = bare_state("transformer-lm")
    state["ln_f.g"][0] = 1234.5
    path = saved(state, tmp_path / "w.pt")
    path.write_bytes(path.read_bytes().replace(struct.pack("<f", 1234.5), struct.pack("<f", value)))
    return path, options


@pytest.mark.parametrize("value", [1.0, torch.nan])
@pytest.mark.parametrize("with_head_count", [True, False])
def test_a_failed_checksum_is_named_before_anything_that_it_causes(
    value, with_head_count, tmp_path, out, monkeypatch
):
    monkeypatch.setattr(writing, "save_folder", lambda *_: pytest.fail("it began to write"))
    path, options = overwritten_with(value, tmp_path)
    options = options if with_head_count else {}
    assert "ln_f.g fails its checksum" in refusal(path, out, **options)
    with pytest.raises(hf_gpt2_port.CheckpointError, match="fails its checksum"):
        hf_gpt2_port.export(path, out, to="scratch", **options)


def test_a_job_aside_does_not_wait_for_the_others():
    done = threading.Event()
    with Background() as background:
        waiting = background.start(done.wait, timeout=60)
        background.start_aside(done.set)
        assert waiting.result()


@pytest.mark.parametrize("start", [Background.start, Background.start_aside])
def test_leaving_stops_the_running_job_and_drops_the_rest(start):
    class Endless:
        def __len__(self):
            return 1

        def __iter__(self):
            return itertools.count()

    running = threading.Event()

    def endless():
        for _ in progress.track(Endless(), "Working"):
            running.set()

    with Background() as background:
        first, second = start(background, endless), start(background, endless)
        running.wait()
    assert isinstance(first.exception(), CancelledError) and second.cancelled()


def test_no_thread_outlives_a_conversion_or_a_refusal(tmp_path, out):
    def workers():
        return {t for t in threading.enumerate() if t.name.startswith("ThreadPoolExecutor")}

    before = workers()
    refusal(CASES["mingpt"].source, out, labels="a,b")
    hf_gpt2_port.convert(CASES["mingpt"].source, out)
    assert workers() <= before


def test_only_the_first_batch_is_computed_early_and_it_is_let_go_once_loaded(tmp_path):
    checkpoint = read_source(CASES["mingpt"].source, SourceFiles(tmp_path), {})
    computed = {}

    def watched(name, tensor):
        def load():
            values = tensor.owned()
            computed[name] = weakref.ref(values)
            return values

        return replace(tensor, load=load)

    names, tensors = list(checkpoint.tensors), checkpoint.tensors
    size = sum(tensors[name].nbytes for name in names[:5]) + 1
    with Background() as background:
        lazy = checkpoint.with_tensors({n: watched(n, t) for n, t in tensors.items()})
        started = with_first_batch_started(lazy, size, background)
        background.start(int).result()
    assert list(computed) == names[:5]
    for name in names[:5]:
        early = computed[name]
        assert started.tensors[name].load() is early()
        assert early() is None


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.enable_grad, torch.autocast])
def test_the_callers_torch_mode_changes_nothing(mode, tmp_path, out):
    source = CASES["transformer-lm-projected"].source
    hf_gpt2_port.convert(source, tmp_path / "plain", pad_vocab=500)
    with mode("cpu") if mode is torch.autocast else mode():
        hf_gpt2_port.convert(source, out, pad_vocab=500)
    assert contents(out) == contents(tmp_path / "plain")
