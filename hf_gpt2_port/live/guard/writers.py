"""Send writes to the scratch copy: those by an absolute path, and those of native libraries.

Python's audit hook can only refuse the first kind, and never hears of the second.
"""

import os
import re
import sys
from collections.abc import Callable, Sequence
from functools import partial, wraps
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from hf_gpt2_port.live.guard.scratch_copy import ScratchCopy

Arguments = dict[int | str, Any]  # of one call, by position or by keyword
Change = Callable[[Arguments], None]
TOKENIZER_FILES = ("vocab.json", "merges.txt", "vocab.txt", "unigram.json")


class Writers(MetaPathFinder):
    """Wraps each function that writes to a path, as soon as its library is imported."""

    def __init__(self, copy: ScratchCopy) -> None:
        self._copy = copy
        self._diverted: set[Path] = set()
        self._changes = self._table()

    def install(self) -> None:
        """Wrap the writers of the libraries that are loaded, and wait for the others."""
        for name in self._changes.keys() & sys.modules.keys():
            self._wrap(sys.modules[name])
        sys.meta_path.insert(0, self)
        resolve = os.path.realpath

        def resolve_in_copy(path: Any, **options: Any) -> Any:
            """Keep a resolved twin in the copy, where the files are that the code has written."""
            found = resolve(path, **options)
            is_kept = isinstance(found, str) and not self._copy.thread.is_busy
            return str(self._copy.twin(found)) if is_kept and self._copy.holds(path) else found

        os.path.realpath = resolve_in_copy  # type: ignore[assignment]

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        """Find a library that has writers, and have them wrapped once it has loaded."""
        spec = PathFinder.find_spec(name, path) if name in self._changes else None
        if spec and spec.loader:
            load = spec.loader.exec_module

            def load_and_wrap(module: ModuleType) -> None:
                load(module)
                self._wrap(module)

            spec.loader.exec_module = load_and_wrap  # type: ignore[method-assign]
        return spec

    def _table(self) -> dict[str, dict[str, Change]]:
        """List each library's writers, with what must be done to their arguments."""

        def at(divert: Callable[[str], str], *keys: int | str) -> Change:
            return partial(_replace, divert=divert, keys=keys)

        entry, replaced, changed = self._entry, self._replaced, self._changed
        return {
            "builtins": {"open": self._open},
            "io": {"open": self._open},
            "os": {
                **dict.fromkeys(("mkdir", "rmdir", "remove", "unlink"), at(entry, 0, "path")),
                "makedirs": at(entry, 0, "name"),
                **dict.fromkeys(("rename", "replace"), at(entry, 0, 1, "src", "dst")),
                **dict.fromkeys(("chdir", "chmod", "utime"), at(changed, 0, "path")),
            },
            "shutil": {"rmtree": at(entry, 0, "path")},
            "sqlite3": {"connect": at(self._database, 0, "database")},
            "torch": dict.fromkeys(
                ("save", "jit.save", "jit.RecursiveScriptModule.save", "export.save"),
                at(replaced, 1, "f"),
            ),
            "safetensors": {"serialize_file": at(replaced, 1, "filename")},
            "h5py": {"File.__init__": self._hdf5},
            "tokenizers": {
                "Tokenizer.save": at(replaced, 1, "path"),
                "models.Model.save": self._tokenizer_model,
            },
            "sentencepiece": dict.fromkeys(
                ("SentencePieceTrainer.Train", "SentencePieceTrainer.train"), self._sentence_piece
            ),
        }

    def _wrap(self, library: ModuleType) -> None:
        parts = [m for n, m in list(sys.modules.items()) if n.startswith(f"{library.__name__}.")]
        for dotted, change in self._changes[library.__name__].items():
            *owners, name = dotted.split(".")
            owner: Any = library
            for part in owners:
                owner = getattr(owner, part, None)
            if original := getattr(owner, name, None):
                aliases = [m for m in parts if getattr(m, "__dict__", {}).get(name) is original]
                for holder in (owner, *aliases):
                    setattr(holder, name, self._wrapped(original, change))

    def _wrapped(self, original: Callable[..., Any], change: Change) -> Callable[..., Any]:
        @wraps(original)
        def call(*args: Any, **kwargs: Any) -> Any:
            given: Arguments = dict([*enumerate(args), *kwargs.items()])
            if not self._copy.thread.is_busy and given.get("dir_fd") is None:
                change(given)
            return original(*map(given.get, range(len(args))), **{k: given[k] for k in kwargs})

        return call

    def _entry(self, path: str) -> str:
        return str(self._copy.own_parents(path))

    def _changed(self, path: str, *, keeps_contents: bool = True) -> str:
        twin = self._copy.own(path, keeps_contents=keeps_contents)
        self._diverted.add(twin)
        # The path stays as it was typed if it leads there, since the code may look at it.
        return path if self._copy.holds(path) and self._copy.is_writable(path) else str(twin)

    def _replaced(self, path: str) -> str:
        return self._changed(path, keeps_contents=False)

    def _read(self, path: str) -> str:
        """Let the code read back what it has written."""
        twin = self._copy.twin(path)
        return self._changed(path) if twin in self._diverted else path

    def _by_mode(self, mode: str) -> Callable[[str], str]:
        if "w" in mode:
            return self._replaced
        return self._changed if set(mode) & set("ax+") else self._read

    def _open(self, given: Arguments) -> None:
        _replace(given, self._by_mode(str(given.get(1, given.get("mode", "r")))), (0, "file"))

    def _hdf5(self, given: Arguments) -> None:
        _replace(given, self._by_mode(given.get(2, given.get("mode")) or "r"), (1, "name"))

    def _database(self, path: str) -> str:
        return path if path.startswith((":memory:", "file:")) else self._changed(path)

    def _tokenizer_model(self, given: Arguments) -> None:
        prefix = given.get(2) or given.get("prefix") or given.get("name")

        def divert(folder: str) -> str:
            for name in TOKENIZER_FILES:
                self._replaced(str(Path(folder, f"{prefix}-{name}" if prefix else name)))
            return self._changed(folder)

        _replace(given, divert, (1, "folder"))

    def _sentence_piece(self, given: Arguments) -> None:
        def divert(prefix: str) -> str:
            self._replaced(f"{prefix}.vocab")
            return self._replaced(f"{prefix}.model").removesuffix(".model")

        _replace(given, divert, ["model_prefix"])
        for key in (0, "arg"):  # all the options in one text
            if isinstance(text := given.get(key), str):
                given[key] = re.sub(r"(?<=model_prefix=)\S+", lambda m: divert(m[0]), text)


def _replace(given: Arguments, divert: Callable[[str], str], keys: Sequence[int | str]) -> None:
    """Divert the arguments under these keys that are paths, and not open files."""
    for key in keys:
        if isinstance(path := given.get(key), str | bytes | os.PathLike):
            name = os.fsdecode(path)
            if name not in ("", os.devnull) and (place := divert(name)) != name:
                given[key] = place
