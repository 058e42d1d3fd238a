"""Choose a checkpoint's tokenizer, and account for every table and tokenizer file near it."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from hf_gpt2_port.containers.pickles import fields
from hf_gpt2_port.containers.source_files import SourceFiles
from hf_gpt2_port.errors import CheckpointError, MissingSettingError, UsageError, some
from hf_gpt2_port.formats import plugins
from hf_gpt2_port.formats.toolkit.format import Format
from hf_gpt2_port.formats.toolkit.source import Source
from hf_gpt2_port.model.checkpoint import (
    EMBEDDING,
    GPT2_REPOSITORY,
    AnyCheckpoint,
    Checkpoint,
    Draft,
)
from hf_gpt2_port.model.tensors import same_bits
from hf_gpt2_port.model.vocabulary import CHARACTERS, GPT2_VOCAB_SIZE, Vocabulary, is_rounded_up
from hf_gpt2_port.options import ReadOptions, names_code, texts
from hf_gpt2_port.plumbing.paths import user_path
from hf_gpt2_port.sources import tokenizer_places as places
from hf_gpt2_port.sources.addresses import obtain
from hf_gpt2_port.tokenization.byte_level import HF_NAMES, read_byte_level
from hf_gpt2_port.tokenization.characters import characters_of_text
from hf_gpt2_port.tokenization.embedded import read_embedded
from hf_gpt2_port.tokenization.extra_rows import with_extra_rows
from hf_gpt2_port.tokenization.finding import read_known_format, read_tokenizer
from hf_gpt2_port.tokenization.saved_data import (
    SavedData,
    difference,
    require_agreement,
    saved_in,
    saved_in_folders,
)
from hf_gpt2_port.tokenization.tables import Table
from hf_gpt2_port.tokenization.unreadable import described
from hf_gpt2_port.tokenization.wanted import ScriptsTokenizer, wanted_for

OTHERWISE = "Name the model's own with --tokenizer, or pass --no-tokenizer."
IS_NEARBY = "the tokenizer that lies with the weights ({}) is the model's"


@dataclass(frozen=True)
class Evidence:
    """All that says which tokenizer a model has."""

    source: Source
    rows: int
    folders: list[Path]
    scripts: ScriptsTokenizer

    @cached_property
    def inside(self) -> SavedData:
        """What the checkpoint itself holds, beside the weights or as a module's attributes."""
        state, path = self.source.state, self.source.path
        own = {k: v for k, v in fields(state.modules.get("")).items() if str(k)[:1] != "_"}
        return saved_in({path.name if path else self.source.origin: own | state.beside})

    @cached_property
    def beside(self) -> SavedData:
        """What JSON files and pickles near the checkpoint hold."""
        return saved_in_folders(self.folders, self.rows, self.source.files.scratch)

    def tables_beside(self) -> list[Table]:
        """List the nearby tables that fit the model. Their files then count as read."""
        tables = self.beside.fitting(self.rows)
        for path in self.beside.paths.values() if tables else ():
            self.source.files.use(path)
        return tables


def with_tokenizer(
    draft: Draft, source: Source, format: Format | None, top: Path | None, scripts: ScriptsTokenizer
) -> Draft:
    """Attach the tokenizer that the user names, or else the one that the evidence shows.

    `top` is the folder up to which the surroundings of the weights belong to the source.
    """
    without = replace(draft, implies_gpt2_tokenizer=False)
    if source.options.get("tokenizer") is False:
        return without
    evidence = Evidence(source, draft.sizes.vocab_size, places.folders_around(source, top), scripts)
    try:
        if source.options.get("tokenizer") not in (None, ""):
            return _attached(draft, _named(evidence), source.options)
        if source.options.get("characters"):
            return _with_characters(draft, evidence)
        return _with_what_is_found(draft, evidence, format, top)
    except MissingSettingError as question:
        return without.asking("--tokenizer", str(question))


def with_gpt2_tokenizer(
    checkpoint: AnyCheckpoint, files: SourceFiles, options: ReadOptions
) -> AnyCheckpoint:
    """Attach GPT-2's tokenizer if the checkpoint implies it. May download it."""
    if checkpoint.implies_gpt2_tokenizer:
        from hf_gpt2_port.hub.download import gpt2_tokenizer_files

        if paths := gpt2_tokenizer_files(HF_NAMES):
            vocabulary = read_byte_level(paths[0], paths[1], SourceFiles(files.scratch), "gpt2")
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


