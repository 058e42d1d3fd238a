"""A byte-level BPE as people write it for themselves, with made-up merges."""

import re
import string
from itertools import pairwise
from random import Random

WORD = re.compile(r" ?[^\W\d]+| ?\d+| ?[^\s\w]+|\s+")
LONGEST_TOKEN = 12


class Bpe:
    """Merges the pair with the lowest rank, again and again, in plain Python."""

    def __init__(self, merges: int) -> None:
        self.tokens = [bytes([byte]) for byte in range(256)]
        self.merges: dict[tuple[int, int], int] = {}
        random, known, parts = Random(0), set(self.tokens), [*string.ascii_lowercase.encode()]
        while len(self.merges) < merges:
            left, right = random.choice(parts), random.choice(parts[:200])
            token = self.tokens[left] + self.tokens[right]
            if token not in known and len(token) <= LONGEST_TOKEN:
                parts.append(len(self.tokens))
                self.merges[left, right] = len(self.tokens)
                self.tokens.append(token)
                known.add(token)

    def encode(self, text: str) -> list[int]:
        """Return the ids of a text."""
        return [number for word in WORD.findall(text) for number in self._merged([*word.encode()])]

    def decode(self, ids: list[int]) -> str:
        """Return the text of some ids."""
        return b"".join(self.tokens[number] for number in ids).decode(errors="replace")

    def _merged(self, ids: list[int]) -> list[int]:
        while found := [
            (self.merges[p], n) for n, p in enumerate(pairwise(ids)) if p in self.merges
        ]:
            number, place = min(found)
            ids[place : place + 2] = [number]
        return ids
