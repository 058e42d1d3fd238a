"""Output appears whole or not at all, and nothing of the user's is lost."""

import itertools
import os
import resource
import signal
import stat
import sys
from contextlib import contextmanager
from functools import partial

import pytest

import hf_gpt2_port
from hf_gpt2_port import OutputError
from hf_gpt2_port.plumbing import conversion_json
from hf_gpt2_port.plumbing.staging import staged
from hf_gpt2_port.verification import written
from tests.support.cases import CASES, contents, refusal

SOURCE = CASES["nanogpt-bias"].source
KILLED = 9


def write(out, version):
    with staged(out, [], overwrite=True) as stage:
        for name in ("config.json", "model.safetensors", f"only-in-{version}"):
            (stage.folder / name).write_text(version)
        conversion_json.write_record(stage.folder, {"version": version})
        stage.place()


def visible(folder):
    return {name: data for name, data in contents(folder).items() if not name.startswith(".")}


def is_killed_at(step, action):
    """Runs `action` in a child that dies, with no tidying, just before its nth use of the disk."""
    if child := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in (0, KILLED)
        return status == KILLED
    steps, status = itertools.count(), 1

    def watch(event, _):
        if (
            event in ("open", "os.rename", "os.remove", "os.rmdir", "os.mkdir")
            and next(steps) == step
        ):
            os._exit(KILLED)

    try:
        sys.addaudithook(watch)
        action()
        status = 0
    finally:
        os._exit(status)


@pytest.mark.parametrize("before", ["absent", "empty", "an earlier output"])
@pytest.mark.parametrize("is_current_folder", [False, True])
def test_a_kill_at_any_moment(before, is_current_folder, tmp_path, monkeypatch):
    for version in ("old", "new"):
        write(tmp_path / version, version)
    old, new = contents(tmp_path / "old") if "earlier" in before else {}, contents(tmp_path / "new")
    for step in itertools.count():
        out = tmp_path / str(step) / "out"
        (out.parent if before == "absent" else out).mkdir(parents=True)
        if old:
            write(out, "old")
        monkeypatch.chdir(out if is_current_folder and out.exists() else tmp_path)
        if not is_killed_at(step, lambda out=out: write(out, "new")):
            break
        if (out / "config.json").exists():
            assert visible(out) in (old, new)
        with staged(out, [], overwrite=True):  # the next run, which does not finish either
            pass
        assert contents(out) in (old, new)
        write(out, "new")
        assert contents(out) == new and os.listdir(out.parent) == ["out"]
        assert sorted(os.listdir(out)) == sorted(new)
    assert step > 15


def test_a_second_run_at_the_same_destination_is_turned_away(out):
    with staged(out, [], overwrite=False) as stage:
        (stage.folder / "config.json").write_text("first")
        with pytest.raises(OutputError, match="Another run"):
            hf_gpt2_port.convert(SOURCE, out)
        stage.place()
    assert contents(out.parent) == {"out/config.json": b"first"}


@contextmanager
def room_for(size):
    """To a program, a limit on the size of files is much like a full disk."""
    handler, limits = (
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN),
        resource.getrlimit(resource.RLIMIT_FSIZE),
    )
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize("size", [10, 5000])
@pytest.mark.parametrize("target", [None, "scratch", "nanogpt", "llmc"])
def test_a_full_disk_leaves_the_earlier_output(size, target, out):
    write(out, "old")
    before = contents(out.parent)
    with pytest.raises(OutputError, match=r"Could not write .*too large"), room_for(size):
        if target:
            hf_gpt2_port.export(SOURCE, out, to=target, overwrite=True)
        else:
            hf_gpt2_port.convert(SOURCE, out, overwrite=True)
    assert contents(out.parent) == before and os.listdir(out.parent) == ["out"]


def test_an_interrupt_leaves_the_earlier_output(out, monkeypatch):
    write(out, "old")
    before = contents(out.parent)
    monkeypatch.setattr(
        written, "check_folder", lambda *_, **__: signal.raise_signal(signal.SIGINT)
    )
    # A shell starts a job in the background with SIGINT ignored, and Python then leaves it so.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            hf_gpt2_port.convert(SOURCE, out, overwrite=True)
    finally:
        signal.signal(signal.SIGINT, inherited)
    assert contents(out.parent) == before


def test_a_destination_that_cannot_be_made(tmp_path, out):
    out.write_text("mine")
    assert "already exists" in refusal(SOURCE, out, overwrite=True)
    with pytest.raises(OutputError, match="Could not write"):
        hf_gpt2_port.convert(SOURCE, out / "inside")
    with pytest.raises(hf_gpt2_port.UsageError, match="empty"):
        hf_gpt2_port.convert(SOURCE, "")
    assert contents(tmp_path) == {"out": b"mine"}


