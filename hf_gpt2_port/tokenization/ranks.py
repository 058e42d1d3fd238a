"""tiktoken's kind of tokenizer: byte strings with ranks, and a pattern that splits a text."""

import itertools
import math
import re
from collections.abc import Mapping
from dataclasses import replace

from tokenizers.pre_tokenizers import ByteLevel

from hf_gpt2_port.model.vocabulary import Vocabulary, split_stage
from hf_gpt2_port.tokenization.byte_level import STAGE, byte_level_bpe

# GPT-2's pattern as OpenAI wrote it, and as tiktoken has written it since.
GPT2_PATTERNS = (
    r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+",
    r"'(?:[sdmt]|ll|ve|re)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+",
    r"'(?:[sdmt]|ll|ve|re)| ?\p{L}++| ?\p{N}++| ?[^\s\p{L}\p{N}]++|\s++$|\s+(?!\S)|\s",
)
# A byte that is printable spells itself, and the others take the letters from 256 on, in order.
_ALPHABET = set(ByteLevel.alphabet())
_OTHERS = iter(sorted(letter for letter in _ALPHABET if ord(letter) > 255))
LETTERS = [chr(n) if chr(n) in _ALPHABET else next(_OTHERS) for n in range(256)]


def ranked_bpe(ranks: Mapping[bytes, int], special: Mapping[str, int], pattern: str) -> Vocabulary:
    """Make the byte-level BPE that gives the same ids."""
    tokens = {"".join(LETTERS[byte] for byte in token): rank for token, rank in ranks.items()}
    pairs = [_last_merge(t, tokens) for t in sorted(tokens, key=tokens.__getitem__) if len(t) > 1]
    merges = [pair for pair in pairs if len(pair) == 2]
    vocabulary = byte_level_bpe("ranks", {**tokens, **special}, merges, list(special))
    if pattern in GPT2_PATTERNS and len(merges) == len(pairs):
        return vocabulary
    split = split_stage(in_dialect(pattern), "Removed", invert=True)
    spec = {
        **vocabulary.spec,
        "pre_tokenizer": {
            "type": "Sequence",
            "pretokenizers": [split, STAGE | {"use_regex": False}],
        },
        "model": vocabulary.spec["model"] | {"ignore_merges": True},  # a whole piece is one token
    }
    return replace(vocabulary, kind="BPE", spec=spec)


def in_dialect(pattern: str) -> str:
    """Respell a pattern for tokenizers, where {1,3}+ repeats the count and $ ends any line."""
    return re.sub(r"(\{[\d,]+\})\+", r"\1", pattern).replace("+$", r"+\z")


def _last_merge(token: str, ranks: Mapping[str, int]) -> list[str]:
    """Merge a token's bytes, lowest rank first, until two parts are left or none will merge."""
    parts = list(token)
    while len(parts) > 2:
        rank, at = min(
            (ranks.get(a + b, math.inf), n) for n, (a, b) in enumerate(itertools.pairwise(parts))
        )
        if rank == math.inf:
            break
        parts[at : at + 2] = [parts[at] + parts[at + 1]]
    return parts
