"""Where a checkpoint's tokenizer could lie, and which of the files there have not been read."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path

from hf_gpt2_port.containers.source_files import SourceFiles
from hf_gpt2_port.errors import NetworkError
from hf_gpt2_port.formats.toolkit.source import STEP_FOLDER, Source
from hf_gpt2_port.model.checkpoint import Draft
from hf_gpt2_port.plumbing import conversion_json
from hf_gpt2_port.sources.addresses import obtain
from hf_gpt2_port.tokenization.byte_level import HF_NAMES
from hf_gpt2_port.tokenization.classes import CLASSES
from hf_gpt2_port.tokenization.finding import tokenizer_files

OPENAI_MODELS = re.compile(r"(openai-community/)?gpt2(-(medium|large|xl))?")
WORD = "(bpe|tok|tokeni[sz]ers?|vocab|vocabulary|spm|sentencepiece)"
# With at most one other word. A longer name is more likely that of another project.
FOR_A_TOKENIZER = re.compile(rf"[^\W_]+[-_]{WORD}|{WORD}([-_][^\W_]+|\d*)", re.IGNORECASE)
MOST_ENTRIES, MOST_NEIGHBOURS = 1000, 32


def has_tokenizer_files(source: Source) -> bool:
    """Tell whether any file beside the weights, or in their run's folder, is a tokenizer's."""
    return any(map(tokenizer_files, folders_around(source, None)))


def folders_around(source: Source, top: Path | None) -> list[Path]:
    """List the folders in which a tokenizer could be the checkpoint's, the nearest first."""
    between = (
        p
        for home in source.folders
        for p in home.parents
        if top and p.is_relative_to(top.resolve())
    )
    return _with_subfolders([*source.folders, *source.above, *between])


def neighbours(source: Source, top: Path | None) -> list[Path]:
    """List the folders whose tokenizer is not taken unasked, but rules out assuming GPT-2's.

    They are those in the folder that was passed, and those nearby that are named for a tokenizer.
    """
    nearby = (
        each for home in source.folders for above in (home, home.parent) for each in _in(above)
    )
    named = (folder for folder in nearby if FOR_A_TOKENIZER.fullmatch(folder.name))
    found = dict.fromkeys([*named, *(_in(top.resolve()) if top else ())])
    # One with a config.json has a model of its own.
    others = (folder for folder in found if not os.path.lexists(folder / "config.json"))
    return list(islice(others, MOST_NEIGHBOURS))


def where_it_was_loaded_from(draft: Draft, source: Source) -> tuple[Draft, list[Path]]:
    """Follow the name_or_path that from_pretrained leaves in a live module."""
    name = source.module_config().get("_name_or_path")
    if not isinstance(name, str) or not name:
        return draft, []
    if os.path.isdir(name):  # noqa: PTH112  (Path's own raises on a name that is too long)
        folder = Path(name).resolve()
        above = [folder.parent] if STEP_FOLDER.fullmatch(folder.name) else []
        return draft, _with_subfolders([folder, *above])
    if OPENAI_MODELS.fullmatch(name) and draft.implies_gpt2_tokenizer:
        return draft, []
    from hf_gpt2_port.hub.download import is_cached

    if is_cached(name):  # so a folder that has since gone never becomes a request
        with suppress(NetworkError):
            return draft, [obtain(f"hf:{name}", source.files, None, weights=False).path]
    note = f"the tokenizer of {name}, which the module was loaded from, was not read"
    return replace(draft, implies_gpt2_tokenizer=False).noting("notices", note), []


def unread_files(folders: Iterable[Path], files: SourceFiles) -> list[Path]:
    """List the files in some folders that are named like a tokenizer's, and have not been read."""
    read = {path.parent.resolve() / path.name for path in files.paths}
    # These are the same tokenizer again, for programs that do not read the first.
    twins = (*HF_NAMES, *(kind.file for kind in CLASSES.values()))
    read |= {p.with_name(n) for p in read if p.name == "tokenizer.json" for n in twins}
    found = (path for folder in folders for path in tokenizer_files(folder))
    unread = (path for path in found if path.parent.resolve() / path.name not in read)
    return [path for path in unread if not (is_ours(path) and _has_twin(path, read))]


def is_ours(path: Path | None) -> bool:
    """Tell whether a file is one that we wrote."""
    written = conversion_json.read_record(path.parent) if path else None
    return bool(path and written and path.name in written["files"])


def _has_twin(path: Path, read: set[Path]) -> bool:
    """Tell whether the trainer's own copy of a tokenizer that we exported has been read."""
    return any(each in read for each in tokenizer_files(path.parent.resolve()))


def _with_subfolders(folders: Iterable[Path]) -> list[Path]:
    return list(dict.fromkeys(p for folder in folders for p in (folder, folder / "tokenizer")))


def _in(folder: Path) -> list[Path]:
    with suppress(OSError), os.scandir(folder) as entries:
        visible = (entry for entry in islice(entries, MOST_ENTRIES) if entry.name[0] != ".")
        return sorted(Path(entry.path) for entry in visible if entry.is_dir())
    return []
