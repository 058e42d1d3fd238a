"""Losses that refute a conversion: the trainer's own, and that on the user's data."""

import json
import re
from copy import deepcopy

import numpy as np
import pytest
import torch

import hf_gpt2_port
from hf_gpt2_port import MissingSettingError
from tests.support.cases import CASES, contents, refusal
from tests.support.models import saved
from tests.support.runs import (
    CHARACTER_CASE,
    cut,
    drawn,
    loss_of,
    nanogpt_checkout,
    nanogpts_loss,
    stock,
)


def test_an_honest_run_shows_both_losses(tmp_path, out):
    report = hf_gpt2_port.convert(nanogpt_checkout(tmp_path / "checkout"), out)
    found, theirs = report.verification, nanogpts_loss()
    assert found["recorded_loss"] == pytest.approx(theirs)
    assert 0 < abs(found["validation_loss"] - theirs) < 3 * found["validation_noise"] < 0.1
    for text in (str(report), (out / "README.md").read_text().replace("\\", "")):
        assert f"step 500, best_val_loss {theirs:.4f}" in text
        assert f"validation loss {found['validation_loss']:.3f}" in text
        assert "repeated random tokens" not in text
    assert b"val.bin" not in b"".join(contents(out).values())


def test_a_fork_with_another_attention_scale_is_refused_everywhere(tmp_path, out):
    path = nanogpt_checkout(tmp_path / "checkout", scale=1 / 16)
    message = refusal(path, out)
    assert re.search(
        r"best_val_loss=.*val\.bin.*--model.*--ignore-setting best_val_loss", message, re.S
    )
    assert list(hf_gpt2_port.inspect(path).needs) == ["--ignore-setting"]
    with pytest.raises(MissingSettingError, match="ignore_setting='best_val_loss'"):
        hf_gpt2_port.load(path)
    with pytest.raises(MissingSettingError, match="best_val_loss"):
        hf_gpt2_port.export(path, out, to="scratch")
    found = hf_gpt2_port.score(path, tokens=path.parents[1] / "data/shakespeare_char/val.bin")
    assert "records best_val_loss" in found.notices[0]


def test_changed_data_is_settled_by_the_flag_that_the_refusal_names(tmp_path, out):
    path = nanogpt_checkout(tmp_path / "checkout")
    drawn()[::-1].tofile(path.parents[1] / "data/shakespeare_char/val.bin")
    assert "data has changed" in refusal(path, out)
    report = hf_gpt2_port.convert(path, out, ignore_setting=["best_val_loss"])
    assert "by --ignore-setting, best_val_loss was not checked" in report.assumptions
    hf_gpt2_port.verify(path, out)


def test_the_wrong_code_in_model_does_not_settle_it(tmp_path, out):
    model = stock("nanogpt-char")
    path = nanogpt_checkout(tmp_path / "checkout")
    fork = torch.load(path)
    state = {k: t * (16 if ".c_attn." in k else 1) for k, t in model.state_dict().items()}
    theirs = {k: t.T if re.search(r"\.c_\w+\.weight", k) else t for k, t in state.items()}
    torch.save(fork | {"model": theirs}, path)
    assert "other code than that in --model" in refusal(path, out, model=as_linear(model))


def as_linear(model):
    """The same model with nanoGPT's layers."""
    model = deepcopy(model)
    for parent in list(model.modules()):
        for name, layer in parent.named_children():
            if type(layer).__name__ == "Conv1D":
                setattr(parent, name, torch.nn.Linear(*layer.weight.shape))
    return model


@pytest.mark.parametrize(("luck", "batches"), [(0.06, 20), (0.35, 1), (-1, 20)])
def test_a_lucky_or_unlucky_record_is_no_cause_for_refusal(luck, batches, tmp_path):
    path = nanogpt_checkout(tmp_path / "checkout", best_val_loss=nanogpts_loss() - luck)
    run = torch.load(path)
    torch.save(run | {"config": run["config"] | {"eval_iters": batches}}, path)
    report = hf_gpt2_port.inspect(path)
    assert not report.needs
    assert "validation_loss" in report.verification