def _named(evidence: Evidence) -> Vocabulary:
    """Read or run what --tokenizer names, unless the checkpoint's own table contradicts it."""
    source, rows, scripts = evidence.source, evidence.rows, evidence.scripts
    options, files, given = source.options, source.files, source.options["tokenizer"]
    if names_code(given):
        from hf_gpt2_port.sources.by_script import run_tokenizer_file

        scripts = scripts if scripts.was_sought else run_tokenizer_file(source, rows)
        vocabulary = scripts.required(given)
    elif isinstance(given, str | os.PathLike):
        path = obtain(given, files, options.get("base_url"), weights=False).path
        vocabulary = read_tokenizer(path, files, rows, source.split_pattern)
    else:
        from hf_gpt2_port.tokenization.objects import read_object

        vocabulary = read_object(given, None, wanted_for(options, rows), files.scratch)
    _require_one_to_agree(evidence.inside.fitting(rows), vocabulary, "--tokenizer")
    return replace(vocabulary, is_named=True)


def _with_characters(draft: Draft, evidence: Evidence) -> Draft:
    """Use --characters, which is only a guess at the table, where no table is known."""
    options, scripts = evidence.source.options, evidence.scripts
    extra, text = texts(options.get("extra_tokens")), user_path(options["characters"] or "")
    if scripts.question:
        raise MissingSettingError(scripts.question)
    tables = [*evidence.inside.fitting(evidence.rows), *evidence.tables_beside()]
    if vocabulary := scripts.vocabulary:
        _require_all_to_agree(tables, vocabulary)
        draft = draft.noting("notices", "--characters was not used: the script has its own table")
        rest = [token for token in extra if token not in vocabulary.ids]
        return _attached(draft, vocabulary, {"extra_tokens": rest})
    try:
        vocabulary = characters_of_text(text, evidence.source.files, evidence.rows - len(extra))
    except CheckpointError as error:
        if not tables:
            raise
        advice = f"Leave out --characters: the model's own table is {tables[0].origin}."
        raise CheckpointError(error.finding, advice) from error
    _require_one_to_agree(tables, vocabulary, "--characters")
    return _attached(draft, replace(vocabulary, is_named=True), options)


def _with_what_is_found(
    draft: Draft, evidence: Evidence, format: Format | None, top: Path | None
) -> Draft:
    source, scripts = evidence.source, evidence.scripts
    if source.path is None:
        draft, folders = places.where_it_was_loaded_from(draft, source)
        evidence = replace(evidence, folders=folders)
    if scripts.vocabulary:
        return _attached(draft, _scripts_own(draft, evidence, format), source.options)
    if scripts.question and not scripts.yields_to_files:
        raise MissingSettingError(scripts.question)
    evidence, vocabulary = _in_a_known_format(draft, evidence, format)
    inside = evidence.inside.fitting(evidence.rows)
    is_table = vocabulary is None or (vocabulary.kind == CHARACTERS and not vocabulary.is_native)
    beside = evidence.tables_beside() if is_table else []
    if vocabulary is None and (inside or beside):
        saved = evidence.inside if inside else evidence.beside
        vocabulary = saved.vocabulary(inside or beside, source.split_pattern)
        vocabulary = (
            vocabulary if inside else vocabulary.assuming(IS_NEARBY.format(vocabulary.origin))
        )
    if vocabulary is None and scripts.question:
        raise MissingSettingError(scripts.question)
    others = [] if vocabulary else places.neighbours(source, top)
    unread = places.unread_files([*evidence.folders, *others], source.files)
    draft = _noting_the_unused(draft, unread, [] if inside else evidence.inside.tables)
    if vocabulary:
        _require_all_to_agree([*inside, *beside], vocabulary)
        return _attached(draft, vocabulary, source.options)
    implied = draft.implies_gpt2_tokenizer and not unread and not places.is_ours(source.path)
    draft = draft.noting("notices", *scripts.notices)
    return replace(draft, implies_gpt2_tokenizer=implied and not _ends_in_padding(draft))


