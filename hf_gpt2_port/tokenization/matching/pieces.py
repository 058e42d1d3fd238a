"""The user's vocabulary as a tokenizer.json would spell it, chosen by how their code behaves."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from hf_gpt2_port.tokenization.letters import ALPHABET, as_text, spelled
from hf_gpt2_port.tokenization.matching.calls import UsersTokenizer
from hf_gpt2_port.tokenization.matching.reach import Reached
from hf_gpt2_port.tokenization.merges import Merge, merges_by_rank, table_of_merges
from hf_gpt2_port.tokenization.tables import SPECIAL, Table, Token, specials, spread

END_MARK, START_MARKS = re.compile(r"</?\w+>$|[_▁]$"), "▁Ġ"
# So many tokens must carry a mark for it to be one.
FEWEST_MARKED = 4
TOKENS_TRIED, MOST_KEPT, MOST_VACANT = 32, 4, 300


@dataclass(frozen=True)
class Pieces:
    """One way to read a table of the user's."""

    table: Table
    # From a token of the table to its spelling in tokenizer.json.
    spell: Callable[[Token], str]
    is_bytes: bool = False
    # What stands for the space before a word, and what ends a word in the user's table.
    start_mark: str = ""
    end_mark: str = ""
    # Tokens that the table lacks, by their ids.
    extra: tuple[tuple[int, str], ...] = ()

    @cached_property
    def ids(self) -> dict[str, int]:
        """The id of each token. Of equal ones the first counts."""
        named = [*((n, self.spell(t)) for n, t in self.table.tokens.items() if t), *self.extra]
        return dict(reversed({token: n for n, token in sorted(named, reverse=True)}.items()))

    @cached_property
    def tokens(self) -> dict[int, str]:
        """The token of each id."""
        return {number: token for token, number in self.ids.items()}

    @property
    def size(self) -> int:
        """The number of rows that it needs."""
        return max(self.tokens) + 1

    @property
    def has_end_symbol(self) -> bool:
        """Whether one letter ends each word as a symbol of its own, which merges like any other."""
        return len(self.end_mark) == 1 and self.end_mark in self.ids

    def text(self, token: str) -> str:
        """Return the text that a token stands for."""
        if self.is_bytes:
            return as_text(token)
        text = token.replace(self.start_mark, " ") if self.start_mark else token
        return f"{text.removesuffix(self.end_mark)} " if self._ends_word(text) else text

    def merges(self, listed: list[Merge] | None) -> list[list[str]]:
        """Spell the merges of a list that join two tokens into a third, or else rebuild them."""
        ids, tokens = self.ids, self.tokens
        if listed is None:
            # A special token that comes first is no merge of later ones.
            first = min(
                n for token, n in ids.items() if len(token) == 1 or not SPECIAL.match(token)
            )
            ranked = merges_by_rank({token: n for token, n in ids.items() if n >= first})
            pairs = [parts for parts in ranked.values() if len(parts) == 2]
        else:
            pairs = [
                [tokens.get(p, "") if isinstance(p, int) else self.spell(p) for p in merge]
                for merge in dict.fromkeys(listed)
            ]
        return [[a, b] for a, b in pairs if a in ids and b in ids and a + b in ids]

    def with_tokens(self, named: dict[int, str]) -> "Pieces":
        """Add those of some tokens whose id and name are both free."""
        free = ((n, t) for n, t in named.items() if n not in self.tokens and t not in self.ids)
        return replace(self, extra=(*self.extra, *added)) if (added := tuple(free)) else self

    def _ends_word(self, text: str) -> bool:
        return bool(self.end_mark) and text.endswith(self.end_mark)


def likely_pieces(user: UsersTokenizer, reached: Reached) -> list[Pieces]:
    """List the readings of the tables that the user's encode bears out, the likeliest first."""
    tables = [*reached.tables, *_tables_of_bytes(user, reached)]
    found = _borne_out(user, tables)
    if not found or 2 * found[0].size < user.rows:
        found = _borne_out(user, [*tables, *_decoded_table(user)])
    return [_with_special_tokens(pieces, user, reached) for pieces in found]


def _borne_out(user: UsersTokenizer, tables: list[Table]) -> list[Pieces]:
    """Rank tables by how many of their tokens get their own id."""
    distinct: list[Table] = []
    for table in tables:
        if not any(table.tokens == other.tokens for other in distinct):
            distinct.append(table)
    scored = [(_share_confirmed(p, user), p) for table in distinct for p in _readings(table)]
    weighed = [(round(share, 1) * len(p.ids), p) for share, p in scored if share >= 0.3]
    weighed.sort(key=lambda each: -each[0])
    return [pieces for weight, pieces in weighed[:MOST_KEPT] if 2 * weight >= weighed[0][0]]