@pytest.mark.parametrize("loss", [1e9, float("nan"), "2.0", None, torch.ones(2)], ids=str)
def test_what_is_no_loss_is_not_shown(loss, tmp_path, out):
    report = hf_gpt2_port.convert(nanogpt_checkout(tmp_path / "checkout", best_val_loss=loss), out)
    assert report.training == {"step": 500}
    assert "validation_loss" not in report.verification


@pytest.mark.parametrize("data", [b"", b"\1\0" * 5, b"\xff" * 900, b"version https://git-lfs"])
def test_unusable_validation_data_is_named_and_stops_nothing(data, tmp_path, out):
    path = nanogpt_checkout(tmp_path / "checkout")
    (path.parents[1] / "data/shakespeare_char/val.bin").write_bytes(data)
    assert re.search("was not checked: .*val.bin", hf_gpt2_port.convert(path, out).notices[0])


def transformer_lm_run(folder, *events):
    """The case, with data and with these (tokens before its save, key, extra loss) in its log."""
    run, ids = folder / "run", drawn("transformer-lm")
    CASES["transformer-lm"].copy(run)
    (folder / "encoded").mkdir()
    np.save(folder / "encoded/valid.npy", ids)
    loss = loss_of(stock("transformer-lm"), cut(ids, 32))[0]
    lines = [json.dumps({key: loss + more, "step": 256000 - ago}) for ago, key, more in events]
    (run / "json-log-plots.log").write_text("\n".join([*lines, '{"cut": ']))
    return run


STEADY = [(3000, "loss", -1), (2000, "loss", -1), (1000, "loss", -1)]


@pytest.mark.parametrize("fault", [0, 0.5])
@pytest.mark.parametrize(
    ("before", "key"),
    [
        ([], "valid_loss"),
        ([*STEADY, (0, "loss", -1)], "loss"),
        ([(ago - 500, key, more) for ago, key, more in STEADY], "loss"),
    ],
)
def test_transformer_lms_validation_loss(before, key, fault, tmp_path):
    report = hf_gpt2_port.inspect(transformer_lm_run(tmp_path, *before, (0, key, -fault)))
    assert list(report.training) == ["seen_tokens", "valid_loss"]
    assert ("valid_loss" in report.needs.get("--ignore-setting", "")) == bool(fault)
    assert ("validation_loss" in report.verification) != bool(fault)


def test_transformer_lms_training_loss_is_not_taken_for_it(tmp_path):
    report = hf_gpt2_port.inspect(transformer_lm_run(tmp_path, *STEADY, (0, "loss", -1)))
    assert (report.training, report.needs) == ({"seen_tokens": 256000}, {})


@pytest.mark.parametrize(("trained", "fault"), [(128, 0), (32, 0), (128, 1.5)])
def test_build_nanogpt_even_with_windows_shorter_than_its_context(trained, fault, tmp_path):
    """Positions past 32 repeat the trained ones, or are noise."""
    state = {
        k: t.T if re.search(r"\.c_\w+\.weight", k) else t
        for k, t in stock("nanogpt-char").state_dict().items()
    }
    own = state["transformer.wpe.weight"]
    noise = 3 * torch.randn(96, own.shape[1], generator=torch.Generator().manual_seed(0))
    state["transformer.wpe.weight"] = torch.cat([own, noise if trained == 32 else own.repeat(3, 1)])
    run = {"model": state, "config": {"n_head": 4}, "step": 5000}
    path = saved(run, tmp_path / "log/model_05000.pt")
    loss = loss_of(hf_gpt2_port.load(path, format="build-nanogpt"), cut(drawn(), trained + 1)[:20])[
        0
    ]
    saved(run | {"val_loss": loss - fault}, path)
    (tmp_path / "edu_fineweb10B").mkdir()
    np.save(tmp_path / "edu_fineweb10B/edufineweb_val_000000.npy", drawn())
    report = hf_gpt2_port.inspect(path, format="build-nanogpt")
    assert bool(report.needs) == bool(fault)
    assert ("windows of 32 tokens" in " ".join(report.limits)) == (trained == 32)


