"""Code under the guard writes as it likes, and none of the user's files changes."""

import hashlib
import os
import socket
import sqlite3
from contextlib import closing

import pytest

from hf_gpt2_port.live.guard import landlock, scratch_copy
from tests.support.guarded import run_guarded

needs_landlock = pytest.mark.skipif(not landlock.version(), reason="this system has no Landlock")
LAYERS = [pytest.param(True, marks=needs_landlock, id="landlock"), pytest.param(False, id="hooks")]
IMPORTS = """
import ctypes, logging, os, pickle, shutil, sqlite3, subprocess, sys
from pathlib import Path
import numpy, torch, safetensors.torch  # the other libraries are imported under the guard
ONE = torch.ones(2)
LIBC = ctypes.CDLL(None)
"""
TRAIN = "import sentencepiece as sp; sp.SentencePieceTrainer."
SENTENCE_PIECE = "vocab_size=12, hard_vocab_limit=False, minloglevel=2"
TOKENIZER = "import tokenizers as t; t.Tokenizer(t.models.BPE({'a': 0}, []))"
# Each has a folder D to itself, which holds the files below.
NATIVE = {
    "torch.save": "torch.save(ONE, D + '/file'); assert torch.load(D + '/file').sum() == 2",
    "torch.save-keyword": "torch.serialization.save(ONE, f=Path(D, 'file'))",
    "torch.jit.save": "torch.jit.save(torch.jit.script(torch.nn.ReLU()), D + '/file')",
    "script.save": "torch.jit.script(torch.nn.ReLU()).save(D + '/file')",
    "safetensors": "safetensors.torch.save_file({'a': ONE}, D + '/file')",
    "safetensors-model": "safetensors.torch.save_model(torch.nn.Linear(1, 1), D + '/file')",
    "safetensors-numpy": "import safetensors.numpy as s; s.save_file({}, D + '/file')",
    "sentencepiece": TRAIN + f"train(input='text.txt', model_prefix=D + '/sp', {SENTENCE_PIECE})",
    "sentencepiece-text": TRAIN
    + "Train(f'--input=text.txt --model_prefix={D}/sp "
    + f"--{SENTENCE_PIECE.replace(', ', ' --').lower()}')",
    "tokenizers": TOKENIZER + ".save(D + '/file')",
    "tokenizers-model": TOKENIZER + ".model.save(D)",
    "h5py": "import h5py; h5py.File(D + '/file', 'w').close()",
    "sqlite3": "c = sqlite3.connect(D + '/db'); c.execute('drop table t'); c.commit()",
}
PYTHON = {
    "open": "open(D + '/file', 'w').write('x'); assert open(D + '/file').read() == 'x'",
    "append": "open(D + '/file', 'a').write('x'); assert open(D + '/file').read()[0] == 'm'",
    "new-file": "os.makedirs(D + '/a/b'); Path(D, 'a/b/new').write_text('x')",
    "logging": "logging.FileHandler(D + '/file', 'w').close()",
    "numpy.save": "numpy.savez(D + '/arrays', a=ONE.numpy())",
    "numpy.tofile": "ONE.numpy().tofile(D + '/file')",
    "numpy.memmap": "m = numpy.memmap(D + '/file'); m[:] = 0; m.flush()",
    "remove": "os.remove(D + '/file')",
    "rmtree": "shutil.rmtree(D)",
    "rename": "os.replace(D + '/file', D + '/sp.model')",
    "move-folder": "shutil.move(D, D + '.old')",
    "copy": "shutil.copy2('text.txt', D + '/file')",
    "chmod": "os.chmod(D + '/file', 0o400)",
    "resolved": "P = Path(D).resolve(); (P / 'new').write_text(''); (P / 'new').unlink()",
    "chdir": "os.chdir(D); open('file', 'w').close()",
}
# These cannot be diverted from an absolute path, so there they are refused.
LOW_LEVEL = {
    "os.open": "os.close(os.open(D + '/file', os.O_WRONLY | os.O_TRUNC))",
    "truncate": "os.truncate(D + '/file', 0)",
    "hard-link": "os.link(D + '/file', D + '/other'); open(D + '/other', 'w').close()",
}
FILES = ("file", "sp.model", "sp.vocab", "vocab.json", "merges.txt", "arrays.npz")
WRITERS = NATIVE | PYTHON | LOW_LEVEL
# A small file is copied in advance, a large one is a link, and so is a folder with many.
PLACES = ("copied", "linked-file", "linked-folder", "absolute", "outside")


