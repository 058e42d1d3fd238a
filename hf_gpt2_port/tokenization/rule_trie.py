"""The rules of a SentencePiece character map that span several characters, such as e + accent.

The map is a darts-clone double array over UTF-8 bytes, followed by the replacements. Keys with the
same continuations share a node, so the 200,000 rules of NFKC are some 12,000 paths.
"""

import struct
from collections import defaultdict
from collections.abc import Iterable, Sequence

from hf_gpt2_port.plumbing import limits

# A node's place in the array, and whether a key ends there.
Node = tuple[int, bool]
# The characters that each position of a key may have, and the key's replacement.
Rule = tuple[tuple[str, ...], str]


class _Trie:
    """The array, walked by whole characters. It may have cycles, so the steps are counted."""

    def __init__(self, units: Sequence[int]) -> None:
        self.steps = 0
        self.edges: dict[int, list[tuple[bytes, Node]]] = defaultdict(list)
        for place, unit in enumerate(units):
            if 0 < (label := unit & 0x800000FF) < 256:
                child = (place ^ _offset(unit), bool(unit & 256))
                self.edges[place ^ label].append((bytes([label]), child))

    def children(self, place: int) -> dict[Node, str]:
        found: dict[Node, str] = defaultdict(str)
        pending = [(b"", place)]
        for start, at in pending:
            self.count(len(self.edges[at]))
            for byte, node in self.edges[at]:
                if len(spelled := start + byte) < _length(spelled[0]):
                    pending.append((spelled, node[0]))
                else:
                    found[node] += spelled.decode()
        return found

    def count(self, steps: int) -> None:
        self.steps += steps
        limits.enforce("The character map", "steps in its rules", self.steps, limits.RULE_STEPS)


def long_rules(table: bytes) -> list[Rule]:
    """List the rules whose keys have two characters or more, the shortest first."""
    (size,) = struct.unpack_from("<I", table)
    units, texts = struct.unpack_from(f"<{size // 4}I", table, 4), table[4 + size :]
    trie = _Trie(units)
    rules: list[Rule] = []
    paths: list[tuple[tuple[str, ...], int]] = [((), _offset(units[0]))]
    for key, place in paths:
        for (child, is_key), characters in trie.children(place).items():
            trie.count(len(key))
            if is_key and key:
                at = units[child] & 0x7FFFFFFF
                rules.append(((*key, characters), texts[at : texts.index(0, at)].decode()))
            if child in trie.edges:
                paths.append(((*key, characters), child))
    return rules


def longest_of(keys: Iterable[tuple[str, ...]]) -> str:
    """Return a regex that matches the longest of these keys, with their common parts merged."""
    rests: dict[str, list[tuple[str, ...]]] = defaultdict(list)
    for key in keys:
        rests[key[0]].append(key[1:])
    branches: dict[str, str] = defaultdict(str)
    for characters, tails in rests.items():
        longer = longest_of(filter(None, tails)) if any(tails) else ""
        branches[longer and f"(?:{longer}){'?' * (() in tails)}"] += characters
    return "|".join(f"[{escaped(characters)}]{rest}" for rest, characters in branches.items())


def escaped(characters: Iterable[str]) -> str:
    """Spell characters for a regex's brackets."""
    return "".join(c if c.isalnum() or c > "~" else f"\\x{ord(c):02x}" for c in sorted(characters))


def _offset(unit: int) -> int:
    return (unit >> 10) << ((unit & 512) >> 6)


def _length(first_byte: int) -> int:
    return 1 if first_byte < 0x80 else 2 if first_byte < 0xE0 else 3 if first_byte < 0xF0 else 4
