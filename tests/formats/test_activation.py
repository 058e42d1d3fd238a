"""What a file cannot show is listed as assumed or asked for, and no advice leads past that."""

import zipfile

import pytest
import torch
import transformers

import hf_gpt2_port
from tests.support.cases import CASES, for_cases, refusal
from tests.support.models import bare_state, gpt2, saved


def as_before_torch_2_1(source, target):
    with zipfile.ZipFile(source) as new, zipfile.ZipFile(target, "w") as old:
        for name in new.namelist():
            if not name.endswith("/byteorder"):
                old.writestr(name, new.read(name))
    return target


@for_cases()
def test_the_summary_says_what_it_takes_for_granted(case):
    report = hf_gpt2_port.inspect(case.source, **case.options)
    (line,) = [line for line in str(report).splitlines() if "code is unchanged" in line]
    assert "to prove it" in line and any(map(line.endswith, report.assumptions))
    is_recorded = report.format.startswith(
        ("transformers", "megatron", "fairseq", "mlx", "transformer-lens")
    )
    assert is_recorded or "GELU" in str(report.assumptions)


@pytest.mark.parametrize("is_bare", [False, True])
def test_nanogpt_that_may_be_from_early_2023_is_asked_about(is_bare, tmp_path, out):
    state, options = bare_state("nanogpt-char")
    source = saved(state, tmp_path / "bare.pt") if is_bare else CASES["nanogpt-char"].source
    old = as_before_torch_2_1(source, tmp_path / "old.pt")
    assert "17 May 2023" in refusal(old, out, **options)
    for name in ("gelu", "gelu_new"):
        hf_gpt2_port.convert(old, out, activation=name, overwrite=True, **options)
        assert hf_gpt2_port.verify(old, out).model["activation_function"] == name


@for_cases("nanogpt-2022", "nanogpt-2023-01", "build-nanogpt")
def test_an_old_file_whose_settings_date_it_is_not(case, tmp_path):
    (path, *_) = sorted(case.folder.rglob("*.pt"), reverse=True)
    case.assert_loads_from(as_before_torch_2_1(path, tmp_path / "old.pt"))


def test_an_untied_head_without_masks_is_not_taken_for_mingpt(tmp_path, out):
    state, options = bare_state("mingpt")
    del options["format"]
    assert not hf_gpt2_port.inspect(saved(state, tmp_path / "whole.pt"), **options).needs
    path = saved({k: t for k, t in state.items() if ".attn.bias" not in k}, tmp_path / "w.pt")
    assert "--activation" in refusal(path, out, **options)
    assert "erf GELU" in hf_gpt2_port.inspect(path, format="nanogpt", **options).assumptions[0]


@pytest.mark.parametrize(
    ("name", "word"), [("scratch-fast", "trf_blocks"), ("build-nanogpt", "wte"), ("mingpt", "wte")]
)
def test_after_renaming_the_activation_is_asked_for(name, word, tmp_path, out):
    case = CASES[name]
    state = torch.load(case.source) if name == "scratch-fast" else bare_state(name)[0]
    path = saved({key.replace(word, "mine"): t for key, t in state.items()}, tmp_path / "w.pt")
    options = {"rename": [f"mine={word}"], "n_head": case.facts["n_head"]}
    assert "pass --activation" in refusal(path, out, **options)
    report = hf_gpt2_port.convert(path, out, activation="gelu_new", **options)
    assert "orientation" in str(report.limits) and "unchecked" in str(report.limits)
    case.assert_loads_from(out, n_head=None)


def test_after_renaming_a_recorded_activation_is_enough(tmp_path):
    tree = torch.load(CASES["nanogpt-bias"].folder / "ckpt.pt")
    tree["model"] = {key.replace("wte", "mine"): t for key, t in tree["model"].items()}
    tree["model_args"]["activation_function"] = "relu"
    model = hf_gpt2_port.load(saved(tree, tmp_path / "w.pt"), rename=["mine=wte"])
    assert model.config.activation_function == "relu"


@pytest.mark.parametrize("name", ["mingpt", "hf-legacy-bin", "transformer-lm"])
@pytest.mark.parametrize(
    ("key", "tensor", "said"),
    [
        ("h.0.attn.c_attn.lora_A", torch.ones(2, 32), "lacks one of its two"),
        ("h.0.attn.c_attn.lora_magnitude_vector", torch.ones(96), "merge_and_unload"),
        ("head.gain", torch.ones(()), "may have been trained"),
        ("prompt.weight", torch.ones(4, 32), "may have been trained"),
    ],
)
def test_no_error_suggests_dropping_what_could_be_trained(name, key, tensor, said, tmp_path, out):
    state, options = bare_state(name)
    message = refusal(saved(state | {key: tensor}, tmp_path / "w.pt"), out, **options)
    assert said in message and "drop" not in message.replace(str(tmp_path), "")


def test_a_counter_may_be_dropped(tmp_path, out):
    state, options = bare_state("mingpt")
    path = saved(state | {"steps.seen": torch.tensor(7)}, tmp_path / "w.pt")
    assert "--rename '^NAME$='" in refusal(path, out, **options)
    CASES["mingpt"].assert_loads_from(path, rename=[r"^steps\.seen$="], **options)


@pytest.mark.parametrize(
    ("kind", "said"),
    [("TokenClassification", "token-classification"), ("QuestionAnswering", "question-answering")],
)
def test_other_heads_are_refused_by_name(kind, said, tmp_path, out):
    model = gpt2(getattr(transformers, f"GPT2For{kind}"))
    model.save_pretrained(tmp_path / "in")
    for source in (tmp_path / "in", saved(model.state_dict(), tmp_path / "w.pt")):
        message = refusal(source, out)
        assert said in message and "--rename" not in message
