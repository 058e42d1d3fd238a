"""The stock tokenizers that could give the user's ids, the likeliest first."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from hf_gpt2_port.model.vocabulary import (
    BYTE_STAGE,
    CHARACTERS,
    NO_SUCH_TOKEN,
    WORDS,
    Vocabulary,
    any_of,
    bpe_model,
    replace_stage,
    split_stage,
    tokenizer_spec,
)
from hf_gpt2_port.tokenization.matching import stages
from hf_gpt2_port.tokenization.matching.calls import PatternUse
from hf_gpt2_port.tokenization.matching.habits import Habits
from hf_gpt2_port.tokenization.matching.pieces import Pieces
from hf_gpt2_port.tokenization.matching.reach import Reached
from hf_gpt2_port.tokenization.matching.stages import Way
from hf_gpt2_port.tokenization.tables import specials

BYTES, LONGEST_MATCH = "bytes", "longest match"
# Beyond this, a regex of all the tokens is too slow to be of use.
MOST_IN_A_REGEX = 30_000


@dataclass(frozen=True)
class Family:
    """Tokenizers that differ only in how they prepare a text, which is cheap to change."""

    base: Vocabulary
    pieces: Pieces
    ways: list[Way]


def families(habits: Habits, reached: Reached, uses: Sequence[PatternUse]) -> Iterator[Family]:
    """Yield every kind of tokenizer that a table could belong to."""
    pieces = habits.pieces
    ids, ways, special = pieces.ids, _ways(pieces, uses), specials(pieces.ids)
    is_single = all(len(token) == 1 for token in ids.keys() - special)
    if is_single:
        yield from _merging(habits, [], ways)
        return
    listed = sorted(filter(None, map(pieces.merges, reached.merges)), key=len, reverse=True)[:2]
    listed = [merges for number, merges in enumerate(listed) if merges not in listed[:number]]
    for merges in listed:
        yield from _merging(habits, merges, ways)
    # Words come before merges that we rebuild, since those would also give every known word its id.
    if not (pieces.is_bytes or pieces.end_mark or pieces.start_mark):
        marks = (token for token in ids if len(token) == 1 and not token.isalnum())
        probed = stages.by_punctuation(habits.user, habits.word, marks)
        yield from _looking_up(habits, WORDS, [*(way for way in ways if way[1]), probed])
    if (ranked := pieces.merges(None)) and ranked not in listed:
        yield from _merging(habits, ranked, ways)
    if len(ids) <= MOST_IN_A_REGEX and not pieces.end_mark.strip():
        longest = split_stage(rf"{any_of(ids.keys() - special)}|[\s\S]", "Isolated")
        first = [(tidy, [*cut, longest]) for tidy, cut in ways[:12]]
        yield from _looking_up(habits, LONGEST_MATCH, first)


def _merging(habits: Habits, merges: list[list[str]], ways: list[Way]) -> Iterator[Family]:
    """Yield each BPE with these merges. With none, it has a token for each character or byte."""
    pieces, merged = habits.pieces, set(map("".join, merges))
    kind = "BPE" if merges else BYTES if pieces.is_bytes else CHARACTERS
    special = [token for token in specials(pieces.ids) if token not in merged]
    is_suffix = pieces.end_mark and not pieces.has_end_symbol
    suffix = {"end_of_word_suffix": pieces.end_mark} if is_suffix else {}
    for looks_up_first in (False, True) if merges else (False,):
        for unknown in habits.unknown_tokens(of_words=False):
            options = {"unk_token": unknown, "ignore_merges": looks_up_first, **suffix}
            model = bpe_model(pieces.ids, merges, **options)
            yield _family(habits, kind, model, ways, special)
            # The library merges across a letter that it leaves out, unlike most people's code.
            if merges and unknown is None and not pieces.is_bytes:
                known = stages.keeping(f"(?:{any_of(t for t in pieces.ids if len(t) == 1)})+")
                apart = [(tidy, [*cut, known]) for tidy, cut in ways]
                yield _family(habits, kind, model, apart, special)


def _looking_up(habits: Habits, kind: str, ways: list[Way]) -> Iterator[Family]:
    """Yield each tokenizer that looks up every piece of a text as a whole."""
    ids = habits.pieces.ids
    for unknown in habits.unknown_tokens(of_words=kind == WORDS):
        model = {"type": "WordLevel", "vocab": ids, "unk_token": unknown or NO_SUCH_TOKEN}
        if unknown is not None:
            yield _family(habits, kind, model, ways, specials(ids))
        elif len(ids) <= MOST_IN_A_REGEX:  # only the pieces that have a token are kept
            known = stages.keeping(rf"\A(?:{any_of(ids)})\z")
            leaving_out = [(tidy, [*cut, known]) for tidy, cut in ways]
            yield _family(habits, kind, model, leaving_out, specials(ids))


def _family(
    habits: Habits, kind: str, model: dict[str, Any], ways: list[Way], special: list[str]
) -> Family:
    base = Vocabulary(kind, habits.user.name, tokenizer_spec(model))
    return Family(habits.applied_to(base, special), habits.pieces, ways)


def _ways(pieces: Pieces, uses: Sequence[PatternUse]) -> list[Way]:
    if pieces.has_end_symbol:
        return [
            _marking_ends(regex, pieces.end_mark.strip()) for regex in stages.finding_patterns(uses)
        ]
    cuts = list(stages.splitters(uses))
    if pieces.is_bytes:
        return [([], [*cut, BYTE_STAGE | {"use_regex": False}]) for cut in cuts]
    if not pieces.start_mark:
        return [([], cut) for cut in cuts]
    marking = {"type": "Metaspace", "replacement": pieces.start_mark}
    return [
        ([], [*cut, marking | {"prepend_scheme": when, "split": splits}])
        for cut in cuts
        for when in ("never", "always")
        for splits in (False, True)
    ]


def _marking_ends(regex: str, mark: str) -> Way:
    """Put a mark and a space after each word. With no mark, the space is its last symbol."""
    # \K starts the match afresh. The plainer form is for other engines, which lack it.
    is_plain = regex == stages.USUAL[0]
    end = f"(?<={regex[:-1]})(?!{regex[:-1]})" if is_plain else rf"(?:{regex})\K"
    word = f"(?:{regex}){re.escape(mark)}?(?= )" if mark else f"(?:{regex}) "
    return [replace_stage(end, f"{mark} ")], [stages.keeping(word)]
