"""SentencePiece's character map, as normalisers that give exactly its result.

SentencePiece replaces the longest key at each place. The tokenizers library reads the same table,
but by graphemes and with the shortest key, so it leaves Korean decomposed and loses Vietnamese
accents. Here it is made to map single characters, and NFC joins them where SentencePiece would.
"""

import base64
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

from tokenizers.normalizers import NFC, Precompiled

from hf_gpt2_port.model.vocabulary import any_of, replace_stage
from hf_gpt2_port.plumbing import limits
from hf_gpt2_port.tokenization.rule_trie import Rule, escaped, long_rules, longest_of

Stage = dict[str, Any]
# Two of the noncharacters that Unicode keeps for such use.
END_OF_KEY, APART = "\ufdd0", "\ufdd1"
# What the map must not touch passes through it as these private characters.
FIRST_STAND_IN = 0x100000
# What can share a grapheme with the character before it.
CLINGING = r"\p{M}\p{Cf}\p{Lm}\p{Sk}\n\x{e33}\x{eb3}"


@lru_cache(maxsize=2)  # it takes a tenth of a second, and a run has one for all its checkpoints
def character_map(table: bytes, symbols: tuple[str, ...]) -> list[Stage]:
    """Apply the map to all but the user's symbols, such as a newline that would become a space."""
    if not table:
        return []
    mapped, rules = cache(Precompiled(table).normalize_str), long_rules(table)
    changed = sorted((s for s in symbols if mapped(s) != s), key=len, reverse=True)
    odd = [(longest_of([key]) + f"(?={END_OF_KEY})", text) for key, text in _odd(rules, mapped)]
    kept = [*((any_of([symbol]), symbol) for symbol in changed), *odd]
    hiding = [replace_stage(regex, chr(FIRST_STAND_IN + n)) for n, (regex, _) in enumerate(kept)]
    later = {c for characters in {each for key, _ in rules for each in key[1:]} for c in characters}
    clinging, keys = f"[{CLINGING}{escaped(later)}]", longest_of(key for key, _ in rules)
    return [
        *hiding[: len(changed)],
        replace_stage(rf"(?=[\s\S]{clinging})(?:{keys}{'|' * bool(keys)}[\s\S])\K", END_OF_KEY),
        *hiding[len(changed) :],
        replace_stage(rf"(?<=[\s\S])(?={clinging})", APART),
        {"type": "Precompiled", "precompiled_charsmap": base64.b64encode(table).decode()},
        replace_stage(APART, ""),
        *[{"type": "NFC"}] * (len(odd) < len(rules)),
        replace_stage(END_OF_KEY, ""),
        *(replace_stage(chr(FIRST_STAND_IN + n), text) for n, (_, text) in enumerate(kept)),
    ]


def _odd(rules: list[Rule], mapped: Callable[[str], str]) -> list[Rule]:
    """List the rules that need stages of their own, the longest first: all, if they are few."""
    if len(rules) > limits.ODD_RULES:  # then the map is one of Unicode's forms
        composed = NFC().normalize_str
        rules = [r for r in rules if composed("".join(mapped(each[0]) for each in r[0])) != r[1]]
    limits.enforce("The character map", "rules of its own", len(rules), limits.ODD_RULES)
    return rules[::-1]