def _share_confirmed(pieces: Pieces, user: UsersTokenizer) -> float:
    plain = [token for token in pieces.ids if not SPECIAL.fullmatch(token)]
    texts = ((token, pieces.text(token)) for token in spread(plain, 8 * TOKENS_TRIED))
    tried = spread([each for each in texts if "\ufffd" not in each[1]], TOKENS_TRIED)
    confirmed = sum(
        any(pieces.ids[token] in (user.ids(t) or ()) for t in (text, text + text, text.strip()))
        for token, text in tried
    )
    return confirmed / max(1, len(tried))


def _readings(table: Table) -> Iterator[Pieces]:
    """Yield each thing that a table's tokens could mean."""
    if table.is_bytes:
        yield Pieces(table, _letters, is_bytes=True)
        return
    plain = table.ids.keys() - specials(table.ids)
    used = set("".join(plain))
    if "Ġ" in used and used <= ALPHABET:
        yield Pieces(table, _letters, is_bytes=True)
    if used == set(map(chr, range(256))):  # bytes, as Latin-1 spells them
        yield Pieces(
            table, lambda t: _letters(_text(t).encode("latin-1", "replace")), is_bytes=True
        )
    ends = Counter(found[0] for t in plain if (found := END_MARK.search(t)) and found.start())
    for mark in (mark for mark, count in ends.most_common(1) if count >= FEWEST_MARKED):
        # A symbol must be one letter, so we spell a longer one as a space after the word.
        if len(mark) > 1 and mark in table.ids:
            yield Pieces(table, lambda t, m=mark: _as_space(_text(t), m), end_mark=" ")  # type: ignore[misc]
        yield Pieces(table, _text, end_mark=mark)
    for mark in START_MARKS:
        if mark in plain or sum(token.startswith(mark) for token in plain) >= FEWEST_MARKED:
            yield Pieces(table, _text, start_mark=mark)
    yield Pieces(table, _text)


def _tables_of_bytes(user: UsersTokenizer, reached: Reached) -> Iterator[Table]:
    """Yield the tables of a tokenizer that computes a byte's id, and so may keep no table."""
    shifts = Counter(n - byte for byte in b"\x01#Q~q" for n in set(user.ids(chr(byte)) or ()))
    first, count = next(iter(shifts.most_common(1)), (0, 0))
    if count < 3 or first < 0 or len(user.ids("\U00010437") or ()) < 2:
        return
    for merges in [[], *reached.merges]:
        start = table_of_merges(merges[:1], first)
        text = _text(start.tokens[start.size - 1]) if start and merges else ""
        # Special tokens may stand between the bytes and the first merge.
        gaps = {0, *(n - first - 256 for n in user.ids(text) or () if n > first + 256)}
        yield from filter(None, (table_of_merges(merges, first, gap) for gap in sorted(gaps)))


def _decoded_table(user: UsersTokenizer) -> Iterator[Table]:
    """Yield the table that decoding each id gives, unless that hides parts of characters."""
    tried = [user.text([number]) for number in spread(range(user.rows), TOKENS_TRIED)]
    if 4 * len(set(tried)) < len(tried):
        return
    decoded = ((number, user.text([number])) for number in range(user.rows))
    tokens = {n: text for n, text in decoded if text and not re.search("[\ud800-\udfff]", text)}
    if tokens and len({text for text in tokens.values() if "\ufffd" in text}) <= 1:
        yield Table(tokens)


def _with_special_tokens(pieces: Pieces, user: UsersTokenizer, reached: Reached) -> Pieces:
    """Name the ids that the table lacks, by what encodes to them, decodes them or lists them."""
    around = set(user.ids("") or ()) | set(user.ids("<qzx>") or ())
    for name in [*reached.special_names, "<|endoftext|>"]:
        ids = [n for n in user.usable_ids(name) or () if n not in around]
        if len(ids) == 1 and name not in pieces.ids:
            pieces = pieces.with_tokens({ids[0]: name})
    vacant = [number for number in range(user.rows) if number not in pieces.tokens][:MOST_VACANT]
    decoded = {number: user.text([number]) or "" for number in vacant}
    repeats = Counter(decoded.values())  # such as <unk> for every id that has no token
    names = {n: t for n, t in decoded.items() if SPECIAL.fullmatch(t) and repeats[t] == 1}
    pieces = pieces.with_tokens(names)
    for table in sorted(reached.tables, key=lambda table: table.is_list):
        listed = {n: _text(token) for n, token in table.tokens.items() if n in decoded}
        if len(listed) == len(table.tokens) == len(specials(listed.values())):
            pieces = pieces.with_tokens(listed)
    return pieces


def _text(token: Token) -> str:
    return token if isinstance(token, str) else token.decode(errors="replace")


def _letters(token: Token) -> str:
    return spelled(token) if isinstance(token, bytes) else token


def _as_space(token: str, mark: str) -> str:
    return f"{token.removesuffix(mark)} " if token.endswith(mark) else token
