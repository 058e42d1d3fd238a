"""tiktoken's rank files, which hold neither the pattern that splits a text nor special tokens."""

import base64
import re
from dataclasses import replace
from pathlib import Path

from hf_gpt2_port.containers.source_files import SourceFiles
from hf_gpt2_port.errors import damaged, parsing
from hf_gpt2_port.model.vocabulary import (
    END_OF_TEXT,
    GPT2_VOCAB_SIZE,
    Vocabulary,
    require_token_ids,
)
from hf_gpt2_port.plumbing import limits
from hf_gpt2_port.tokenization.ranks import checked_by_tiktoken, ranked_bpe
from hf_gpt2_port.tokenization.split_patterns import TIKTOKENS, named_pattern, only_pattern

FITS = "a text is split by {}'s pattern, which fits the tokens; --split-pattern changes it"


def looks_like_ranks(path: Path) -> bool:
    """Tell whether a file starts as a rank file does."""
    with path.open("rb") as file:
        return bool(re.match(rb"(\xef\xbb\xbf)?\s*[\w+/]+={1,2}[ \t]+\d+\s", file.read(128)))


def read_ranks(path: Path, files: SourceFiles, split_pattern: str | None) -> Vocabulary:
    """Read a rank file with the pattern of this name or spelling, or else the one that fits it."""
    lines = [line.split() for line in files.text(path).split("\n") if line.strip()]
    with parsing(path, "a tiktoken file, with a token in base64 and its rank on each line"):
        ranks = {base64.b64decode(token, validate=True): int(rank) for token, rank in lines}
    if len(ranks) != len(lines):
        raise damaged(path, "it has a token twice")
    require_ranks(path, ranks)
    special = {END_OF_TEXT: GPT2_VOCAB_SIZE - 1} if len(ranks) == GPT2_VOCAB_SIZE - 1 else {}
    vocabulary = ranked_bpe(ranks, special, TIKTOKENS["gpt2"])
    name = split_pattern or ("gpt2" if vocabulary.is_gpt2 else None)
    name = name or only_pattern(path, vocabulary, TIKTOKENS)
    pattern = named_pattern(name)
    if pattern != TIKTOKENS["gpt2"] or (special and not vocabulary.is_gpt2):
        vocabulary, special = ranked_bpe(ranks, {}, pattern), {}
    assumptions = () if split_pattern else (FITS.format(name),)
    vocabulary = replace(vocabulary, origin=path.name, assumptions=assumptions)
    return checked_by_tiktoken(vocabulary, ranks, special, pattern)


def require_ranks(file: object, ranks: dict[bytes, int]) -> None:
    """Refuse ranks that tiktoken could not work with."""
    if not all(bytes([byte]) in ranks for byte in range(256)):
        raise damaged(file, "it does not have all 256 bytes")
    require_token_ids(file, {token.hex(): rank for token, rank in ranks.items()})
    limits.enforce(file, "bytes in one token", max(map(len, ranks)), limits.NAME_LENGTH)
