import hashlib
import threading
from concurrent.futures import CancelledError
from contextlib import closing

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
