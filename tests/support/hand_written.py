"""Tokenizers as people write them, put together from the choices that they differ in."""

import re
from collections import Counter
from dataclasses import dataclass
from itertools import pairwise

import regex

from hf_gpt2_port.tokenization.split_patterns import PATTERNS
from tests.support.tokenizers import CORPUS

TRAINING_TEXT = "".join(CORPUS[:4]) * 2 + "aaaa  aaa, it's IT'S 20 2024!! a_b " * 3
SPLITS = {
    "none": lambda text: [text],
    "spaces": lambda text: text.split(),
    "gpt2": lambda text: regex.findall(PATTERNS["gpt2"], text),
    "gpt4": lambda text: regex.findall(PATTERNS["gpt4"], text),
    "words": lambda text: re.findall(r"\w+|[^\w\s]", text),
    "all": lambda text: re.findall(r"[A-Za-z]+|\d|\s+|.", text, re.DOTALL),
    "re.split": lambda text: [p.strip() for p in re.split(r"([,.!]|--|\s)", text) if p.strip()],
    "replace": lambda text: text.replace(".", " . ").replace("'", "").replace(",", " ").split(),
}
SYMBOLS = {
    "bytes": lambda word: [bytes([byte]) for byte in word.encode()],
    "letters": list,
    "words": lambda word: [word],
    "</w>": lambda word: [*word, "</w>"],
    "suffix": lambda word: [*word[:-1], word[-1] + "</w>"],
    "_": lambda word: [*word, "_"],
    "▁": lambda word: ["▁", *word],
}
SPECIAL = ["<pad>", "<unk>", "<bos>", "<eos>"]


@dataclass
class HandWritten:
    symbols: str = "letters"
    split: str = "none"
    merges: int = 0
    order: str = "rank"  # or "training", "leftmost", "rightmost"
    unknown: str = "raise"  # or "token", "drop"
    is_lower: bool = False
    has_ends: bool = False
    finds_special: bool = False
    is_special_first: bool = True
    hides_special: bool = False

    def __post_init__(self):
        words = [SYMBOLS[self.symbols](word) for word in self._words(TRAINING_TEXT)]
        every_byte = [bytes([byte]) for byte in range(256)]
        tokens = every_byte if self.symbols == "bytes" else sorted({s for w in words for s in w})
        self.ranks = {}
        for rank in range(self.merges):
            for pair, _ in Counter(p for word in words for p in pairwise(word)).most_common(1):
                self.ranks[pair] = rank
                words = [merged(word, pair) for word in words]
                tokens.append(pair[0] + pair[1])
        tokens = SPECIAL + tokens if self.is_special_first else tokens + SPECIAL
        self.itos = list(dict.fromkeys(tokens))
        self.stoi = {token: number for number, token in enumerate(self.itos)}

    def __len__(self):
        return len(self.itos)

    def encode(self, text):
        tokens = []
        for part in re.split("(<eos>)", text) if self.finds_special else [text]:
            if self.finds_special and part == "<eos>":
                tokens.append(part)
            else:
                tokens += [token for word in self._words(part) for token in self._pieces(word)]
        if self.unknown == "drop":
            tokens = [token for token in tokens if token in self.stoi]
        if self.unknown == "token":
            tokens = [token if token in self.stoi else "<unk>" for token in tokens]
        return [self.stoi[t] for t in (["<bos>", *tokens, "<eos>"] if self.has_ends else tokens)]

    def decode(self, ids):
        tokens = [self.itos[number] for number in ids]
        tokens = [token for token in tokens if not (self.hides_special and token in SPECIAL)]
        if self.symbols == "bytes":
            whole = b"".join(t if isinstance(t, bytes) else t.encode() for t in tokens)
            return whole.decode(errors="replace")
        if self.symbols in ("words", "letters"):
            return (" " if self.symbols == "words" else "").join(tokens)
        return "".join(tokens).replace(self.symbols.replace("suffix", "</w>"), " ").strip()

    def _words(self, text):
        return [w for w in SPLITS[self.split](text.lower() if self.is_lower else text) if w]

    def _pieces(self, word):
        parts = SYMBOLS[self.symbols](word)
        if self.order == "training":
            for pair in self.ranks:
                parts = merged(parts, pair)
            return parts
        while known := [pair for pair in pairwise(parts) if pair in self.ranks]:
            pair = known[0] if self.order == "leftmost" else min(known, key=self.ranks.get)
            if self.order == "rightmost":
                at = max(n for n, each in enumerate(pairwise(parts)) if each == pair)
                parts[at : at + 2] = [pair[0] + pair[1]]
            else:
                parts = merged(parts, pair)
        return parts


def merged(parts, pair):
    result = []
    for part in parts:
        if result and (result[-1], part) == pair:
            result[-1] += part
        else:
            result.append(part)
    return result
