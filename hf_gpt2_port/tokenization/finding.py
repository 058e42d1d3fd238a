"""The tokenizer that a user points to, as a folder or as one of its files."""

import os
import re
from pathlib import Path

from hf_gpt2_port.containers.sniffing import PICKLED, Kind, refuse_placeholder, sniff
from hf_gpt2_port.containers.source_files import SourceFiles
from hf_gpt2_port.errors import CheckpointError
from hf_gpt2_port.model.vocabulary import Vocabulary
from hf_gpt2_port.plumbing.paths import beside
from hf_gpt2_port.tokenization.byte_level import (
    HF_NAMES,
    KERAS_NAMES,
    NAMED_PAIR,
    OPENAI_NAMES,
    find_byte_level,
    read_named_pair,
)
from hf_gpt2_port.tokenization.classes import recorded_class
from hf_gpt2_port.tokenization.hf_files import find_pretrained, read_settings, read_tokenizer_json
from hf_gpt2_port.tokenization.minbpe import looks_like_minbpe, read_minbpe
from hf_gpt2_port.tokenization.rank_files import looks_like_ranks, read_ranks
from hf_gpt2_port.tokenization.saved_data import SavedData, saved_in_file, saved_in_folders
from hf_gpt2_port.tokenization.sentence_piece import looks_like_sentencepiece, read_sentencepiece
from hf_gpt2_port.tokenization.unreadable import described, unreadable
from hf_gpt2_port.tokenization.word_lists import read_word_list

# What tokenizers are called, whether or not we can read them.
TOKENIZER_FILE = re.compile(
    r"[^/]+\.(model|spm|tiktoken|bpe|codes)"
    r"|([^/]*[._-])?(vocab(ulary)?|merges|stoi|itos|chars)\.(json|txt|pkl|pickle)"
    r"|vocab_[^/]+\.txt|(?!tokenizer_config)[^/]*tokenizer[^/]*\.(json|pkl|pickle)"
    r"|encoder\.json|meta\.pkl|dict\.txt"
)
# What transformers' classes call their files.
CLASS_FILE = re.compile(r"vocab\.txt|(spiece|tokenizer|sentencepiece\.bpe)\.model")


def tokenizer_files(folder: Path) -> list[Path]:
    """List the files in a folder that are named like a tokenizer's, and are not weights."""
    names = os.listdir(folder) if os.access(folder, os.R_OK) and folder.is_dir() else []
    paths = (folder / n for n in sorted(names) if TOKENIZER_FILE.fullmatch(n) and n[0] != ".")
    readable = (path for path in paths if path.is_file() and os.access(path, os.R_OK))
    return [path for path in readable if sniff(path) not in (Kind.ZIP, Kind.TORCH_LEGACY)]


def read_tokenizer(
    path: Path, files: SourceFiles, rows: int, split_pattern: str | None = None
) -> Vocabulary:
    """Read the tokenizer in a folder or a file, of whatever kind, for a model of so many rows."""
    if found := read_known_format(path, files, rows, split_pattern):
        return found
    saved = SavedData()
    if path.is_dir():
        saved = saved_in_folders([path], rows, files.scratch)
    elif path.is_file():
        saved = _with_its_merges(path, files, rows)
    # The user has named it, so a table of another size is theirs too.
    if tables := saved.fitting(rows) or saved.largest():
        for each in saved.paths.values():
            files.use(each)
        return saved.vocabulary(tables, split_pattern)
    if path.is_file():
        raise unreadable(path, "a file with no table of tokens that is laid out in a usual way")
    raise CheckpointError(
        f"There is no tokenizer at {path}. Pass --tokenizer a tokenizer.json, a SentencePiece "
        "model, a vocab.txt, a tiktoken file, a JSON file or a pickle with a table of tokens, or a "
        "folder with one of them or with GPT-2's two vocabulary files."
    )


def read_known_format(
    path: Path, files: SourceFiles, rows: int, split_pattern: str | None
) -> Vocabulary | None:
    """Read a folder or a file that a library has written. None for data in a layout of its own."""
    if not path.is_dir():
        return _from_file(path, files, rows, split_pattern) if path.is_file() else None
    near = path / "config.json"
    found = (
        # First, since Keras has a tokenizer.json of its own.
        find_byte_level(near, KERAS_NAMES, files, split_pattern)
        or find_pretrained(near, files, split_pattern)
        or find_byte_level(near, OPENAI_NAMES, files, split_pattern)
    )
    file = None if found else _only_file(path)
    return _from_file(file, files, rows, split_pattern) if file else found


def _only_file(folder: Path) -> Path | None:
    """Return a trainer's own file or, under any other name, one that is the only one."""
    named = tokenizer_files(folder)
    whole = [path for path in named if path.suffix in (".model", ".spm", ".json", ".tiktoken")]
    whole = whole or [path for path in named if "vocab" in path.name and path.suffix == ".txt"]
    return beside(folder / "config.json", "sp.model") or (whole[0] if len(whole) == 1 else None)


def _from_file(
    path: Path, files: SourceFiles, rows: int, split_pattern: str | None
) -> Vocabulary | None:
    refuse_placeholder(path)
    if looks_like_ranks(path):
        return read_ranks(path, files, split_pattern)
    if looks_like_minbpe(path):
        return read_minbpe(path, files, split_pattern)
    if path.name in OPENAI_NAMES:
        return find_byte_level(path, OPENAI_NAMES, files, split_pattern)
    if path.name in (*HF_NAMES, "tokenizer.json"):
        return find_pretrained(path, files, split_pattern)
    if NAMED_PAIR.fullmatch(path.name):
        return read_named_pair(path, files, split_pattern)
    if sniff(path) in PICKLED:
        return None
    is_pieces = looks_like_sentencepiece(path)
    if not is_pieces and (kind := described(path)):
        raise unreadable(path, kind)
    if not is_pieces and path.suffix.lower() != ".txt":
        return _from_json(path, files)
    if CLASS_FILE.fullmatch(path.name) and recorded_class(path, files, read_settings(path, files)):
        return find_pretrained(path, files, split_pattern)
    if is_pieces:
        return read_sentencepiece(path, files)
    return read_word_list(path, files, rows, split_pattern)


def _from_json(path: Path, files: SourceFiles) -> Vocabulary | None:
    with path.open("rb") as file:
        is_json = re.match(rb"[\s\0\xef\xbb\xbf\xff\xfe]*(\{|\[[\s\0]*[\[{\"])", file.read(128))
    if not is_json and path.suffix.lower() != ".json":
        raise unreadable(path, "a file of a kind that no well-known tokenizer writes")
    return read_tokenizer_json(path, files)


def _with_its_merges(path: Path, files: SourceFiles, rows: int) -> SavedData:
    """Search a file. The merges of a table of bytes may be in a second file beside it."""
    saved = saved_in_file(path, files)
    has_bytes = any(table.is_bytes for table in saved.tables)
    if has_bytes != bool(saved.merges) and not saved.encodings:
        around = saved_in_folders([path.parent], rows, files.scratch)
        if path.name in around.paths and len(around.merges) == len(around.fitting(rows)) == 1:
            return around
    return saved
