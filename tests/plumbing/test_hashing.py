import hashlib
import threading
from concurrent.futures import CancelledError
from contextlib import closing

import pytest

from hf_gpt2_port.plumbing import hashing


def test_a_file_of_several_chunks_has_its_sha256(tmp_path, monkeypatch):
    monkeypatch.setattr(hashing, "CHUNK", 7)
    path, data = tmp_path / "file", bytes(range(100))
    path.write_bytes(data)
    with closing(hashing.Hasher()) as hasher:
        assert hasher.digest(path).result() == hashlib.sha256(data).hexdigest()
        assert hasher.digest(path) is hasher.digest(path)


def test_closing_stops_the_running_hash_and_never_finishes_the_next(tmp_path, monkeypatch):
    hasher, running = hashing.Hasher(), threading.Event()

    def slow_to_open(path):
        running.set()
        hasher._closed.wait(60)
        return b"contents"

    monkeypatch.setattr(hashing, "map_file", slow_to_open)
    first, second = hasher.digest(tmp_path / "a"), hasher.digest(tmp_path / "b")
    running.wait(60)
    hasher.close()
    assert isinstance(first.exception(), CancelledError)
    assert second.cancelled() or isinstance(second.exception(), CancelledError)


@pytest.fixture
def read(monkeypatch):
    """List the files that are hashed, where ten bytes make a large one."""
    names, map_file = [], hashing.map_file
    monkeypatch.setattr(hashing, "LARGE", 10)
    monkeypatch.setattr(hashing, "map_file", lambda path: names.append(path.name) or map_file(path))
    return names


@pytest.mark.parametrize("source", ["", "model.pt"])
@pytest.mark.parametrize("changes", [False, True])
def test_a_head_start_is_used_unless_the_file_has_changed(source, changes, read, tmp_path):
    path = tmp_path / "model.pt"
    path.write_bytes(bytes(20))
    (tmp_path / "small.json").write_text("{}")
    with hashing.head_start(str(tmp_path / source)), closing(hashing.Hasher()) as hasher:
        (begun,) = hashing._head_starts.values()
        begun.result()
        if changes:
            path.write_bytes(bytes(21))
        assert hasher.digest(path).result() == hashlib.sha256(path.read_bytes()).hexdigest()
    assert read == ["model.pt"] * (1 + changes) and not hashing._head_starts


@pytest.mark.parametrize("source", ["", "missing", "hf:org/name", "nul\0", "x" * 5000])
def test_no_file_is_read_on_a_guess(source, read, tmp_path):
    for name in ("model.pt", "optim.pt"):
        (tmp_path / name).write_bytes(bytes(20))
    with hashing.head_start(str(tmp_path / source)):
        assert not hashing._head_starts
    assert read == []