@pytest.mark.parametrize(
    ("name", "recorded"),
    [
        ("build-nanogpt", {"step": 10000, "val_loss": 4.0}),
        ("megatron-v3", {"step": 200}),
        ("gpt2-simple", {"step": 20}),
        ("deepspeed-zero3", {"step": 1}),
        ("hf-trainer-lightning", {"step": 500, "epoch": 1}),
        ("transformer-lm", {"seen_tokens": 256000, "valid_loss": pytest.approx(3.9458, abs=1e-4)}),
        ("mingpt", {}),
    ],
)
def test_the_step_and_the_losses_are_read(name, recorded):
    assert hf_gpt2_port.inspect(CASES[name].source).training == recorded


def test_logs_give_the_losses_of_this_very_step(tmp_path):
    path = CASES["llmc-fp32"].copy(tmp_path / "llmc").rename(tmp_path / "model_00000020.bin")
    (tmp_path / "main.log").write_text("s:20 tel:3.2500\ns:20 trl:3.1 lr:0.1\ns:200 tel:3.0000\n")
    assert hf_gpt2_port.inspect(path).training == {"step": 20, "val_loss": 3.25}
    history = [
        {"step": 5, "eval_loss": 3.0},
        {"step": 9, "loss": 2.0},
        {"step": 9, "eval_loss": 2.5},
    ]
    for name, recorded in [
        ("checkpoint-9", {"step": 9, "loss": 2.0, "eval_loss": 2.5}),
        ("best", {}),
    ]:
        path = CASES["hf-legacy-bin"].copy(tmp_path / name)
        state = {"global_step": 9, "log_history": history}
        (tmp_path / name / "trainer_state.json").write_text(json.dumps(state))
        assert hf_gpt2_port.inspect(path).training == recorded


def home_made(tmp_path, change):
    """The trained model under other names, with `change` applied to each block's attention."""
    state = torch.load(CHARACTER_CASE.source)["model"]
    state = {
        k.replace("attn.", "mix."): change(k, t).clone() if "attn.c_" in k else t
        for k, t in state.items()
    }
    drawn().tofile(tmp_path / "ids.bin")
    options = {"rename": [r"mix\.=attn."], "n_head": 4, "activation": "gelu"}
    return saved(state, tmp_path / "w.pt"), options | {"tokens": tmp_path / "ids.bin"}


def fused(change):
    return lambda key, tensor: change(tensor) if "c_attn" in key else tensor


@pytest.mark.parametrize(
    ("change", "found"),
    [
        (
            lambda key, t: t.T if "c_proj.weight" in key else t,
            "with attn.c_proj.weight transposed it",
        ),
        (
            fused(lambda t: t.unflatten(0, (3, -1))[[2, 0, 1]].flatten(0, 1)),
            "order value, query, key it",
        ),
        (
            fused(lambda t: t.unflatten(0, (3, 4, -1)).transpose(0, 1).flatten(0, 2)),
            "with query, key and value stored head",
        ),
        (
            lambda key, t: torch.cat([part.T for part in t.split(t.shape[1])]),
            "matrices transposed and attn.c_proj",
        ),
    ],
)
def test_the_data_refutes_what_renaming_cannot_show(change, found, tmp_path, out):
    path, options = home_made(tmp_path, change)
    message = refusal(path, out, **options)
    assert found in message
    assert "--model" in message


@pytest.mark.parametrize(
    "ids", [drawn, lambda: drawn()[::-1], lambda: drawn()[:12], lambda: np.arange(4000) ** 2 % 71]
)
def test_a_right_renaming_passes_on_any_data_and_is_not_called_proven(ids, tmp_path, out):
    path, options = home_made(tmp_path, lambda key, tensor: tensor)
    ids().astype(np.uint16).tofile(options["tokens"])
    report = hf_gpt2_port.convert(path, out, **options)
    assert report.verification["arrangements_tried"] == 35
    assert "only --model proves them" in report.limits[0]
    CHARACTER_CASE.assert_loads_from(out, n_head=4)