def state(folder):
    return {
        path: (path.lstat().st_mode, path.lstat().st_mtime_ns, path.is_file() and path.read_bytes())
        for path in folder.rglob("*")
    }


def filled(folder, size):
    folder.mkdir(parents=True)
    for name in FILES:
        (folder / name).write_bytes(b"m" * size)
    with closing(sqlite3.connect(folder / "db")) as database:
        database.execute("create table t (n)")
    return folder


@pytest.fixture(scope="module", params=LAYERS)
def written(request, tmp_path_factory):
    """How each writer ended in each place, and whether its folder is as it was."""
    top = tmp_path_factory.mktemp("guard")
    project, folders, snippets = top / "project", {}, {}
    homes = {"linked-folder": project / ".hidden", "outside": top / "elsewhere"}
    for place in PLACES:
        for name, code in WRITERS.items():
            size = 2000 if place == "linked-file" else 10
            folder = filled(homes.get(place, project / place) / name, size)
            path = folder if place == "absolute" else os.path.relpath(folder, project)
            folders[f"{name} {place}"] = folder
            snippets[f"{name} {place}"] = f"D = {str(path)!r}\n{code}"
    (project / "text.txt").write_text("a cat sat at a hat\n" * 9)
    before = {key: state(folder) for key, folder in folders.items()}
    names = set(top.rglob("*"))
    setup = IMPORTS + f"import {scratch_copy.__name__} as c; c.SMALL_FILE = 1000"
    exchange = tmp_path_factory.mktemp("exchange")
    endings = run_guarded(snippets, project, exchange, setup, has_landlock=request.param)
    assert set(top.rglob("*")) == names
    return {key: (endings[key], state(folders[key]) == before[key]) for key in folders}


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("writer", WRITERS)
def test_a_write_succeeds_and_is_thrown_away(writer, place, written):
    ending, is_unchanged = written[f"{writer} {place}"]
    assert is_unchanged
    is_refused = writer in LOW_LEVEL and place == "absolute"
    assert ending.startswith("RefusedError" if is_refused else "ok")


@pytest.fixture
def project(tmp_path):
    return filled(tmp_path / "project", 10)


@pytest.mark.parametrize("has_landlock", LAYERS)
@pytest.mark.cold
def test_a_writer_that_we_do_not_know_is_stopped_by_landlock_alone(has_landlock, project, out):
    snippets = {
        "relative": "assert LIBC.truncate(b'file', 0) == 0",
        "absolute": f"assert LIBC.truncate({bytes(project / 'sp.model')!r}, 0) == 0",
        "program": "assert LIBC.system(b'true') == 0",
    }
    endings = run_guarded(snippets, project, out, IMPORTS, has_landlock=has_landlock)
    assert endings["relative"] == "ok" and (project / "file").stat().st_size == 10
    assert (project / "sp.model").stat().st_size == 10 * has_landlock
    assert (endings["program"] == "ok") != has_landlock


@pytest.mark.parametrize("has_landlock", LAYERS)
def test_no_program_starts(has_landlock, project, out):
    snippets = {
        "system": "os.system('rm file')",
        "run": "subprocess.run(['rm', 'file'])",
        "fork": "os.fork() or os._exit(0)",
        "spawn": "import multiprocessing as m; m.get_context('spawn').Process().start()",
    }
    endings = run_guarded(snippets, project, out, IMPORTS, has_landlock=has_landlock)
    assert {ending.partition(":")[0] for ending in endings.values()} == {"NoProgramsError"}


