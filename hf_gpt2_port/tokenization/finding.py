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
    OPENAI_NAMES,
    find_byte_level,
)
from hf_gpt2_port.tokenization.characters import read_characters
from hf_gpt2_port.tokenization.hf_files import find_pretrained, read_tokenizer_json
from hf_gpt2_port.tokenization.sentence_piece import looks_like_sentencepiece, read_sentencepiece

# What tokenizers are called, whether or not we can read them.
TOKENIZER_FILE = re.compile(
    r"[^/]+\.(model|spm|tiktoken|bpe)|([^/]*[._-])?(vocab(ulary)?|merges|stoi|itos)\.(json|txt|pkl)"
    r"|vocab_[^/]+\.txt|(?!tokenizer_config)[^/]*tokenizer[^/]*\.(json|pkl)"
    r"|encoder\.json|meta\.pkl|dict\.txt"
)


def tokenizer_files(folder: Path) -> list[Path]:
    """List the files in a folder that are named like a tokenizer's, and are not weights."""
    names = os.listdir(folder) if os.access(folder, os.R_OK) and folder.is_dir() else []
    paths = (folder / n for n in sorted(names) if TOKENIZER_FILE.fullmatch(n) and n[0] != ".")
    readable = (path for path in paths if path.is_file() and os.access(path, os.R_OK))
    return [path for path in readable if sniff(path) not in (Kind.ZIP, Kind.TORCH_LEGACY)]


def read_tokenizer(path: Path, files: SourceFiles) -> Vocabulary:
    """Read the tokenizer in a folder or a file, of whatever kind it is."""
    found = _in_folder(path, files) if path.is_dir() else _from_file(path, files)
    if found is None:
        raise CheckpointError(
            f"There is no tokenizer at {path}. Pass --tokenizer a tokenizer.json, an sp.model, "
            "a meta.pkl, or a folder with one of them or with GPT-2's two vocabulary files."
        )
    return found


def _in_folder(folder: Path, files: SourceFiles) -> Vocabulary | None:
    near = folder / "config.json"
    found = (
        find_byte_level(near, KERAS_NAMES, files)  # first: Keras has a tokenizer.json of its own
        or find_pretrained(near, files)
        or find_byte_level(near, OPENAI_NAMES, files)
    )
    # Under any other name, a file is taken only if it is the only one.
    whole = [path for path in tokenizer_files(folder) if path.suffix in (".model", ".json")]
    only = whole[0] if len(whole) == 1 else None
    single = beside(near, "sp.model") or beside(near, "meta.pkl") or only
    return found or (_from_file(single, files) if single else None)


def _from_file(path: Path, files: SourceFiles) -> Vocabulary | None:
    if not path.is_file():
        return None
    refuse_placeholder(path)
    if path.name in OPENAI_NAMES:
        return find_byte_level(path, OPENAI_NAMES, files)
    if path.name in (*HF_NAMES, "tokenizer.json"):
        return find_pretrained(path, files)
    if looks_like_sentencepiece(path):
        return read_sentencepiece(path, files)
    if sniff(path) is Kind.PICKLE:
        return read_characters(path, files)
    return read_tokenizer_json(path, files)
