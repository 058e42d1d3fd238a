"""Damaged or ambiguous input is refused with the file and the cause, and leaves no output."""

import io
import json
import os
import re
import shutil
import tarfile
import zipfile
from pathlib import Path

import pytest
import torch

import hf_gpt2_port
from hf_gpt2_port.hf_folder import saving
from hf_gpt2_port.plumbing import limits
from tests.support.cases import CASES, cases_but, edit_json, for_cases, refusal
from tests.support.mirror import XML_ERROR
from tests.support.models import TORCH_FILES, bare_state, saved

PLACEHOLDERS = {
    "git lfs pull": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n",
    "HTML": b"\n<!DOCTYPE html><html><body>Too many users have viewed this file</body></html>",
    "XML": XML_ERROR,
    "empty": b"",
}
for_torch_cases = for_cases(*TORCH_FILES)
# A tokenizer that only lies nearby is named as unread, and --adapter would name the intact copy.
for_whole_cases = cases_but("nanogpt-own-tokenizer", "peft-beside-base")


def files_read(case, folder):
    """The copies of the files that a conversion reads."""
    names = {
        file["name"] for file in hf_gpt2_port.inspect(case.source, **case.options).source_files
    }
    return [path for name in sorted(names) for path in folder.rglob(name)]


@for_whole_cases
def test_a_failed_download_in_place_of_any_file(case, tmp_path, out):
    source = case.copy(tmp_path / "in")
    paths = files_read(case, tmp_path / "in")
    assert paths
    for path in paths:
        original = path.read_bytes()
        for said, placeholder in PLACEHOLDERS.items():
            path.write_bytes(placeholder)
            message = refusal(source, out, **case.options)
            assert path.name in message and said in message
        path.write_bytes(original)


@for_whole_cases
def test_any_truncated_file(case, tmp_path, out):
    source = case.copy(tmp_path / "in")
    for path in files_read(case, tmp_path / "in"):
        original = path.read_bytes()
        for share in (0.01, 0.5, 0.9):
            path.write_bytes(original[: 1 + int(share * len(original))])
            assert path.name in refusal(source, out, **case.options)
        path.write_bytes(original)


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("openai-tf-sharded", "model.ckpt.data-00001-of-00002"),
        ("openai-tf", "model.ckpt.index"),
        ("openai-tf", "vocab.bpe"),
        ("hf-bin-sharded", "pytorch_model-00002-of-00002.bin"),
        ("hf-bin-sharded", "pytorch_model.bin.index.json"),
        ("hf-flax-sharded", "flax_model-00001-of-00003.msgpack"),
        ("hf-tf-h5-sharded", "tf_model-00002-of-00002.h5"),
        ("keras-hub-sharded", "model_00001.weights.h5"),
        ("fsdp-dcp", "pytorch_model_fsdp_0/.metadata"),
        ("fsdp-dcp", "pytorch_model_fsdp_0/__1_0.distcp"),
        ("megatron-core-b", "iter_0000010/__0_0.distcp"),
        *(
            ("deepspeed-zero3", f"global_step1/zero_pp_rank_{rank}_mp_rank_00_{part}_states.pt")
            for rank in (0, 1)
            for part in ("model", "optim")
        ),
    ],
)
def test_a_missing_part(name, file, tmp_path, out):
    source = CASES[name].copy(tmp_path / "in")
    (source / file).unlink()
    assert f"{Path(file).name} is missing" in refusal(source, out)