@pytest.mark.parametrize("has_landlock", LAYERS)
@pytest.mark.parametrize("is_allowed", [False, True])
def test_the_network_needs_permission(is_allowed, has_landlock, project, out):
    with socket.create_server(("127.0.0.1", 0)) as server:
        code = f"import socket; socket.socket().connect({server.getsockname()})"
        options = {"has_landlock": has_landlock, "allow_network": is_allowed}
        ending = run_guarded({"connect": code}, project, out, **options)["connect"]
    assert ending.startswith("ok" if is_allowed else "NoNetworkError")


def test_a_crowded_folder_is_linked_only_as_far_as_it_is_used(project, out):
    for number in range(40):
        (project / f"{number}.png").write_text("x")
    snippets = {
        "few": "assert sum(os.path.lexists(f'{n}.png') for n in range(40)) < 10",
        "settings": "assert os.path.lexists('vocab.json')",
        "read": "assert all(open(f'{n}.png').read() == 'x' for n in range(20))",
        "removed": "os.remove('39.png'); assert not os.path.lexists('39.png')",
        "listed": "assert len(list(Path().glob('*.png'))) == 39",
    }
    setup = IMPORTS + f"import {scratch_copy.__name__} as c; c.LINKS_AT_ONCE = 10"
    assert set(run_guarded(snippets, project, out, setup).values()) == {"ok"}


def test_a_file_that_is_too_large_to_copy_is_not_changed(project, out):
    os.truncate(project / "file", 2 * scratch_copy.LARGEST_COPY)
    snippets = {"read": "open('file').read(1)", "change": "open('file', 'r+')"}
    endings = run_guarded(snippets, project, out)
    assert endings["read"] == "ok" and "too large to copy" in endings["change"]


def test_without_links_the_whole_project_is_copied(project, out):
    filled(project / "data", 2 * scratch_copy.SMALL_FILE)
    before = state(project)
    setup = IMPORTS + "def refuse(*args):\n    raise OSError\nos.symlink = refuse"
    snippets = {"write": "assert open('data/file').read(1); assert not LIBC.remove(b'data/file')"}
    assert run_guarded(snippets, project, out, setup, has_landlock=False) == {"write": "ok"}
    assert state(project) == before


def test_caches_can_be_read_and_do_not_change(project, out, tmp_path, hub, monkeypatch):
    from huggingface_hub import hf_hub_download

    hub.put("account/words", {"words.txt": b"cached", "more.txt": b"new"})
    hf_hub_download("account/words", "words.txt", cache_dir=tmp_path / "hub")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    for name in ("TIKTOKEN_CACHE_DIR", "DATA_GYM_CACHE_DIR"):
        monkeypatch.delenv(name, raising=False)
    key = hashlib.sha1(f"{hub.url}/ranks".encode()).hexdigest()
    (tmp_path / "data-gym-cache").mkdir()
    (tmp_path / "data-gym-cache" / key).write_text("ranks")
    before = state(tmp_path / "hub")
    fetch = "from huggingface_hub import hf_hub_download as get; assert open(get('account/words', "
    snippets = {
        "cached": fetch + "'words.txt')).read() == 'cached'",
        "new": fetch + "'more.txt')).read() == 'new'",
        "tiktoken": f"import tiktoken.load as t; assert t.read_file_cached('{hub.url}/ranks')",
    }
    offline = run_guarded(snippets, project, out)
    assert [name for name, ending in offline.items() if ending == "ok"] == ["cached", "tiktoken"]
    assert set(run_guarded(snippets, project, out, allow_network=True).values()) == {"ok"}
    assert state(tmp_path / "hub") == before
