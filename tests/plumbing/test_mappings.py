"""As on Windows, nothing that is mapped or open may be moved or removed."""

import gc
import os
import shutil
from pathlib import Path

import pytest

import hf_gpt2_port
from hf_gpt2_port import GPTModel, PortError
from hf_gpt2_port.operations.download import download
from tests.support.cases import CASES, contents
from tests.support.mirror import FLIP
from tests.support.runs import drawn

pytestmark = pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux")


def in_use():
    mapped = [line.split(None, 5)[-1] for line in Path("/proc/self/maps").read_text().splitlines()]
    opened = [os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()]
    return [Path(name) for name in (*mapped, *opened) if not os.path.isdir(name)]  # noqa: PTH112


@pytest.fixture(autouse=True)
def _as_on_windows(monkeypatch):
    def guarded(function):
        def call(path, *arguments, **options):
            where = Path(path).absolute()
            if options.get("dir_fd") is None and any(p.is_relative_to(where) for p in in_use()):
                refused.append(where.name)
                raise PermissionError(13, "The file is being used by another process", str(path))
            return function(path, *arguments, **options)

        return call

    refused = []
    for module, name in [(os, "rename"), (os, "replace"), (os, "unlink"), (shutil, "rmtree")]:
        monkeypatch.setattr(module, name, guarded(getattr(module, name)))
    gc.disable()  # or it could help by chance
    yield
    gc.enable()
    assert all(name.endswith("lock") for name in refused)  # which is tried again once released


def zipped(name, tmp_path):
    return shutil.make_archive(tmp_path / "run", "zip", CASES[name].folder)


@pytest.mark.parametrize("name", ["transformer-lm", "openai-tf-half", "hf-flax", "deepspeed-zero3"])
def test_every_operation_on_an_archive(name, tmp_path, out):
    source = zipped(name, tmp_path)
    drawn()[:99].tofile(tmp_path / "ids.bin")
    for overwrite in (False, True):
        hf_gpt2_port.convert(source, out, overwrite=overwrite, tokens=tmp_path / "ids.bin")
    hf_gpt2_port.verify(source, out)
    hf_gpt2_port.inspect(source)
    hf_gpt2_port.score(source, tokens=tmp_path / "ids.bin")
    GPTModel.from_checkpoint(source)
    CASES[name].assert_loads_from(source)
    assert sorted(os.listdir(tmp_path)) == ["ids.bin", "out", "run.zip"]


@pytest.mark.parametrize("target", ["nanogpt", "scratch", "llmc"])
@pytest.mark.parametrize("name", ["out", "model.bin"])
def test_an_export(target, name, tmp_path):
    hf_gpt2_port.export(zipped("transformer-lm", tmp_path), tmp_path / name, to=target)
    CASES["transformer-lm"].assert_loads_from(tmp_path / name, activation="gelu_new", n_head=4)


@pytest.mark.parametrize("failure", ["question", "verification", "interrupt"])
def test_a_failure_that_is_still_held(failure, tmp_path, out, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    if failure == "verification":
        monkeypatch.setattr("hf_gpt2_port.verification.outputs.TOLERANCE", -1)
    if failure == "interrupt":
        monkeypatch.setattr("hf_gpt2_port.verification.folder.load_tokenizer", interrupt)
    source = zipped("scratch-lora" if failure == "question" else "transformer-lm", tmp_path)
    with pytest.raises((PortError, KeyboardInterrupt)) as caught:
        hf_gpt2_port.convert(source, out)
    assert not isinstance(caught.value, hf_gpt2_port.OutputError)
    assert os.listdir(tmp_path) == ["run.zip"]


def test_a_download_that_fails_its_checksum_once(mirror, tmp_path):
    mirror.fail("data", FLIP)
    download("124M", tmp_path)
    assert contents(tmp_path / "124M") == contents(CASES["openai-tf"].folder)
