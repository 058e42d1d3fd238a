import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import hf_gpt2_port
from hf_gpt2_port import IncompleteRunError, OutputError, UsageError, convert
from hf_gpt2_port.cli import main
from hf_gpt2_port.operations import recipe
from hf_gpt2_port.options import ConvertOptions
from tests.support import scripts
from tests.support.cases import CASES, ROOT, contents
from tests.support.runs import CHARACTER_CASE, copies, drawn, numbered_run


@pytest.fixture
def run(tmp_path):
    return numbered_run(tmp_path / "checkout", [50, 100, 1000])


def statuses(result):
    return {each.output.rpartition("/")[2]: each.status for each in result.checkpoints}


def test_each_checkpoint_gets_its_folder_and_its_row(run, out):
    result = convert(run, out, all=True)
    assert [each.training["step"] for each in result.checkpoints] == [50, 100, 1000]
    for each, row in zip(result.checkpoints, str(result).splitlines()[-3:], strict=True):
        step, recorded = each.training.values()
        wanted = [f"{step:,}", "best_val_loss", f"{recorded:.4f}", f"{each.loss:.4f}"]
        assert row.split() == [*wanted, str(out / f"ckpt_{step}"), "converted"]
        CHARACTER_CASE.assert_loads_from(each.output)
    convert(run / "ckpt_50.pt", out / "alone")
    assert contents(out / "alone") == contents(out / "ckpt_50")


@pytest.mark.parametrize("name", ["ckpt_100.pt", "best.pt"])
@pytest.mark.parametrize("size", [0, 5000])
def test_a_damaged_one_stops_no_other_and_is_done_next_time(name, size, run, out, capsys):
    whole = (run / "ckpt_100.pt").read_bytes()
    (run / name).write_bytes(whole[:size])
    assert main(["convert", "-i", str(run), "-o", str(out), "--all", "--json"]) == 1
    printed, error = capsys.readouterr()
    failed = [each for each in json.loads(printed)["checkpoints"] if each["status"] == "failed"]
    assert [each["source"] for each in failed] == [str(run / name)]
    assert f"{name} is damaged" in error
    (run / name).write_bytes(whole)
    stamps = {path: path.stat().st_mtime_ns for path in out.glob("*/*")}
    again = statuses(convert(run, out, all=True))
    assert again.pop(name.removesuffix(".pt")) == "converted"
    assert set(again.values()) == {"kept"}
    assert stamps == {path: path.stat().st_mtime_ns for path in stamps}


def test_one_question_for_all_is_asked_once(run, out):
    with pytest.raises(IncompleteRunError, match="3 of 3") as caught:
        convert(run, out, all=True, n_head=2)
    assert str(caught.value).count("n_head= is 2") == 1
    assert set(statuses(caught.value.run).values()) == {"failed"}
    assert not out.exists()


@pytest.mark.parametrize("change", ["weights", "dtype", "end token", "lost file"])
def test_an_outdated_folder_is_not_passed_off_as_done(change, run, out):
    convert(run, out, all=True)
    options = {"dtype": {"dtype": "float16"}, "end token": {"end_token": True}}.get(change, {})
    if change == "weights":
        shutil.copy(run / "ckpt_1000.pt", run / "ckpt_50.pt")
    if change == "lost file":
        (out / "ckpt_50/model.safetensors").unlink()
    with pytest.raises(
        IncompleteRunError, match=r"ckpt_50 is not what this command would write.*overwrite=True"
    ):
        convert(run, out, all=True, **options)
    assert set(statuses(convert(run, out, all=True, overwrite=True, **options)).values()) == {
        "converted"
    }


def test_kept_folders_are_measured_on_the_data_of_this_call(run, out, tmp_path):
    for ids in (drawn()[:500], drawn()[:500][::-1]):
        ids.tofile(tmp_path / "ids.bin")
        result = convert(run, out, all=True, tokens=tmp_path / "ids.bin")
        wanted = hf_gpt2_port.score(run / "ckpt_50.pt", tokens=tmp_path / "ids.bin").loss
        assert [each.loss for each in result.checkpoints] == [pytest.approx(wanted)] * 3


def test_what_is_no_further_checkpoint_is_left_out(run):
    (run / "latest.pt").symlink_to("ckpt_1000.pt")
    torch.save(torch.load(run / "ckpt_50.pt")["optimizer"], run / "optimizer.pt")
    torch.save(torch.arange(9), run / "batches.pt")
    drawn().tofile(run / "test.bin")
    for status in ("converted", "kept"):  # and neither are its own outputs
        wanted = dict.fromkeys(["ckpt_50", "ckpt_100", "ckpt_1000"], status)
        assert statuses(convert(run, run / "hf", all=True)) == wanted


def test_a_trainers_step_folders_and_the_tokenizer_above_them(tmp_path, out):
    run = copies("hf-bin-sharded", tmp_path / "run", "checkpoint-10", "checkpoint-9", ".")
    for path in run.glob("checkpoint-*/*"):
        if "pytorch_model" not in path.name and path.name != "config.json":
            path.unlink()
    result = convert(run, out, all=True)
    assert list(statuses(result)) == ["checkpoint-9", "checkpoint-10", "pytorch_model"]
    assert all(each.report.tokenizer for each in result.checkpoints)