def test_missing_parents_are_made_but_not_left_by_a_failure(tmp_path):
    with pytest.raises(hf_gpt2_port.CheckpointError):
        hf_gpt2_port.convert(tmp_path / "absent", tmp_path / "a" / "b" / "out")
    assert not os.listdir(tmp_path)
    report = hf_gpt2_port.convert(SOURCE, tmp_path / "a" / "b" / "out")
    assert sorted(os.listdir(tmp_path / "a" / "b" / "out")) == report.files


def test_the_current_folder_is_filled_and_stays_the_same_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for _ in range(2):
        assert hf_gpt2_port.convert(SOURCE, ".", overwrite=True).files == sorted(os.listdir())


def test_a_link_is_followed(tmp_path, out):
    out.symlink_to(tmp_path / "real")
    for _ in range(2):
        hf_gpt2_port.convert(SOURCE, out, overwrite=True)
    assert out.is_symlink() and (tmp_path / "real" / "config.json").exists()


def test_overwrite_replaces_all_of_our_own_files_and_no_others(out):
    hf_gpt2_port.convert(SOURCE, out)
    assert "--overwrite" in refusal(SOURCE, out)
    assert "holds the input" in refusal(out, out, overwrite=True)
    assert "holds the input" in refusal(SOURCE, out, overwrite=True, card=out / "README.md")
    hf_gpt2_port.convert(SOURCE, out, overwrite=True, max_shard_size="10KB")
    assert not (out / "model.safetensors").exists()
    (out / "thesis.tex").write_text("mine")
    before = contents(out)
    assert "thesis.tex" in refusal(SOURCE, out, overwrite=True)
    assert contents(out) == before


@pytest.mark.parametrize("shard_size", ["10KB", "1GB"])
def test_a_fine_tuned_model_saved_over_the_folder_is_not_replaced(shard_size, out):
    hf_gpt2_port.convert(SOURCE, out, max_shard_size=shard_size)
    model = hf_gpt2_port.load(out)
    model.transformer.ln_f.bias.data += 1
    model.save_pretrained(out, max_shard_size=shard_size)
    before = contents(out)
    message = refusal(SOURCE, out, overwrite=True)
    assert "safetensors" in message and "Not even --overwrite" in message
    assert contents(out) == before


@pytest.mark.parametrize(("name", "target"), [("README.md", None), ("ckpt.pt", "nanogpt")])
def test_contents_decide_whether_a_file_has_changed(name, target, out):
    def write_again():
        write = partial(hf_gpt2_port.export, to=target) if target else hf_gpt2_port.convert
        write(SOURCE, out, overwrite=True)

    write_again()
    os.utime(out / name, (4e9, 4e9))
    write_again()
    data, status = (out / name).read_bytes(), (out / name).stat()
    (out / name).write_bytes(data[:-1] + b"!")
    os.utime(out / name, ns=(status.st_atime_ns, status.st_mtime_ns))
    with pytest.raises(OutputError, match=f"changed since this tool wrote them: {name}"):
        write_again()


def test_a_file_that_is_edited_meanwhile_is_not_lost(out):
    write(out, "old")
    with pytest.raises(OutputError, match="changed"), staged(out, [], overwrite=True) as stage:
        (out / "config.json").write_text("mine")
        stage.place()
    assert (out / "config.json").read_text() == "mine"


@pytest.mark.parametrize("is_empty", [True, False])
@pytest.mark.parametrize("is_current_folder", [True, False])
def test_what_file_managers_and_notebooks_leave_blocks_nothing_and_stays(
    is_empty, is_current_folder, out, monkeypatch
):
    if not is_empty:
        write(out, "old")
    (out / ".ipynb_checkpoints").mkdir(parents=True)
    litter = dict.fromkeys((".DS_Store", "Thumbs.db", ".ipynb_checkpoints/a.ipynb"), b"mine")
    for name, data in litter.items():
        (out / name).write_bytes(data)
    monkeypatch.chdir(out if is_current_folder else out.parent)
    written = hf_gpt2_port.convert(SOURCE, out, overwrite=not is_empty).files
    assert {name: data for name, data in contents(out).items() if name not in written} == litter


def test_a_file_that_appears_meanwhile_is_not_lost(out):
    write(out, "old")
    with pytest.raises(OutputError, match="notes"), staged(out, [], overwrite=True) as stage:
        (out / "notes").write_text("mine")
        stage.place()
    assert (out / "notes").exists()


def test_files_follow_the_umask(out):
    previous = os.umask(0o027)
    try:
        hf_gpt2_port.convert(SOURCE, out)
    finally:
        os.umask(previous)
    assert {stat.S_IMODE(path.stat().st_mode) for path in out.iterdir()} == {0o640}
    assert stat.S_IMODE(out.stat().st_mode) == 0o750