def _scripts_own(draft: Draft, evidence: Evidence, format: Format | None) -> Vocabulary:
    """Check the script's tokenizer against all that was saved with the weights."""
    own, stored = evidence.scripts.vocabulary, None
    assert own
    with suppress(CheckpointError):  # the script shows what the files leave open
        evidence, stored = _in_a_known_format(draft, evidence, format)
    _require_all_to_agree([*evidence.inside.fitting(evidence.rows), *evidence.tables_beside()], own)
    if stored is None:
        return own
    require_agreement(Table({n: token for token, n in stored.ids.items()}, stored.origin), own)
    # Saved by a library, it may have a chat template and more tokens than the script has yet added.
    is_same = all(e.decoded is None and stored.try_encoding(e.text) == e.ids for e in own.examples)
    return replace(stored, examples=own.examples) if is_same else own


def _in_a_known_format(
    draft: Draft, evidence: Evidence, format: Format | None
) -> tuple[Evidence, Vocabulary | None]:
    """Read the trainer's own tokenizer, or else a library's in the checkpoint or nearest to it."""
    source, files = evidence.source, evidence.source.files
    if format:
        with plugins.blaming(format):
            if vocabulary := format.tokenizer(source, draft):
                return evidence, vocabulary
    name = source.path.name if source.path else source.origin
    if vocabulary := read_embedded(source.state.beside, name, files.scratch, source.split_pattern):
        return evidence, replace(vocabulary, is_named=True)
    # A meta.pkl with only a size marks the folder of the user's own tokenizer.
    marked = [path.parent for path in files.paths if path.name == "meta.pkl"]
    evidence = replace(evidence, folders=[*evidence.folders, *marked]) if marked else evidence
    # If the nearest cannot be read, one further away is no substitute.
    folder = next((f for f in evidence.folders if places.unread_files([f], files)), None)
    trial = SourceFiles(files.scratch)  # what turns out to be unreadable is no part of the source
    try:
        pattern = source.split_pattern
        vocabulary = read_known_format(folder, trial, evidence.rows, pattern) if folder else None
    except MissingSettingError:
        if not evidence.inside.fitting(evidence.rows):
            raise
        return evidence, None
    except CheckpointError:
        return evidence, None
    for path in trial.paths:
        files.use(path)
    return evidence, vocabulary and vocabulary.assuming(IS_NEARBY.format(vocabulary.origin))


def _noting_the_unused(draft: Draft, unread: Sequence[Path], tables: Sequence[Table]) -> Draft:
    kinds = {path.name: described(path) for path in unread}
    if names := [f"{name} ({kind})" if kind else name for name, kind in kinds.items()]:
        note = (
            f"tokenizer files that were not read: {some(names)}; --tokenizer names the one to use"
        )
        draft = draft.noting("limits", note)
    if sizes := [f"{table.origin} ({table.size:,})" for table in tables if table.is_sizeable]:
        draft = draft.noting("dropped", f"tables whose size is not the model's: {some(sizes)}")
    return draft


def _require_all_to_agree(tables: Sequence[Table], vocabulary: Vocabulary) -> None:
    for table in tables:
        require_agreement(table, vocabulary)


def _require_one_to_agree(tables: Sequence[Table], vocabulary: Vocabulary, flag: str) -> None:
    if tables and not any(table.agrees_with(vocabulary) for table in tables):
        raise CheckpointError(
            f"The table that was saved with the model ({tables[0].origin}) contradicts {flag} "
            f"({vocabulary.origin}). {difference(tables[0], vocabulary)}",
            f"Leave out {flag}, or name the tokenizer that the model was trained with.",
        )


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
    checkpoint = checkpoint.noting("limits", *vocabulary.limits)
    return with_extra_rows(checkpoint, texts(options.get("extra_tokens")))


def _ends_in_padding(draft: Draft) -> bool:
    """Tell whether GPT-2's end-of-text row is only padding, after a smaller vocabulary."""
    before, last = draft.tensors[EMBEDDING].load()[GPT2_VOCAB_SIZE - 2 : GPT2_VOCAB_SIZE]
    return same_bits(before, last) or not last.any()