@pytest.mark.parametrize(
    ("name", "file", "tensor"),
    [
        ("openai-tf-half", "model.ckpt.data-00000-of-00001", "model/"),
        ("openai-tf-sliced", "model.ckpt.data-00000-of-00001", "model/"),
        ("openai-tf", "model.ckpt.index", "index"),
        ("transformer-lm", "model.pt", "blocks."),
        ("mingpt", "model.pt", "transformer.h."),
        ("scratch-with-optimizer", "model_and_optimizer.pth", "optimizer_state_dict"),
        ("megatron-tp2-pp2", "iter_0000200/mp_rank_01_001/model_optim_rng.pt", "mp_rank_01_001"),
        ("megatron-v0", "checkpoint.zip", "CRC"),
        ("keras-file", "model.keras", "CRC"),
        ("fsdp-dcp", "checkpoint-1/pytorch_model_fsdp_0/__1_0.distcp", "transformer."),
        (
            "deepspeed-zero3",
            "checkpoint-1/global_step1/zero_pp_rank_1_mp_rank_00_optim_states.pt",
            "checksum",
        ),
    ],
)
def test_one_flipped_bit_where_there_are_checksums(name, file, tensor, tmp_path, out):
    source = CASES[name].copy(tmp_path / "in")
    data = bytearray((tmp_path / "in" / file).read_bytes())
    data[len(data) // 10 if file.endswith(".distcp") else len(data) * 3 // 5] ^= 1  # not a header
    (tmp_path / "in" / file).write_bytes(data)
    message = refusal(source, out, **CASES[name].options)
    assert Path(file).name in message and tensor in message


def test_a_flipped_bit_in_a_gzipped_tar(tmp_path, out):
    path = Path(shutil.make_archive(tmp_path / "a", "gztar", CASES["llmc-v1"].folder))
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    assert "a.tar.gz is damaged" in refusal(path, out)


def test_a_damaged_newest_checkpoint_is_not_passed_over_for_an_older_one(tmp_path, out):
    source = CASES["transformer-lm"].copy(tmp_path / "in")
    shutil.copy(source / "model.pt", source / "model-prev.pt")
    os.truncate(source / "model.pt", 5000)
    assert "model.pt is damaged" in refusal(source, out)


@pytest.mark.parametrize(
    ("name", "file", "section", "key"),
    [
        ("openai-tf-half", "hparams.json", None, "n_layer"),
        ("transformer-lm", "params.json", "hparams", "n_layer"),
        ("transformer-lm-projected", "params.json", "hparams", "n_embed"),
        ("transformer-lm-tf", "run/params.json", "hparams", "n_embd"),
        ("mingpt", "config.json", "model", "n_embd"),
        ("hf-flax", "config.json", None, "n_layer"),
        ("hf-tf-h5", "config.json", None, "n_embd"),
        ("hf-legacy-bin", "config.json", None, "vocab_size"),
        ("keras-hub", "config.json", "config", "num_layers"),
        ("mlx-lm", "mlx_model/config.json", None, "n_layer"),
        ("fsdp-dcp", "checkpoint-1/config.json", None, "n_layer"),
        ("deepspeed-zero3", "checkpoint-1/config.json", None, "n_embd"),
    ],
)
def test_settings_from_another_run(name, file, section, key, tmp_path, out):
    source, path = CASES[name].copy(tmp_path / "in"), tmp_path / "in" / file
    settings = json.loads(path.read_text())
    values = settings[section] if section else settings
    actual = values[key]
    for wrong, said in ((777, f"have {actual}."), ("many", "whole number"), ([1], "whole number")):
        values[key] = wrong
        path.write_text(json.dumps(settings))
        message = refusal(source, out)
        assert path.name in message and key in message and said in message


@for_cases("transformer-lm", "mingpt", "scratch-fast", "nanogpt-char", "llmc-v1", "nshepperd")
def test_a_tokenizer_with_more_tokens_than_rows(case, out):
    message = refusal(case.source, out, tokenizer=CASES["hf-flax"].folder, **case.options)
    assert "401 tokens" in message and f"{case.facts['vocab_size']} rows" in message


def test_the_sp_model_of_another_run(tmp_path, out):
    source = CASES["transformer-lm-2019"].copy(tmp_path / "in")
    shutil.copy(CASES["transformer-lm"].folder / "sp.model", source)
    assert "250 tokens" in refusal(source, out)


@for_torch_cases
def test_unknown_and_missing_tensors_are_reported_together(case, tmp_path, out):
    state, options = bare_state(case.name)
    gone = [key for key, tensor in state.items() if ".1." in key and tensor.ndim == 1][:2]
    state = {k: v for k, v in state.items() if k not in gone} | {"adapter.weight": torch.ones(3, 3)}
    message = refusal(saved(state, tmp_path / "w.pt"), out, **options)
    assert all(
        key.removeprefix("_orig_mod.").replace(".linear", "") in message
        for key in [*gone, "adapter.weight"]
    )


@for_torch_cases
def test_no_single_tensor_can_go_missing_unnoticed(case, tmp_path):
    state, options = bare_state(case.name)
    whole = hf_gpt2_port.load(saved(state, tmp_path / "w.pt"), **options).state_dict()
    for key in state.keys() - {"out_head.linear.bias"}:  # a classifier need not have a bias
        path = saved({k: v for k, v in state.items() if k != key}, tmp_path / "w.pt")
        try:
            model = hf_gpt2_port.load(path, **options)
        except hf_gpt2_port.CheckpointError:
            continue
        assert all(torch.equal(t, whole[name]) for name, t in model.state_dict().items()), key


@for_torch_cases
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_weights_that_are_not_finite(case, value, tmp_path, out):
    state, options = bare_state(case.name)
    key = next(k for k, t in state.items() if ".1." in k and t.ndim == 2 and "mask" not in k)
    state[key][1, 1] = value
    options.pop("n_head")  # this cause must come before any question
    message = refusal(saved(state, tmp_path / "w.pt"), out, **options)
    assert "NaN or infinite" in message and re.search(r"h\.1\.\w+\.c_\w+\.(weight|bias)", message)


def test_a_dtype_that_overflows(tmp_path, out):
    state, options = bare_state("mingpt")
    state["transformer.wpe.weight"][0, 0] = -1e5
    assert "wpe.weight would overflow float16" in refusal(
        saved(state, tmp_path / "w.pt"), out, dtype="float16", **options
    )


@pytest.mark.parametrize(
    ("tensor", "said"),
    [
        (torch.ones(32, dtype=torch.int8), "Quantised"),
        (torch.ones(31), "shapes"),
        (torch.ones(()), "shapes"),
        (torch.ones(0), "shapes"),
    ],
)
def test_a_tensor_of_the_wrong_kind(tensor, said, tmp_path, out):
    state, options = bare_state("mingpt")
    message = refusal(
        saved(state | {"transformer.h.1.ln_2.bias": tensor}, tmp_path / "w.pt"), out, **options
    )
    assert said in message and "transformer.h.1.ln_2.bias" in message


@pytest.mark.parametrize(
    "names",
    [
        ("openai-tf", "openai-tf-half"),
        ("transformer-lm", "transformer-lm-2019"),
        ("scratch-fast", "nanogpt-char"),
        ("llmc-v1", "megatron-v3"),
    ],
)
def test_several_runs_in_one_folder_are_listed(names, tmp_path, out):
    for number, name in enumerate(names):
        CASES[name].copy(tmp_path / "in" / f"run{number}")
    message = refusal(tmp_path / "in", out)
    assert all(part in message for part in ("several", "run0/", "run1/"))


def test_several_state_dicts_in_one_file_are_listed(tmp_path, out):
    state, _ = bare_state("mingpt")
    assert "teacher, student" in refusal(
        saved({"teacher": state, "student": state}, tmp_path / "w.pt"), out
    )


@pytest.mark.parametrize(
    "member", ["../escaped", "/tmp/escaped", "a/../../escaped", "..\\escaped", "C:\\escaped"]
)
def test_an_archive_member_that_leads_outside(member, tmp_path, out):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr(member, "x")
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        archive.addfile(tarfile.TarInfo(member), io.BytesIO())
    with tarfile.open(tmp_path / "link.tar", "w") as archive:
        link = tarfile.TarInfo("innocent")
        link.type, link.linkname = tarfile.SYMTYPE, member
        archive.addfile(link)
    for name, said in (("a.zip", member), ("a.tar", member), ("link.tar", "innocent")):
        assert f"{said}, that could lead outside" in refusal(tmp_path / name, out)


@pytest.mark.parametrize("kind", ["zip", "gztar"])
def test_an_archive_that_unpacks_past_the_limit(kind, tmp_path, out, monkeypatch):
    monkeypatch.setattr(limits, "ARCHIVE_ALLOWANCE", 2**20)
    (tmp_path / "zeros").mkdir()
    (tmp_path / "zeros" / "model.pt").write_bytes(bytes(2**21))
    assert "limit of 1,048,576" in refusal(
        shutil.make_archive(tmp_path / "a", kind, tmp_path / "zeros"), out
    )


def test_a_shard_index_may_not_lead_out_of_its_folder(tmp_path, out):
    source = CASES["hf-bin-sharded"].copy(tmp_path / "in")
    edit_json(source / "pytorch_model.bin.index.json", weight_map={"a": "../other.bin"})
    assert "outside its own folder" in refusal(source, out)


def test_a_path_named_in_a_checkpoint_is_followed_only_within_the_project(tmp_path):
    run = CASES["transformer-lm-tf"].copy(tmp_path / "project")
    shutil.move(tmp_path / "project" / "sp.model", tmp_path / "elsewhere.model")
    (tmp_path / "project" / "notes.txt").write_text("private")
    for named in ("../elsewhere.model", str(tmp_path / "elsewhere.model"), "notes.txt"):
        edit_json(run / "params.json", sp_model_path=named)
        report = hf_gpt2_port.inspect(run)
        assert report.tokenizer is None and "notes" not in str(report)
    shutil.move(tmp_path / "elsewhere.model", tmp_path / "project")
    edit_json(run / "params.json", sp_model_path="/another/machine/elsewhere.model")
    assert hf_gpt2_port.inspect(run).tokenizer["origin"] == "elsewhere.model"


def test_a_mistyped_path_never_becomes_a_request(hub, out):
    assert "does not exist" in refusal("openai-community/gpt2", out)
    assert "no tokenizer at" in refusal(
        CASES["mingpt"].source, out, tokenizer="openai-community/gpt2"
    )
    assert not hub.requests
    assert "404" in refusal("hf:account/absent", out)


def test_files_that_are_no_model(tmp_path, out):
    folder = CASES["transformer-lm"].folder
    assert "no known format" in refusal(folder / "optim.pt", out)
    assert "not a checkpoint" in refusal(folder / "params.json", out)
    assert "holds no tensors" in refusal(
        CASES["nanogpt-char"].folder / "data/shakespeare_char/meta.pkl", out
    )
    (tmp_path / "empty").mkdir()
    assert "no checkpoint in" in refusal(tmp_path / "empty", out)
    os.mkfifo(tmp_path / "pipe")
    assert "not a regular file" in refusal(tmp_path / "pipe", out)


def test_a_source_that_changes_meanwhile(tmp_path, out, monkeypatch):
    source = CASES["mingpt"].copy(tmp_path / "in")
    save = saving.save_folder

    def save_while_the_trainer_does(*arguments):
        save(*arguments)
        shutil.copy(CASES["mingpt"].source, tmp_path / "in" / "next")
        (tmp_path / "in" / "next").replace(source)

    monkeypatch.setattr(saving, "save_folder", save_while_the_trainer_does)
    assert "changed while it was being read" in refusal(source, out)


@pytest.mark.parametrize(
    "options",
    [
        {"n_head": 0},
        {"dtype": "int8"},
        {"format": "gpt3"},
        {"max_shard_size": "big"},
        {"pad_vocab": 10},
        {"nhead": 4},
        {"labels": "a,b"},
        {"activation": "elu"},
        {"public": True},
        {"license": "a: b"},
    ],
    ids=str,
)
def test_a_bad_option_is_named(options, out):
    assert next(iter(options)).replace("_", "-") in refusal(CASES["mingpt"].source, out, **options)
