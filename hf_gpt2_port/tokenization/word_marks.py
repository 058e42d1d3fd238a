"""SentencePiece's rules for characters and white space, as the stages of a tokenizer.json.

Words are marked after the text has been split, or a token added later would get a mark too.
"""

import base64
from typing import Any

from tokenizers.normalizers import Precompiled

from hf_gpt2_port.model.vocabulary import any_of, replace_stage, split_stage

END_OF_TEXT, MARK = "<endoftext>", "\u2581"
# Symbols that the character map would change pass through it as these private characters.
FIRST_STAND_IN = 0x100000
Stage = dict[str, Any]


def stages(model: Any, symbols: list[str], *, by_line: bool) -> dict[str, Stage]:
    """Return the normaliser, the pre-tokenizer and the decoder for a model and its own symbols."""
    trainer, rules = model.trainer_spec, model.normalizer_spec
    is_prefix = rules.add_dummy_prefix and not trainer.treat_whitespace_as_suffix
    normalisers, splitters = _white_space(rules, is_prefix=is_prefix)
    is_unigram = trainer.model_type == trainer.UNIGRAM
    if symbols and not is_unigram:  # each part is then looked up whole
        splitters.append(split_stage(any_of(symbols), "Isolated"))
    if trainer.byte_fallback and (symbols or is_unigram):  # text must not become a byte's name
        splitters.append(split_stage(r"(?<=<0)x(?=\h\h>)", "MergedWithNext"))
    decoders = [
        replace_stage(MARK, " "),
        *[{"type": "ByteFallback"}] * trainer.byte_fallback,
        {"type": "Fuse"},
    ]
    if is_prefix:
        decoders.append(
            replace_stage(rf"(?<=\n|{END_OF_TEXT}) " if by_line else rf"(?<={END_OF_TEXT}) ", "")
        )
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    mapping = _character_map(rules.precompiled_charsmap, symbols)
    return {
        "normalizer": {"type": "Sequence", "normalizers": [*mapping, *normalisers]},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": splitters},
        "decoder": {"type": "Sequence", "decoders": decoders},
    }


def _white_space(rules: Any, *, is_prefix: bool) -> tuple[list[Stage], list[Stage]]:
    """Return the normalisers and the pre-tokenizers that tidy spaces and turn them into marks."""
    normalisers, splitters = [replace_stage(" +", " ")] * rules.remove_extra_whitespaces, []
    if is_prefix and rules.remove_extra_whitespaces:
        splitters.append(split_stage(r"\A | \z", "Removed"))
    elif is_prefix:  # Metaspace adds no mark where there is one
        normalisers.append(replace_stage(rf"\A[ {MARK}]", "  "))
    elif rules.remove_extra_whitespaces:
        normalisers.append(replace_stage(r"\A | \z", ""))
    if rules.add_dummy_prefix and not is_prefix:
        normalisers.append(replace_stage(r"(?<=[\s\S])\z", " "))
    marks = {"replacement": MARK, "prepend_scheme": "always" if is_prefix else "never"}
    return normalisers, [*splitters, {"type": "Metaspace", **marks, "split": False}]


def _character_map(table: bytes, symbols: list[str]) -> list[Stage]:
    """Apply the map to all but the user's symbols, such as a newline that would become a space."""
    if not table:
        return []
    mapped = Precompiled(table).normalize_str
    changed = sorted((s for s in symbols if mapped(s) != s), key=len, reverse=True)
    stand_ins = {symbol: chr(FIRST_STAND_IN + n) for n, symbol in enumerate(changed)}
    return [
        *(replace_stage(any_of([symbol]), other) for symbol, other in stand_ins.items()),
        replace_stage(r"\r(?=\n)", mapped("\r")),  # or the library maps the pair as one character
        {"type": "Precompiled", "precompiled_charsmap": base64.b64encode(table).decode()},
        *(replace_stage(other, symbol) for symbol, other in stand_ins.items()),
    ]
