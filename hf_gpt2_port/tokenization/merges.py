"""Recognise a BPE's list of merges by its shape, or rebuild it from the order of the ids."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from hf_gpt2_port.plumbing import limits
from hf_gpt2_port.tokenization.tables import Table, Token, as_token

# The two tokens that are joined, by their ids or by themselves.
Merge = tuple[int | Token, int | Token]


def as_merges(value: Any) -> list[Merge] | None:
    """Return the merges that a value lists, in their order, if it has the shape of such a list."""
    if not isinstance(value, Mapping):
        return _merges(value) if isinstance(value, list | tuple) else None
    if merges := _merges(list(value)):  # a pair, and its rank or the id that it makes
        ranks = list(value.values())
        is_ranked = all(type(rank) is int for rank in ranks)
        return [m for _, m in sorted(zip(ranks, merges, strict=True))] if is_ranked else merges
    return _merges(list(value.values()))


def table_of_merges(merges: Sequence[Merge], first_byte: int = 0, gap: int = 0) -> Table | None:
    """Make the table of all bytes and then each merge's result, with `gap` free ids between."""
    tokens = {first_byte + byte: bytes([byte]) for byte in range(256)}
    for number, pair in enumerate(merges, first_byte + 256 + gap):
        left, right = (tokens.get(part) if isinstance(part, int) else part for part in pair)
        if not (isinstance(left, bytes) and isinstance(right, bytes)):
            return None
        if len(left) + len(right) > limits.MERGED_BYTES:  # each merge can double the length
            return None
        tokens[number] = left + right
    return Table(tokens)


def merges_by_rank(ids: Mapping[str, int]) -> dict[str, list[str]]:
    """Return each longer token with the parts that it is last merged from, by the order of ids.

    A token that merging cannot reach has more than two.
    """
    return {t: _last_merge(t, ids) for t in sorted(ids, key=ids.__getitem__) if len(t) > 1}


def _last_merge(token: str, ranks: Mapping[str, int]) -> list[str]:
    """Merge a token's letters, lowest rank first, until two parts are left or none will merge."""
    parts = list(token)
    while len(parts) > 2:
        rank, at = min(
            (ranks.get(a + b, math.inf), n) for n, (a, b) in enumerate(itertools.pairwise(parts))
        )
        if rank == math.inf:
            break
        parts[at : at + 2] = [parts[at] + parts[at + 1]]
    return parts


def _merges(rows: Sequence[Any]) -> list[Merge] | None:
    merges = list(itertools.takewhile(bool, map(_merge, rows)))
    is_whole = merges and len(merges) == len(rows) and len({type(m[0]) for m in merges if m}) == 1
    return [merge for merge in merges if merge] if is_whole else None


def _merge(row: Any) -> Merge | None:
    match row:
        case [[int() | str() | bytes() as left, right], int() | str() | bytes()]:  # and its result
            return _merge((left, right))
        case [int(left), int(right)] | [int(left), int(right), int()]:
            return left, right
        case [left, right] | [left, right, _]:
            first, second = as_token(left), as_token(right)
            return (first, second) if first and second and type(first) is type(second) else None
        case str() if row.count(" ") == 1:
            return _merge(row.split(" "))
    return None
