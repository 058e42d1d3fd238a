"""Choose a checkpoint's tokenizer, and account for every tokenizer file near it."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from hf_gpt2_port.containers.source_files import SourceFiles
from hf_gpt2_port.errors import CheckpointError, NetworkError, UsageError, some
from hf_gpt2_port.formats import plugins
from hf_gpt2_port.formats.toolkit.format import Format
from hf_gpt2_port.formats.toolkit.source import STEP_FOLDER, Source
from hf_gpt2_port.model.checkpoint import (
    EMBEDDING,
    GPT2_REPOSITORY,
    AnyCheckpoint,
    Checkpoint,
    Draft,
)
from hf_gpt2_port.model.tensors import same_bits
from hf_gpt2_port.model.vocabulary import GPT2_VOCAB_SIZE, Vocabulary
from hf_gpt2_port.options import ReadOptions, texts
from hf_gpt2_port.plumbing import conversion_json
from hf_gpt2_port.plumbing.paths import user_path
from hf_gpt2_port.sources.addresses import obtain
from hf_gpt2_port.tokenization.byte_level import HF_NAMES, read_byte_level
from hf_gpt2_port.tokenization.characters import characters_of_text
from hf_gpt2_port.tokenization.classes import CLASSES
from hf_gpt2_port.tokenization.extra_rows import is_rounded_up, with_extra_rows
from hf_gpt2_port.tokenization.finding import read_tokenizer, tokenizer_files
from hf_gpt2_port.tokenization.objects import read_object

OPENAI_MODELS = re.compile(r"(openai-community/)?gpt2(-(medium|large|xl))?")
OTHERWISE = "Name the model's own with --tokenizer, or pass --no-tokenizer."


def with_tokenizer(draft: Draft, source: Source, format: Format | None, top: Path | None) -> Draft:
    """Attach the tokenizer that the user names, else the trainer's, else one that lies nearby.

    `top` is the folder up to which the surroundings of the weights belong to the source.
    """
    options = source.options
    if options.get("tokenizer") is False:
        return replace(draft, implies_gpt2_tokenizer=False)
    if named := _named(source, draft.sizes.vocab_size):
        return _attached(draft, replace(named, is_named=True), options)
    vocabulary = None
    if format:
        with plugins.blaming(format):
            vocabulary = format.tokenizer(source, draft)
    if source.path:
        folders = _folders_around(source, top)
        # A meta.pkl with only a size marks the folder of the user's own tokenizer.
        folders += [p.parent for p in source.files.paths if p.name == "meta.pkl" and not vocabulary]
    else:
        draft, folders = _where_it_was_loaded_from(draft, source)
    if vocabulary is None and (vocabulary := _nearest(folders, source)):
        note = f"the tokenizer that lies with the weights ({vocabulary.origin}) is the model's"
        draft = draft.noting("assumptions", note)
    if unread := _unread(folders, source.files):
        note = (
            f"tokenizer files that were not read: {some(unread)}; --tokenizer names the one to use"
        )
        draft = draft.noting("limits", note)
    if vocabulary:
        return _attached(draft, vocabulary, options)
    implied = draft.implies_gpt2_tokenizer and not unread and not _is_ours(source.path)
    return replace(draft, implies_gpt2_tokenizer=implied and not _ends_in_padding(draft))


def has_tokenizer_files(source: Source) -> bool:
    """Tell whether any file beside the weights, or in their run's folder, is a tokenizer's."""
    return any(map(tokenizer_files, _folders_around(source, None)))


def with_gpt2_tokenizer(
    checkpoint: AnyCheckpoint, files: SourceFiles, options: ReadOptions
) -> AnyCheckpoint:
    """Attach GPT-2's tokenizer if the checkpoint implies it. May download it."""
    if checkpoint.implies_gpt2_tokenizer:
        from hf_gpt2_port.hub.download import gpt2_tokenizer_files

        if paths := gpt2_tokenizer_files(HF_NAMES):
            vocabulary = read_byte_level(paths[0], paths[1], SourceFiles(files.scratch))
            return _attached(checkpoint, replace(vocabulary, origin=GPT2_REPOSITORY), options)
        note = f"GPT-2's tokenizer could not be downloaded: it is at hf:{GPT2_REPOSITORY}"
        checkpoint = checkpoint.noting("limits", note)
    return checkpoint


