"""WordPiece, from a vocab.txt with one token on each line."""

import sys
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from hf_gpt2_port.containers.source_files import SourceFiles
from hf_gpt2_port.errors import REPLACE_IT, CheckpointError
from hf_gpt2_port.model.vocabulary import (
    WORD_PIECE,
    Vocabulary,
    added_token,
    require_token_ids,
    split_stage,
    tokenizer_spec,
)

ROLES = {f"{name.lower()}_token": f"[{name}]" for name in ("UNK", "SEP", "PAD", "CLS", "MASK")}
LONGEST_WORD = 100
CHINESE_SHARE = 0.1
GPT2_CHINESE = "as in GPT2-Chinese, each digit is a token and a text is put in lower case"
AS_IN_BERT = "a text is split as in BERT, and {}"
NO_ENDS = (
    "with no [CLS] or [SEP] around it; a tokenizer_config.json beside the vocabulary changes that"
)


def read_bare_word_piece(path: Path, files: SourceFiles) -> Vocabulary:
    """Read a vocabulary that has no settings, by the rules that its tokens suggest."""
    ids = _ids(path, files, ROLES["unk_token"])
    has_capitals = any(t != t.lower() for t in ids if not t.startswith(("[", "<")))
    is_cased = has_capitals and not is_chinese(ids)
    vocabulary = _word_piece(path, ids, {"do_lower_case": not is_cased}, ROLES)
    rule = AS_IN_BERT.format("keeps its capitals" if is_cased else "is put in lower case")
    if is_chinese(ids):
        vocabulary, rule = _isolating_digits(vocabulary), GPT2_CHINESE
    return replace(vocabulary, assumptions=(f"{rule}, {NO_ENDS}",))


def is_chinese(tokens: Collection[str]) -> bool:
    """Tell whether many of the tokens are Chinese."""
    return sum("\u4e00" <= token <= "\u9fff" for token in tokens) >= CHINESE_SHARE * len(tokens)


def read_word_piece(path: Path, files: SourceFiles, config: Mapping[str, Any]) -> Vocabulary:
    """Read a vocabulary as BertTokenizer does with these settings, before it adds any token."""
    unknown = config.get("unk_token") or ROLES["unk_token"]
    unknown = str(unknown.get("content") if isinstance(unknown, dict) else unknown)
    return _word_piece(path, _ids(path, files, unknown), config, ROLES | {"unk_token": unknown})


def _isolating_digits(vocabulary: Vocabulary) -> Vocabulary:
    digits = "".join(filter(str.isdigit, map(chr, range(sys.maxunicode))))
    steps = [vocabulary.spec["pre_tokenizer"], split_stage(f"[{digits}]", "Isolated")]
    spec = {**vocabulary.spec, "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps}}
    return replace(vocabulary, spec=spec)


def _ids(path: Path, files: SourceFiles, unknown: str) -> dict[str, int]:
    # splitlines() would also split at U+2028, which is a token. Of two equal lines the last counts.
    lines = files.text(path).split("\n")
    if unknown not in lines:  # an editor has padded them
        lines = [line.strip(" \t") for line in lines]
    ids = {token: number for number, token in enumerate(lines) if token.strip(" \t")}
    if unknown not in ids:
        raise CheckpointError(
            f"{path} has no line that is just {unknown}, so it is no whole WordPiece vocabulary.",
            REPLACE_IT,
        )
    require_token_ids(path, ids)
    return ids


def _word_piece(
    path: Path, ids: dict[str, int], config: Mapping[str, Any], roles: Mapping[str, str]
) -> Vocabulary:
    switches = {"do_lower_case": True, "tokenize_chinese_chars": True, "strip_accents": None}
    lowers, isolates, strips = (config.get(key, usual) for key, usual in switches.items())
    if not all(isinstance(each, bool | None) for each in (lowers, isolates, strips)):
        raise CheckpointError(
            f"In the settings of {path}, one of {', '.join(switches)} is not true or false.",
            "Correct it.",
        )
    roles = {role: token for role, token in roles.items() if token in ids}
    spec = tokenizer_spec(
        {
            "type": "WordPiece",
            "unk_token": roles["unk_token"],
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": LONGEST_WORD,
            "vocab": ids,
        },
        added_tokens=[
            added_token(token, ids[token], special=True) for token in dict.fromkeys(roles.values())
        ],
        normalizer={
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": bool(isolates),
            "strip_accents": strips,
            "lowercase": bool(lowers),
        },
        pre_tokenizer={"type": "BertPreTokenizer"},
        decoder={"type": "WordPiece", "prefix": "##", "cleanup": True},
    )
    return Vocabulary(WORD_PIECE, path.name, spec, roles)
