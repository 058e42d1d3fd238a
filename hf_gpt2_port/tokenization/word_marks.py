"""SentencePiece's rules for characters and white space, as the stages of a tokenizer.json.

Words are marked after the text has been split, or a token added later would get a mark too.
"""

import base64
import re
from typing import Any

from tokenizers.normalizers import Precompiled

END_OF_TEXT, MARK = "<endoftext>", "\u2581"
# Symbols that the character map would change pass through it as these private characters.
FIRST_STAND_IN = 0x100000
Stage = dict[str, Any]


def stages(model: Any, symbols: list[str], *, isolates_symbols: bool) -> dict[str, Stage]:
    """Return the normaliser, the pre-tokenizer and the decoder for a model and its own symbols."""
    rules, is_suffix = model.normalizer_spec, model.trainer_spec.treat_whitespace_as_suffix
    is_prefix = rules.add_dummy_prefix and not is_suffix
    normalisers = _character_map(rules.precompiled_charsmap, symbols)
    splitters: list[Stage] = []
    if rules.remove_extra_whitespaces:
        normalisers.append(_replace(" +", " "))
    if is_prefix and rules.remove_extra_whitespaces:
        splitters.append(_split(r"\A | \z", "Removed"))
    elif is_prefix:  # Metaspace adds no mark where there is one
        normalisers.append(_replace(rf"\A[ {MARK}]", "  "))
    elif rules.remove_extra_whitespaces:
        normalisers.append(_replace(r"\A | \z", ""))
    if rules.add_dummy_prefix and is_suffix:
        normalisers.append(_replace(r"(?<=[\s\S])\z", " "))
    scheme = "always" if is_prefix else "never"
    splitters.append(
        {"type": "Metaspace", "replacement": MARK, "prepend_scheme": scheme, "split": False}
    )
    if symbols and isolates_symbols:
        # Each part is then looked up whole, and text that spells a byte's name must not be found.
        splitters += (_split(r, "Isolated") for r in (_any_of(symbols), r"\A<(?=0x\h\h>\z)"))

    decoders = [
        _replace(MARK, " "),
        *[{"type": "ByteFallback"}] * model.trainer_spec.byte_fallback,
        {"type": "Fuse"},
    ]
    if is_prefix:
        after = (
            rf"\n|{END_OF_TEXT}"
            if any(p.piece == "<endofline>" for p in model.pieces)
            else END_OF_TEXT
        )
        decoders += [
            _replace(rf"(?<={after}) ", ""),
            {"type": "Strip", "content": " ", "start": 1, "stop": 0},
        ]
    elif rules.add_dummy_prefix:
        decoders.append(_replace(r" \z", ""))
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalisers},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": splitters},
        "decoder": {"type": "Sequence", "decoders": decoders},
    }


def _character_map(table: bytes, symbols: list[str]) -> list[Stage]:
    """Apply the map to all but the user's symbols, such as a newline that would become a space."""
    if not table:
        return []
    mapped = Precompiled(table).normalize_str
    changed = sorted((s for s in symbols if mapped(s) != s), key=len, reverse=True)
    stand_ins = {symbol: chr(FIRST_STAND_IN + n) for n, symbol in enumerate(changed)}
    return [
        *(_replace(_any_of([symbol]), other) for symbol, other in stand_ins.items()),
        _replace(r"\r(?=\n)", mapped("\r")),  # or the library maps the pair as one character
        {"type": "Precompiled", "precompiled_charsmap": base64.b64encode(table).decode()},
        *(_replace(other, symbol) for symbol, other in stand_ins.items()),
    ]


def _any_of(symbols: list[str]) -> str:
    return "|".join(map(re.escape, sorted(symbols, key=len, reverse=True)))


def _replace(regex: str, content: str) -> Stage:
    return {"type": "Replace", "pattern": {"Regex": regex}, "content": content}


def _split(regex: str, behaviour: str) -> Stage:
    return {"type": "Split", "pattern": {"Regex": regex}, "behavior": behaviour, "invert": False}