@pytest.mark.parametrize(
    ("name", "folders"),
    [
        ("megatron-tp2-pp2", ["iter_0000200"]),
        ("deepspeed-zero3", ["checkpoint-1"]),
        ("fsdp-app-state", ["step-7"]),
        ("gpt2-simple", ["checkpoint-run1-model-10", "checkpoint-run1-model-20"]),
    ],
)
def test_the_files_of_one_save_are_one_checkpoint(name, folders, out):
    case = CASES[name]
    for status in ("converted", "kept"):
        assert statuses(convert(case.folder, out, all=True, **case.options)) == dict.fromkeys(
            folders, status
        )
    case.assert_loads_from(out / folders[-1])


def test_what_all_cannot_take(run, out):
    for source, options in [
        (run / "ckpt_50.pt", {}),
        ("hf:a/b", {}),
        (run, {"push_to_hub": "a/b"}),
    ]:
        with pytest.raises(UsageError, match="all=True"):
            convert(source, out, all=True, **options)
    convert(run / "ckpt_50.pt", out)
    with pytest.raises(OutputError, match="no place for subfolders"):
        convert(run, out, all=True)


def changing_options(folder):
    """For each way to ask for another folder: the options before, and after."""
    (folder / "card.md").write_text("# One")
    (folder / "other.md").write_text("# Two")
    return {
        "dtype left out": ({"dtype": "float16"}, {}),
        "padding": ({}, {"pad_vocab": 128}),
        "tokenizer": ({}, {"tokenizer": False}),
        "activation": ({}, {"activation": "gelu_new"}),
        "card": ({"card": folder / "card.md"}, {"card": folder / "other.md"}),
        "licence": ({}, {"license": "mit"}),
        "shards": ({}, {"max_shard_size": "20KB"}),
    }


def is_kept(source, out, **options):
    try:
        result = convert(source, out, all=True, **options)
    except IncompleteRunError as error:
        assert "is not what this command would write" in str(error)
        return False
    return set(statuses(result).values()) == {"kept"}


def test_a_folder_is_kept_only_under_the_options_that_shaped_it(tmp_path):
    run = numbered_run(tmp_path / "checkout", [50])
    for name, (before, after) in changing_options(tmp_path).items():
        convert(run, tmp_path / name, all=True, **before)
        assert is_kept(run, tmp_path / name, **before, n_head=4, ignore_setting="x", prompt="a")
        assert not is_kept(run, tmp_path / name, **after), name


@pytest.mark.parametrize("file", ["model.safetensors", "config.json", "tokenizer.json"])
def test_a_folder_with_a_truncated_file_is_not_kept(file, tmp_path, out):
    run = numbered_run(tmp_path / "checkout", [50])
    convert(run, out, all=True)
    (path := out / "ckpt_50" / file).write_bytes(path.read_bytes()[:-9])
    assert not is_kept(run, out)


def test_another_adapter_scale_or_tokenizer_is_another_folder(tmp_path):
    folder = shutil.copytree(ROOT / "tests/reported/peft-patterns-of-2024/input", tmp_path / "in")
    table, base, out = tmp_path / "chars.json", folder / "base", tmp_path / "out"
    table.write_text(json.dumps([chr(48 + n) for n in range(40)]))
    options = {"adapter": folder / "adapter", "lora_scale": 4, "tokenizer": table}
    convert(base, out, all=True, **options)
    assert is_kept(base, out, **options)
    assert not is_kept(base, out, **options | {"lora_scale": 16})
    assert not is_kept(base, out, adapter=False, tokenizer=table)
    weights = load_file(path := folder / "adapter/adapter_model.safetensors")
    save_file({key: -tensor for key, tensor in weights.items()}, path)
    assert not is_kept(base, out, **options)
    convert(base, out, all=True, overwrite=True, **options)
    table.write_text(json.dumps([chr(49 + n) for n in range(40)]))
    assert not is_kept(base, out, **options)


def test_a_change_in_a_file_that_the_script_imports_is_another_folder(tmp_path, out, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    scripts.trained_model()
    scaled = scripts.MODEL.replace("self.tokens(ids)", "FACTOR * self.tokens(ids)")
    parts = scripts.SETTINGS, scripts.FOUR, "from factor import FACTOR", scaled, scripts.TRAINING
    given = scripts.script(*parts)
    scripts.script("FACTOR = 2", name="factor.py")
    convert(".", out, all=True, model=given)
    assert is_kept(".", out, model=given)
    scripts.script("FACTOR = 3", name="factor.py")
    assert not is_kept(".", out, model=given)


def test_the_options_that_a_recipe_leaves_out_are_declared_ones():
    left_out = recipe.LEAVE_THE_MODEL_ALONE | recipe.SHOWN_BY_THE_DRAFT
    assert left_out < ConvertOptions.__annotations__.keys()
