"""Files that another user or a container wrote: what cannot be read is never passed over."""

import os
import shutil
import subprocess
import sys

import pytest

import hf_gpt2_port
from tests.support.cases import CASES, ROOT, contents, refusal
from tests.support.models import book_model, gpt2, saved

# Without these capabilities, root obeys file modes like anyone else.
UNPRIVILEGED = ["setpriv", "--bounding-set=-dac_override,-dac_read_search", "--inh-caps=-all"]
PREFIX = UNPRIVILEGED if os.name == "posix" and os.geteuid() == 0 else []
pytestmark = pytest.mark.skipif(
    os.name != "posix" or (bool(PREFIX) and not shutil.which("setpriv")),
    reason="file modes cannot be enforced here",
)


@pytest.fixture
def run():
    def run_with(modes, *arguments):
        before = {path: path.stat().st_mode for path in modes}
        for path, mode in modes.items():
            path.chmod(mode)
        command = [*PREFIX, sys.executable, "-m", "hf_gpt2_port", *map(str, arguments)]
        result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
        for path, mode in before.items():
            path.chmod(mode)
        return result

    return run_with


def assert_denied(result, path):
    assert result.returncode == 1 and f"{path}: Permission denied" in result.stderr


def test_an_older_file_does_not_stand_in_for_the_latest(run, tmp_path):
    folder = tmp_path / "in"
    CASES["transformer-lm"].copy(folder)
    shutil.copy(folder / "model.pt", folder / "model-prev.pt")
    assert_denied(run({folder / "model.pt": 0}, "inspect", folder), folder / "model.pt")


@pytest.mark.parametrize("target", ["on-another-disk.pt", "model.pt"])
def test_nor_does_it_when_the_latest_is_a_broken_link(target, tmp_path, out):
    folder = tmp_path / "in"
    CASES["transformer-lm"].copy(folder)
    (folder / "model.pt").rename(folder / "model-prev.pt")
    (folder / "model.pt").symlink_to(target)
    assert f"{folder / 'model.pt'} is missing" in refusal(folder, out)


@pytest.mark.parametrize("closed", ["checkpoint-20", "checkpoint-20/model.safetensors"])
def test_an_older_step_does_not_stand_in_for_the_latest(closed, run, tmp_path):
    for step in (10, 20):
        gpt2().save_pretrained(tmp_path / f"checkpoint-{step}")
    assert_denied(run({tmp_path / closed: 0}, "inspect", tmp_path), tmp_path / closed)


def test_an_unreadable_file_of_weights_may_be_the_one_that_is_meant(run, tmp_path):
    paths = [saved(book_model().state_dict(), tmp_path / name) for name in ("a.pth", "b.pth")]
    assert "several checkpoints: a.pth, b.pth" in run({paths[1]: 0}, "inspect", tmp_path).stderr


def test_what_cannot_be_the_model_need_not_be_readable(run, tmp_path):
    folder = tmp_path / "in"
    CASES["transformer-lm"].copy(folder)
    (folder / "logs").mkdir()
    (folder / "notes.txt").write_text("private")
    modes = {folder / name: 0 for name in ("logs", "notes.txt", "optim.pt")}
    assert "transformer-lm in" in run(modes, "inspect", folder).stdout


@pytest.mark.parametrize("inner", ["", "model.pt"])
def test_a_closed_folder_is_not_said_to_be_missing(inner, run, tmp_path):
    folder = tmp_path / "in"
    CASES["transformer-lm"].copy(folder)
    assert_denied(run({folder: 0}, "inspect", folder / inner), folder / inner)


def test_a_write_protected_output_is_not_overwritten(run, out):
    source = CASES["mingpt"].source
    hf_gpt2_port.convert(source, out)
    before = contents(out.parent)
    assert_denied(run({out: 0o555}, "convert", "-i", source, "-o", out, "--overwrite"), out)
    assert contents(out.parent) == before
