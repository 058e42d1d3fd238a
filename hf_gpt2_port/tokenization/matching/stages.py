"""The ways in which people tidy a text and split it, as stages of a tokenizer.json."""

import itertools
import re
import string
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

from hf_gpt2_port.model.vocabulary import Example, replace_stage, split_stage
from hf_gpt2_port.tokenization.dialects import compiles, in_dialect
from hf_gpt2_port.tokenization.matching.calls import PatternUse, UsersTokenizer
from hf_gpt2_port.tokenization.split_patterns import PATTERNS

Stage = dict[str, Any]
# The normalisers that come after the tidying ones, and the pre-tokenizers.
Way = tuple[list[Stage], list[Stage]]
SPACE = in_dialect(r"\s", "re")  # as str.split and str.strip have it
AT_SPACES = split_stage(f"{SPACE}+", "Removed")
OUTER_SPACE = rf"\A{SPACE}+|{SPACE}+\z"
# Python writes a sigma at the end of a word in another way.
FINAL_SIGMA = r"(?<=\p{Cased})Σ(?!\p{Case_Ignorable}*\p{Cased})"
LOWER = [replace_stage(FINAL_SIGMA, "ς"), {"type": "Lowercase"}]
# What Python does to a text, and the stages that do the same.
TIDYING: list[tuple[Callable[[str], str], list[Stage]]] = [
    *((partial(unicodedata.normalize, f), [{"type": f}]) for f in ("NFKC", "NFC")),
    (str.lower, LOWER),
    (partial(re.sub, r"\r\n", "\n"), [replace_stage(r"\r\n", "\n")]),
    (partial(re.sub, r"\r", "\n"), [replace_stage(r"\r", "\n")]),
    (partial(re.sub, r"\r", ""), [replace_stage(r"\r", "")]),
    (partial(re.sub, r"\n", " "), [replace_stage(r"\n", " ")]),
    (partial(re.sub, r"\s+", " "), [replace_stage(f"{SPACE}+", " ")]),
    (str.strip, [replace_stage(OUTER_SPACE, "")]),
]
# Splits that people write without a regex, or that native code runs where we cannot see it.
USUAL = [
    in_dialect(pattern, "re")
    for pattern in (r"\S+", "[^ ]+", " ?[^ ]+| ", r"\s*\S+|\s+", r"\S+|\s+", r"\S+|\s", r"\S+ ?|\s")
]
USUAL += [in_dialect(pattern, "re") for pattern in (r"\w+|[^\w\s]", r"[^\n]*\n|[^\n]+", r".+|\n")]
USUAL += [in_dialect(PATTERNS[name]) for name in ("gpt2", "gpt4", "cl100k", "o200k")]
MOST_PATTERNS, MOST_SUBSTITUTIONS, TEXTS_TRIED = 6, 3, 8


def normalisers(
    user: UsersTokenizer, examples: Sequence[Example], uses: Sequence[PatternUse]
) -> list[list[Stage]]:
    """List the ways in which encode may tidy a text first, the simplest first."""
    ignored = [stages for tidy, stages in TIDYING if _makes_no_difference(tidy, user, examples)]
    lower = LOWER if LOWER in ignored else []
    ways = [[], lower, [stage for stages in ignored for stage in stages]]
    # We see that a pattern is substituted, but not by what.
    replaced = [use.regex for use in uses if use.method == "sub" and compiles(use.regex)]
    choices: list[tuple[list[Stage], ...]] = [
        ([replace_stage(regex, " ")], [replace_stage(regex, "")], [])
        for regex in replaced[:MOST_SUBSTITUTIONS]
    ]
    for chosen in itertools.product(*choices):
        substitutions = [stage for stages in chosen for stage in stages]
        ways += [[*lower, *substitutions], [*lower, *substitutions, *ways[2]]] * bool(substitutions)
    return [way for number, way in enumerate(ways) if way not in ways[:number]]


def finding_patterns(uses: Sequence[PatternUse]) -> list[str]:
    """List the patterns whose matches may be the pieces of a text: those that ran come first."""
    ran = [use.regex for use in uses if use.method not in ("sub", "split") and compiles(use.regex)]
    return list(dict.fromkeys([*ran[:MOST_PATTERNS], *USUAL]))


def splitters(uses: Sequence[PatternUse]) -> Iterator[list[Stage]]:
    """Yield the ways in which encode may split a text, the likeliest first."""
    seen = [use for use in uses if compiles(use.regex)][:MOST_PATTERNS]
    # The last is the likeliest: an earlier one only takes the special tokens out.
    for use in reversed(seen):
        cuts = [keeping(use.regex)]
        if use.method in ("sub", "split"):
            cuts = [split_stage(use.regex, kept) for kept in ("Isolated", "Removed")]
        for cut in cuts:
            yield from ([cut], [cut, AT_SPACES], [cut, split_stage(OUTER_SPACE, "Removed")])
            yield [AT_SPACES, cut]
    if len(padded := [use for use in seen if use.method == "sub"]) > 1:
        yield [*(split_stage(use.regex, "Isolated") for use in padded), AT_SPACES]
    yield []
    yield from ([keeping(regex)] for regex in USUAL)


def by_punctuation(user: UsersTokenizer, word: str, marks: Iterable[str]) -> Way:
    """Probe what encode does with each mark between two words, as a chain of str.replace may."""
    alone, gaps, removed = "", "", ""
    for mark in dict.fromkeys([*string.punctuation, "\n", *marks]):
        if (ids := user.ids(word + mark + word)) is None:
            continue
        if len(word) > 1 and user.ids(word[0] + mark + word[1:]) == user.ids(word):
            removed += re.escape(mark)
        elif ids == user.ids(f"{word} {word}"):
            gaps += re.escape(mark)
        elif ids == user.ids(f"{word} {mark} {word}"):
            alone += re.escape(mark)
    words = rf"[^{alone}{gaps}\s]+" + f"|[{alone}]" * bool(alone)
    removing = [replace_stage(in_dialect(f"[{removed}]", "re"), "")] if removed else []
    return removing, [keeping(in_dialect(words, "re"))]


def keeping(regex: str) -> Stage:
    """Return the stage that keeps a pattern's matches and nothing else, as re.findall does."""
    return split_stage(regex, "Removed", invert=True)


def in_sequence(key: str, stages: Sequence[Stage]) -> Stage | None:
    """Return some stages as one. `key` is what tokenizer.json calls their list."""
    return {"type": "Sequence", key: list(stages)} if len(stages) > 1 else next(iter(stages), None)


def _makes_no_difference(
    tidy: Callable[[str], str], user: UsersTokenizer, examples: Sequence[Example]
) -> bool:
    changed = (each for each in examples if len(each.text) < 200 and tidy(each.text) != each.text)
    tried = list(itertools.islice(changed, TEXTS_TRIED))
    return bool(tried) and all(user.ids(tidy(each.text)) == each.ids for each in tried)
