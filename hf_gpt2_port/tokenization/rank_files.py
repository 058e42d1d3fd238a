"""tiktoken's rank files, which hold neither the pattern that splits a text nor special tokens."""

import base64
import itertools
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from tokenizers import Regex
from tokenizers.pre_tokenizers import Split

from hf_gpt2_port.containers.source_files import SourceFiles
from hf_gpt2_port.errors import MissingSettingError, UsageError, damaged, parsing
from hf_gpt2_port.model.vocabulary import (
    END_OF_TEXT,
    GPT2_VOCAB_SIZE,
    Vocabulary,
    require_token_ids,
)
from hf_gpt2_port.plumbing import limits
from hf_gpt2_port.tokenization.ranks import GPT2_PATTERNS, in_dialect, ranked_bpe

CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
LEAD = r"[^\r\n\p{L}\p{N}]?"
PATTERNS = {
    "gpt2": GPT2_PATTERNS[0],
    "cl100k": rf"{CONTRACTION}|{LEAD}\p{{L}}+|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*"
    r"|\s++$|\s*[\r\n]|\s+(?!\S)|\s",
    "o200k": rf"{LEAD}{UPPER}*{LOWER}+{CONTRACTION}?|{LEAD}{UPPER}+{LOWER}*{CONTRACTION}?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
}
TOKENS_TRIED = 20_000


def looks_like_ranks(path: Path) -> bool:
    """Tell whether a file starts as a rank file does."""
    with path.open("rb") as file:
        return bool(re.match(rb"(\xef\xbb\xbf)?\s*[\w+/]+={1,2}[ \t]+\d+\s", file.read(128)))


def read_ranks(path: Path, files: SourceFiles, split_pattern: str | None) -> Vocabulary:
    """Read a rank file with the pattern of this name or spelling, or else the one that fits it."""
    lines = [line.split() for line in files.text(path).split("\n") if line.strip()]
    with parsing(path, "a tiktoken file, with a token in base64 and its rank on each line"):
        ranks = {base64.b64decode(token, validate=True): int(rank) for token, rank in lines}
    if len(ranks) != len(lines) or not all(bytes([byte]) in ranks for byte in range(256)):
        raise damaged(path, "it has a token twice, or does not have all 256 bytes")
    require_token_ids(path, {token.hex(): rank for token, rank in ranks.items()})
    limits.enforce(path, "bytes in one token", max(map(len, ranks)), limits.NAME_LENGTH)
    name = split_pattern or _fitting_pattern(path, ranks)
    pattern = PATTERNS.get(name, name)
    if name not in PATTERNS:
        _require_regex(pattern)
    special = {END_OF_TEXT: GPT2_VOCAB_SIZE - 1}
    vocabulary = ranked_bpe(ranks, special, pattern) if len(ranks) == GPT2_VOCAB_SIZE - 1 else None
    if not (vocabulary and vocabulary.is_gpt2):
        vocabulary, special = ranked_bpe(ranks, {}, pattern), {}
    note = f"a text is split by {name}'s pattern, which fits the tokens; --split-pattern changes it"
    vocabulary = replace(vocabulary, origin=path.name, assumptions=() if split_pattern else (note,))
    with suppress(ImportError, ValueError):  # it checks the result if it is there, and can
        from tiktoken import Encoding

        encoding = Encoding(path.name, pat_str=pattern, mergeable_ranks=ranks, special_tokens={})
        return replace(vocabulary, trainer_encode=encoding.encode_ordinary).encoding_around(special)
    return vocabulary


def _fitting_pattern(path: Path, ranks: dict[bytes, int]) -> str:
    """Name the first pattern that cuts no token in two, since no merge can cross a cut."""
    texts = (token.decode(errors="replace") for token in itertools.islice(ranks, TOKENS_TRIED))
    # A part of a character or of a contraction can be cut, though the whole is not.
    whole = [text for text in texts if "\ufffd" not in text and not re.search(r"'\w?$", text)]
    for name, pattern in PATTERNS.items():
        split = Split(Regex(in_dialect(pattern)), "isolated").pre_tokenize_str
        if all(len(split(text)) == 1 for text in whole):
            return name
    raise MissingSettingError(
        f"{path} does not hold the pattern that splits a text, and its tokens fit none of "
        f"tiktoken's own ({', '.join(PATTERNS)}).",
        "Pass --split-pattern with the pat_str that it was trained with.",
    )


def _require_regex(pattern: str) -> None:
    try:
        if re.fullmatch(r"[\w-]*", pattern):
            raise ValueError("it is a name")
        Regex(in_dialect(pattern))
    except Exception as error:  # the library raises no narrower kind
        raise UsageError(
            f"--split-pattern must be {', '.join(PATTERNS)} or a regex, not {pattern!r}."
        ) from error
