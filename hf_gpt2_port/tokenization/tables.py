"""Recognise a table of tokens by its shape: a list, or a map in either direction."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any

from hf_gpt2_port.containers.contents import Opaque
from hf_gpt2_port.containers.pickles import Unordered
from hf_gpt2_port.model.vocabulary import CHARACTERS, Vocabulary, is_rounded_up
from hf_gpt2_port.tokenization.letters import spelled

Token = str | bytes
SPECIAL = re.compile(r"(?!.*</w>)<.+>|\[.+\]|⦃\w+⦄|_*(PAD|UNK|BOS|EOS|SOS)_*")
# How many rows people add for tokens that their table lacks.
FEW_ROWS = 8
FEWEST_TOKENS, LONGEST_MEAN_TOKEN = 16, 20


@dataclass(frozen=True)
class Table:
    """Tokens by their ids. They are all text, or all bytes."""

    tokens: Mapping[int, Token]
    origin: str = ""  # a file's name and a key in it, never a path
    # A list does not state its ids, so it may stand after some special tokens.
    is_list: bool = False

    @cached_property
    def size(self) -> int:
        """The number of rows that it needs."""
        return max(self.tokens) + 1

    @cached_property
    def is_bytes(self) -> bool:
        """Whether its tokens are byte strings."""
        return isinstance(next(iter(self.tokens.values())), bytes)

    @cached_property
    def ids(self) -> dict[str, int]:
        """The id of each token, spelled as in a tokenizer.json. Of equal ones the first counts."""
        ordered = sorted(self.tokens.items(), reverse=True)
        ids = {t if isinstance(t, str) else spelled(t): n for n, t in ordered if t}
        return dict(reversed(ids.items()))

    @cached_property
    def is_characters(self) -> bool:
        """Whether it can only mean one id for each character, and some special tokens."""
        plain = {token for token in self.ids if not SPECIAL.fullmatch(token)}
        if self.is_bytes or not plain or len(self.ids) < sum(map(bool, self.tokens.values())):
            return False
        has_mark_for_space = " " not in plain and plain & {"Ġ", "▁"}
        could_be_bytes = plain == set(map(chr, range(256)))
        return all(len(token) == 1 for token in plain) and not (
            has_mark_for_space or could_be_bytes
        )

    @property
    def is_sizeable(self) -> bool:
        """Whether it is too large and too dense to be some settings, or a word."""
        return len(self.tokens) >= max(FEWEST_TOKENS, self.size // 2)

    def fits(self, rows: int) -> bool:
        """Tell whether its size suggests that it is the table of a model with so many rows."""
        if self.size > rows or 2 * len(self.tokens) < self.size:
            return False
        if sum(map(len, self.tokens.values())) > LONGEST_MEAN_TOKEN * len(self.tokens):
            return False
        if self.size == rows or self.is_list or not self.is_sizeable:
            return self.size == rows
        is_large = self.is_characters or 2 * self.size > rows
        return rows - self.size <= FEW_ROWS or (is_large and is_rounded_up(self.size, rows))

    def agrees_with(self, other: "Vocabulary | Table") -> bool:
        """Tell whether it could be the table of another tokenizer, however that spells tokens."""
        is_plain = other.is_characters if isinstance(other, Table) else other.kind == CHARACTERS
        if is_plain and self.is_characters:
            return all(
                other.ids.get(token) == n for token, n in self.ids.items() if len(token) == 1
            )
        # These tokens are spelled alike everywhere. If few are common, one table is in hex or so.
        words = [token for token in self.ids if token.isascii() and token.isalnum()]
        common = [token for token in words if token in other.ids]
        if 2 * len(common) < len(words):
            return not (is_plain or self.is_characters)
        return all(other.ids[token] == self.ids[token] for token in common)


def as_table(value: Any, origin: str = "") -> Table | None:
    """Return the table that a value is, if it has the shape of one."""
    if isinstance(value, str):
        is_distinct = 1 < len(value) < 2**16 and len(set(value)) == len(value)
        # A short one may be any word, such as "cuda".
        is_table = is_distinct and (len(value) >= FEWEST_TOKENS or list(value) == sorted(value))
        return _table(enumerate(value), origin, is_list=True) if is_table else None
    if isinstance(value, Mapping):
        by_id = ((_key_as_id(key), token) for key, token in value.items())
        return _table(((n, t) for t, n in value.items()), origin) or _table(by_id, origin)
    if not isinstance(value, list | tuple) or isinstance(value, Unordered):
        return None
    if all(isinstance(each, list | tuple) and len(each) == 2 for each in value):
        texts = [pair for pair in value if not isinstance(pair[0], list | tuple)]
        pairs = [(b, a) if type(b) is int else (a, b) for a, b in texts]
        return _table(pairs, origin) if len(texts) == len(value) else None
    return _table(enumerate(value), origin, is_list=True)


def as_token(value: Any) -> Token | None:
    """Return the token that a value is: text, bytes, or bytes as a list of numbers."""
    match value:
        case str() | bytes():
            return value
        case Opaque(name="_codecs.encode", args=[str(text), "latin1"]):  # in pickle's protocol 2
            return text.encode("latin-1", "replace")
        case [_, *_] if all(type(number) is int and 0 <= number < 256 for number in value):
            return bytes(value)
    return None


def specials(tokens: Iterable[str]) -> list[str]:
    """List the tokens that are spelled like special ones, such as <pad>."""
    return list(filter(SPECIAL.fullmatch, tokens))


def spread(values: Collection[Any], count: int) -> list[Any]:
    """Take about this many values, evenly from all of them."""
    return list(islice(values, 0, None, max(1, len(values) // count)))


def _table(pairs: Iterable[tuple[Any, Any]], origin: str, *, is_list: bool = False) -> Table | None:
    tokens: dict[int, Token] = {}
    for number, value in pairs:
        token = as_token(value)
        if token is None or type(number) is not int or number < 0 or number in tokens:
            return None
        tokens[number] = token
    if len(set(tokens.values())) <= len(tokens) // 2:
        return None
    try:
        encoded = {n: t.encode() if isinstance(t, str) else t for n, t in tokens.items()}
    except UnicodeEncodeError:
        return None
    # Among bytes, the special tokens are often text.
    is_bytes = any(isinstance(token, bytes) for token in tokens.values())
    return Table(encoded if is_bytes else tokens, origin, is_list)


def _key_as_id(key: Any) -> Any:
    """Undo what JSON does to a number that is a key."""
    return int(key) if isinstance(key, str) and key.isdecimal() and len(key) < 10 else key
