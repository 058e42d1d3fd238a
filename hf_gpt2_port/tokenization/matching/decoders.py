"""The stock decoders that could give the user's text, the likeliest first."""

import re
from collections.abc import Iterator

from hf_gpt2_port.model.vocabulary import BYTE_STAGE, any_of, replace_stage
from hf_gpt2_port.tokenization.letters import spelled
from hf_gpt2_port.tokenization.matching.calls import UsersTokenizer
from hf_gpt2_port.tokenization.matching.pieces import Pieces
from hf_gpt2_port.tokenization.matching.stages import OUTER_SPACE, SPACE, Stage
from hf_gpt2_port.tokenization.tables import specials

FUSE = {"type": "Fuse"}
# With a prefix that no token has, this puts a space before every token but the first.
SPACING = {"type": "WordPiece", "prefix": "\0\0", "cleanup": False}
STRIP = replace_stage(OUTER_SPACE, "")
FINISHES: list[list[Stage]] = [
    [],
    [STRIP],
    [replace_stage(r"\A ", "")],
    [replace_stage(r" \z", "")],
    [replace_stage(" +", " "), STRIP],
    [replace_stage(f"{SPACE}+", " "), STRIP],
]
MOST_PROBED = 3000


def decoders(user: UsersTokenizer, pieces: Pieces) -> Iterator[list[Stage]]:
    """Yield the stages of each decoder."""
    shown = _as_shown(user, pieces)
    starts = [shown, []] if shown else [shown]
    joins = list(_joins(user, pieces))
    return ([*start, *join, *end] for end in FINISHES for join in joins for start in starts)


def _joins(user: UsersTokenizer, pieces: Pieces) -> Iterator[list[Stage]]:
    if pieces.is_bytes:
        yield [BYTE_STAGE]
        return
    mark = pieces.start_mark or pieces.end_mark.strip()
    yield [replace_stage(re.escape(mark), " "), FUSE] if mark else [FUSE]
    if pieces.end_mark == " ":  # some decoders leave the mark in the text
        ends = (t for n, t in pieces.table.tokens.items() if pieces.tokens.get(n) == " ")
        yield [FUSE, replace_stage(" ", str(next(ends, " ")))]
    if not (mark or pieces.end_mark):
        yield [SPACING, FUSE]
        if gluing := _gluing(user, pieces):
            yield gluing


def _as_shown(user: UsersTokenizer, pieces: Pieces) -> list[Stage]:
    """Replace each special token that the user's decode hides, or shows as something else."""
    by_text: dict[str, list[str]] = {}
    for token in specials(pieces.ids)[:MOST_PROBED]:
        text = user.text([pieces.ids[token]])
        if text is not None and text.strip() != pieces.text(token).strip():
            by_text.setdefault(spelled(text.encode()) if pieces.is_bytes else text, []).append(
                token
            )
    return [replace_stage(rf"\A(?:{any_of(tokens)})\z", text) for text, tokens in by_text.items()]


def _gluing(user: UsersTokenizer, pieces: Pieces) -> list[Stage]:
    """Join words with spaces, except next to the tokens that the user's decode puts none by."""
    word = next((token for token in pieces.ids if token.isalpha()), None)
    if word is None:
        return []
    others = [token for token in pieces.ids if not token[0].isalnum()][:MOST_PROBED]
    around = {t: user.text([pieces.ids[each] for each in (word, t, word)]) or "" for t in others}
    before = [token for token, text in around.items() if text.startswith(word + token)]
    after = [t for t, text in around.items() if text.endswith(t + word) and len(t) == 1]
    first = [replace_stage(rf"\A (?=(?:{any_of(before)})\z)", "")] if before else []
    last = [replace_stage(f"(?<={any_of(after)}) ", "")] if after else []
    return [SPACING, *first, FUSE, *last] if first or last else []