def require_tokenizer_to_extend(checkpoint: Checkpoint, options: ReadOptions) -> None:
    """Refuse --extra-tokens where there is no tokenizer to add them to."""
    if checkpoint.vocabulary is None and options.get("extra_tokens"):
        raise UsageError(
            f"--extra-tokens continues a tokenizer, and {checkpoint.origin} has none. "
            "Name the one that it was trained with in --tokenizer."
        )


def _named(source: Source, rows: int) -> Vocabulary | None:
    """Read the tokenizer that the options give, if they give one."""
    options, given = source.options, source.options.get("tokenizer")
    if text := options.get("characters"):
        count = rows - len(texts(options.get("extra_tokens")))
        return characters_of_text(user_path(text), source.files, count)
    if given in (None, ""):
        return None
    if not isinstance(given, str | os.PathLike):
        return read_object(given, source.files.scratch)
    path = obtain(given, source.files, options.get("base_url"), weights=False).path
    return read_tokenizer(path, source.files, options.get("split_pattern"))


def _attached(
    checkpoint: AnyCheckpoint, vocabulary: Vocabulary, options: ReadOptions
) -> AnyCheckpoint:
    rows, entries = checkpoint.sizes.vocab_size, len(vocabulary.ids)  # with any placeholders
    is_stray = 2 * entries < rows and not vocabulary.is_named and not is_rounded_up(entries, rows)
    if vocabulary.size > rows or is_stray:
        raise CheckpointError(
            f"The tokenizer ({vocabulary.origin}) has {vocabulary.size:,} tokens, but "
            f"{checkpoint.origin} has {rows:,} rows. {OTHERWISE}"
        )
    checkpoint = replace(checkpoint, vocabulary=vocabulary, implies_gpt2_tokenizer=False)
    checkpoint = checkpoint.noting("assumptions", *vocabulary.assumptions)
    return with_extra_rows(checkpoint, texts(options.get("extra_tokens")))


def _folders_around(source: Source, top: Path | None) -> list[Path]:
    """List the folders in which a tokenizer could be the checkpoint's, the nearest first."""
    between = (
        p
        for home in source.folders
        for p in home.parents
        if top and p.is_relative_to(top.resolve())
    )
    return _with_subfolders([*source.folders, *source.above, *between])


def _where_it_was_loaded_from(draft: Draft, source: Source) -> tuple[Draft, list[Path]]:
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


def _with_subfolders(folders: Iterable[Path]) -> list[Path]:
    return list(dict.fromkeys(p for folder in folders for p in (folder, folder / "tokenizer")))


def _nearest(folders: list[Path], source: Source) -> Vocabulary | None:
    """Read the first tokenizer there is. If that fails, one further away is no substitute."""
    files = source.files
    folder = next((folder for folder in folders if _unread([folder], files)), None)
    if folder is None:
        return None
    trial = SourceFiles(files.scratch)  # what turns out to be unreadable is no part of the source
    try:
        vocabulary = read_tokenizer(folder, trial, source.options.get("split_pattern"))
    except CheckpointError:
        return None
    for path in trial.paths:
        files.use(path)
    return vocabulary


def _unread(folders: list[Path], files: SourceFiles) -> list[str]:
    read = {path.parent.resolve() / path.name for path in files.paths}
    # These are the same tokenizer again, for programs that do not read the first.
    twins = (*HF_NAMES, *(kind.file for kind in CLASSES.values()))
    read |= {p.with_name(n) for p in read if p.name == "tokenizer.json" for n in twins}
    found = (path for folder in folders for path in tokenizer_files(folder))
    unread = (path for path in found if path.parent.resolve() / path.name not in read)
    return list(dict.fromkeys(p.name for p in unread if not (_is_ours(p) and _has_twin(p, read))))


def _has_twin(path: Path, read: set[Path]) -> bool:
    """Tell whether the trainer's own copy of a tokenizer that we exported has been read."""
    return any(each in read for each in tokenizer_files(path.parent.resolve()))


def _is_ours(path: Path | None) -> bool:
    written = conversion_json.read_record(path.parent) if path else None
    return bool(path and written and path.name in written["files"])


def _ends_in_padding(draft: Draft) -> bool:
    """Tell whether GPT-2's end-of-text row is only padding, after a smaller vocabulary."""
    before, last = draft.tensors[EMBEDDING].load()[GPT2_VOCAB_SIZE - 2 : GPT2_VOCAB_SIZE]
    return same_bits(before, last) or not last.any()
