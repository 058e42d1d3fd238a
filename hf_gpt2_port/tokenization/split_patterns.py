"""The pattern that splits a text before a byte-level BPE merges, which few files record."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from random import Random

from tokenizers import Regex, Tokenizer
from tokenizers.pre_tokenizers import ByteLevel, Split
from tokenizers.pre_tokenizers import Sequence as Stages

from hf_gpt2_port.errors import NAME_ITS_CODE, MissingSettingError, UsageError
from hf_gpt2_port.model.vocabulary import BYTE_STAGE, Vocabulary, split_stage
from hf_gpt2_port.tokenization.dialects import compiles, in_dialect
from hf_gpt2_port.tokenization.letters import as_text

# GPT-2's pattern as OpenAI wrote it, and as tiktoken has written it since.
GPT2_PATTERNS = (
    r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+",
    r"'(?:[sdmt]|ll|ve|re)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+",
    r"'(?:[sdmt]|ll|ve|re)| ?\p{L}++| ?\p{N}++| ?[^\s\p{L}\p{N}]++|\s++$|\s+(?!\S)|\s",
)
CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
LEAD = r"[^\r\n\p{L}\p{N}]?"
CL100K_START = rf"{CONTRACTION}|{LEAD}\p{{L}}+|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*"
TIKTOKENS = {
    "gpt2": GPT2_PATTERNS[0],
    "cl100k": rf"{CL100K_START}|\s++$|\s*[\r\n]|\s+(?!\S)|\s",
    "o200k": rf"{LEAD}{UPPER}*{LOWER}+{CONTRACTION}?|{LEAD}{UPPER}+{LOWER}*{CONTRACTION}?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
}
NO_SPLIT = r"[\s\S]+"
# gpt4 is cl100k as it was first published, and as minbpe has it. They differ at the end of a text.
PATTERNS = TIKTOKENS | {"gpt4": rf"{CL100K_START}|\s*[\r\n]|\s+(?!\S)|\s+", "none": NO_SPLIT}
TOKENS_TRIED = 20_000
# What may stand before or after a token and be split from it by one pattern, but not by another.
NEIGHBOURS = ("", " ", "  ", "\n", " \n", "\t", "a", "A", "1", "12", "'", ".", "/", "\u0301")


def named_pattern(name: str) -> str:
    """Return the regex that --split-pattern means."""
    if name not in PATTERNS and (re.fullmatch(r"[\w-]*", name) or not compiles(in_dialect(name))):
        raise UsageError(f"--split-pattern must be {', '.join(PATTERNS)} or a regex, not {name!r}.")
    return PATTERNS.get(name, name)


def splitting_by(vocabulary: Vocabulary, pattern: str) -> Vocabulary:
    """Make a tokenizer of GPT-2's kind split a text by this pattern."""
    if pattern in GPT2_PATTERNS:
        return vocabulary
    split = [split_stage(in_dialect(pattern), "Removed", invert=True)] * (pattern != NO_SPLIT)
    stages = {"type": "Sequence", "pretokenizers": [*split, BYTE_STAGE | {"use_regex": False}]}
    return replace(vocabulary, kind="BPE", spec={**vocabulary.spec, "pre_tokenizer": stages})


def cut_token(vocabulary: Vocabulary, pattern: str) -> str | None:
    """Return a merged token that the pattern cuts in two. The true pattern cuts none."""
    split = Split(Regex(in_dialect(pattern)), "isolated").pre_tokenize_str
    # A part of a character or of a contraction can be cut, though the whole is not.
    whole = (t for t in _merged(vocabulary) if "\ufffd" not in t and not re.search(r"'\w?$", t))
    return next((text for text in whole if len(split(text)) > 1), None)


def only_pattern(file: object, vocabulary: Vocabulary, candidates: Mapping[str, str]) -> str:
    """Name a pattern that fits the tokens, if all that fit give the same ids. Otherwise ask."""
    names = fitting_patterns(vocabulary, candidates)
    patterns = [candidates[name] for name in names]
    if set(patterns) - {NO_SPLIT} and _give_the_same_ids(vocabulary, patterns):
        return names[0]
    raise ask_for_pattern(f"{file} does not record the pattern that splits a text.", names)


def fitting_patterns(vocabulary: Vocabulary, candidates: Mapping[str, str]) -> list[str]:
    """Name the patterns that could have made all the tokens."""
    return [name for name, pattern in candidates.items() if not cut_token(vocabulary, pattern)]


def ask_for_pattern(finding: str, fitting: Sequence[str]) -> MissingSettingError:
    """Make the question about a pattern. `fitting` names those that the tokens allow."""
    names = ", ".join("none (which does not split)" if n == "none" else n for n in fitting)
    known = f"Its tokens fit these usual patterns: {names}." if names else "No usual pattern fits."
    return MissingSettingError(
        f"{finding} {known} Another pattern gives other ids.",
        "Pass --split-pattern with the name or the regex of the one that it was trained with. "
        f"Or {NAME_ITS_CODE}",
    )


def _merged(vocabulary: Vocabulary) -> Iterator[str]:
    return (as_text("".join(pair)) for pair in vocabulary.spec["model"]["merges"][:TOKENS_TRIED])


def _give_the_same_ids(vocabulary: Vocabulary, patterns: Iterable[str]) -> bool:
    """Try the patterns on each token between neighbours, where a cut would stop its merge."""
    first, *others = patterns
    if not others:
        return True
    tokenizer, random = Tokenizer.from_str(vocabulary.backend.to_str()), Random(0)
    tokens = [text for text in _merged(vocabulary) if "\ufffd" not in text]
    texts = [
        text
        for token in random.sample(tokens, min(len(tokens), 1000))
        for near in NEIGHBOURS
        for text in (near + token, token + near, near + token + random.choice(NEIGHBOURS))
    ]

    def ids(pattern: str) -> list[list[int]]:
        split = Split(Regex(in_dialect(pattern)), "isolated")
        tokenizer.pre_tokenizer = Stages([split, ByteLevel(False, use_regex=False)])
        return [encoding.ids for encoding in tokenizer.encode_batch_fast(texts)]

    expected = ids(first)
    return all(ids(pattern) == expected for pattern in others)
