"""Each check fails just past its limit, so that no limit can be loosened unnoticed."""

import math
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import hf_gpt2_port
from hf_gpt2_port.model.training import Training, Validation
from hf_gpt2_port.transforms import head_count
from hf_gpt2_port.verification import arrangements, outputs, trainers_loss
from hf_gpt2_port.verification.trainers_loss import Comparison
from tests.support.cases import CASES, refusal
from tests.support.models import book_model, gpt2, saved


def shifting_logits(monkeypatch, shift, column=0, when=lambda *arguments: True):
    logits_of = outputs.model_logits

    def shifted(*arguments):
        logits = logits_of(*arguments).clone()
        logits[..., column] += shift * when(*arguments)
        return logits

    monkeypatch.setattr(outputs, "model_logits", shifted)


def test_the_tolerance_on_outputs(tmp_path, monkeypatch):
    state = gpt2().state_dict()
    shifting_logits(monkeypatch, 1e-3)
    hf_gpt2_port.convert(state, tmp_path / "near", n_head=4)
    shifting_logits(monkeypatch, 2e-3)  # on top of the first
    assert "differ from the reference pass" in refusal(state, tmp_path / "far", n_head=4)


def test_the_tolerance_against_a_live_module(out, monkeypatch):
    shifting_logits(monkeypatch, 3e-3, when=lambda *arguments: len(arguments) == 3)
    assert "differ from the module's" in refusal(book_model(), out)


def test_inert_padding_must_stay_inert_in_stock_transformers(out, monkeypatch):
    logits_of = outputs.model_logits

    def leaking(*arguments):
        logits = logits_of(*arguments).clone()
        logits[..., -1] = logits.logsumexp(-1) + math.log(1e-5)
        return logits

    monkeypatch.setattr(outputs, "model_logits", leaking)
    message = refusal(CASES["transformer-lm"].source, out, pad_vocab=300)
    assert "the inert padding takes probability" in message


def test_half_precision_is_also_run_as_a_plain_load_runs_it(out):
    report = hf_gpt2_port.convert(gpt2().state_dict(), out, n_head=4, dtype="bfloat16")
    assert 1e-3 < report.verification["plain_load_error"] < 0.5
    assert report.verification["log_prob_error"] < 1e-5


def test_a_model_that_overflows_in_a_plain_load(out):
    state = gpt2().state_dict()
    for name in ("weight", "bias"):
        state[f"transformer.h.0.mlp.c_fc.{name}"] *= 3e4
    assert "where it overflows" in refusal(state, out, n_head=4, dtype="float16")


class Sample:
    spread, means = 0.5, range(200)

    def __init__(self, mean):
        self.mean = mean


@pytest.mark.parametrize(("errors", "is_refuted"), [(4.9, False), (5.6, True)])
def test_a_recorded_loss_refutes_from_five_standard_errors_on(errors, is_refuted):
    noise = 0.5 * math.sqrt(2 / 200)
    found = Comparison(Sample(0.5), 0.5 - errors * noise, their_windows=200)
    assert found.noise == pytest.approx(noise) and found.looks_worse
    assert (found.gap > found.margin) == is_refuted
    assert not replace(found, recorded=0.5 - 1.9 * noise).looks_worse


@pytest.mark.parametrize(
    ("first", "second", "measured"),
    [
        ({2: 0.2, 1: 1.0}, {2: 0.2, 1: 1.0}, 2),
        ({2: 0.2, 1: 1.0}, {1: 0.2, 2: 1.0}, None),
        ({2: 0.2, 1: 1.0}, {2: 0.2, 1: 0.9}, None),
        ({2: 1.2, 1: 3.0}, {2: 1.2, 1: 3.0}, None),
        ({4: 0.2, 1: 3.0}, {4: 0.2, 1: 3.0}, None),
    ],
    ids=["clear", "another on the second seed", "close", "cannot copy", "narrow heads"],
)
def test_a_head_count_must_win_clearly_on_two_seeds(first, second, measured, tmp_path, monkeypatch):
    monkeypatch.setattr(head_count, "_copy_losses", lambda *_, seed: (first, second)[seed])
    path = saved(gpt2(n_embd=32).state_dict(), tmp_path / "w.pt")
    assert hf_gpt2_port.inspect(path).model["n_head"] == measured


def test_a_gap_of_two_standard_errors_takes_a_larger_sample(monkeypatch):
    counts, checkpoint = [], SimpleNamespace(parameters=1e10, training=Training({"loss": 0.5}))

    def measure(checkpoint, count):
        counts.append(count)
        sample = Sample(0.5 + 2.1 * 0.5 * math.sqrt(1 / count + 1 / 200))
        sample.means = range(count)
        return sample

    monkeypatch.setattr(trainers_loss, "measure", measure)
    monkeypatch.setattr(trainers_loss, "random_windows", lambda ids, window, count: count)
    trainers_loss._compared(checkpoint, Validation("loss", None, 65, 200), None, 65)
    assert counts == [1, 4, 16, 64]


def test_a_few_windows_refute_nothing():
    sample = Sample(50.0)
    sample.means = range(15)
    assert Comparison(sample, 0.5, their_windows=200).margin == math.inf


@pytest.mark.parametrize(("gain", "is_refused"), [(0.09, False), (0.11, True)])
def test_another_arrangement_must_gain_a_tenth(gain, is_refused, monkeypatch):
    windows = SimpleNamespace(path="text")
    windows.thinned = windows.cut = lambda _: windows
    checkpoint = SimpleNamespace(
        origin="a", parameters=1, token_count=9, with_losses=lambda **measured: measured
    )

    def measure(arrangement, *_):
        return SimpleNamespace(mean=2 - gain * bool(str(arrangement)), tokens=2000)

    monkeypatch.setattr(arrangements.Arrangement, "applied", lambda self, _: self)
    monkeypatch.setattr(arrangements, "measure", measure)
    monkeypatch.setattr(arrangements, "_loss_without_context", lambda *_: 3)
    with pytest.raises(hf_gpt2_port.CheckpointError) if is_refused else nullcontext():
        found = arrangements.require_best_arrangement(checkpoint, windows, None)
        assert found == {"arrangements_tried": 35}


def test_a_loss_that_is_not_finite_is_an_error(tmp_path):
    state = gpt2().state_dict()
    for name in ("c_fc", "c_proj"):
        state[f"transformer.h.0.mlp.{name}.weight"] *= 1e30
    torch.arange(90).short().numpy().tofile(tmp_path / "ids.bin")
    with pytest.raises(hf_gpt2_port.CheckpointError, match="finite"):
        hf_gpt2_port.score(state, n_head=4, tokens=tmp_path / "ids.bin")
