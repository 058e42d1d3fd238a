"""The tokenizer that a user points to, as a folder or as one of its files."""

import os
import re
from pathlib import Path

from hf_gpt2_port.containers.sniffing import Kind, refuse_placeholder, sniff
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
from hf_gpt2_port.tokenization.characters import read_characters
from hf_gpt2_port.tokenization.classes import recorded_class
from hf_gpt2_port.tokenization.hf_files import find_pretrained, read_settings, read_tokenizer_json
from hf_gpt2_port.tokenization.rank_files import looks_like_ranks, read_ranks
from hf_gpt2_port.tokenization.sentence_piece import looks_like_sentencepiece, read_sentencepiece
from hf_gpt2_port.tokenization.word_piece import read_bare_word_piece

# What tokenizers are called, whether or not we can read them.
TOKENIZER_FILE = re.compile(
    r"[^/]+\.(model|spm|tiktoken|bpe)|([^/]*[._-])?(vocab(ulary)?|merges|stoi|itos)\.(json|txt|pkl)"
    r"|vocab_[^/]+\.txt|(?!tokenizer_config)[^/]*tokenizer[^/]*\.(json|pkl)"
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


def read_tokenizer(path: Path, files: SourceFiles, split_pattern: str | None = None) -> Vocabulary:
    """Read the tokenizer in a folder or a file, of whatever kind it is."""
    found = _in_folder(path, files) if path.is_dir() else None
    if found is None and (file := _only_file(path, files) if path.is_dir() else path):
        found = _from_file(file, files, split_pattern)
    if found is None:
        raise CheckpointError(
            f"There is no tokenizer at {path}. Pass --tokenizer a tokenizer.json, a SentencePiece "
            "model, a vocab.txt, a tiktoken file, a meta.pkl with characters, or a folder with one "
            "of them or with GPT-2's two vocabulary files."
        )
    return found


def _in_folder(folder: Path, files: SourceFiles) -> Vocabulary | None:
    near = folder / "config.json"
    return (
        find_byte_level(near, KERAS_NAMES, files)  # first: Keras has a tokenizer.json of its own
        or find_pretrained(near, files)
        or find_byte_level(near, OPENAI_NAMES, files)
    )


def _only_file(folder: Path, files: SourceFiles) -> Path | None:
    """Return a trainer's own file or, under any other name, one that is the only one."""
    near = folder / "config.json"
    table = beside(near, "meta.pkl")
    named = tokenizer_files(folder)
    whole = [path for path in named if path.suffix in (".model", ".spm", ".json", ".tiktoken")]
    whole = whole or [path for path in named if "vocab" in path.name and path.suffix == ".txt"]
    only = whole[0] if len(whole) == 1 else None
    return beside(near, "sp.model") or (table if table and read_characters(table, files) else only)


def _from_file(path: Path, files: SourceFiles, split_pattern: str | None) -> Vocabulary | None:
    if not path.is_file():
        return None
    refuse_placeholder(path)
    if looks_like_ranks(path):
        return read_ranks(path, files, split_pattern)
    if path.name in OPENAI_NAMES:
        return find_byte_level(path, OPENAI_NAMES, files)
    if path.name in (*HF_NAMES, "tokenizer.json"):
        return find_pretrained(path, files)
    if NAMED_PAIR.fullmatch(path.name):
        return read_named_pair(path, files)
    if sniff(path) is Kind.PICKLE:
        return read_characters(path, files)
    is_pieces = looks_like_sentencepiece(path)
    if not is_pieces and path.suffix.lower() != ".txt":
        return read_tokenizer_json(path, files)
    if CLASS_FILE.fullmatch(path.name) and recorded_class(path, files, read_settings(path, files)):
        return find_pretrained(path, files)
    return read_sentencepiece(path, files) if is_pieces else read_bare_word_piece(path, files)
