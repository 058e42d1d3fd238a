"""The tokenizer files of a Hugging Face folder, from 2019 on, with their added tokens."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from hf_gpt2_port.errors import damaged, parsing
from hf_gpt2_port.files import SourceFiles
from hf_gpt2_port.paths import beside
from hf_gpt2_port.tokenization.byte_level import HF_NAMES, find_byte_level, with_prefix_space
from hf_gpt2_port.tokenization.vocabulary import (
    BYTE_LEVEL,
    CHARACTERS,
    END_OF_TEXT,
    SPECIAL_ROLES,
    Vocabulary,
    added_token,
    require_token_ids,
)

ROLES = (*SPECIAL_ROLES, "sep_token", "cls_token", "mask_token")
FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
CARRIED = {
    "add_prefix_space": bool,
    "chat_template": str,
    "model_max_length": int,
    "padding_side": str,
    "truncation_side": str,
}


def find_pretrained(near: Path, files: SourceFiles) -> Vocabulary | None:
    def side(name: str) -> dict[str, Any]:
        return files.json(path) if (path := beside(near, name)) else {}

    whole = beside(near, "tokenizer.json")
    vocabulary = (
        read_tokenizer_json(whole, files) if whole else find_byte_level(near, HF_NAMES, files)
    )
    if vocabulary is None:
        return None
    config = side("special_tokens_map.json")
    config = side("tokenizer_config.json") | config
    if template := beside(near, "chat_template.jinja"):
        config["chat_template"] = files.text(template)
    numbered = beside(near, "special_tokens.txt")
    lines = files.text(numbered).split("\n") if numbered and numbered.stat().st_size else []
    with parsing(near.parent / "tokenizer_config.json", "a valid tokenizer configuration"):
        vocabulary = _with_added_tokens(vocabulary, config, side("added_tokens.json"), lines)
        require_token_ids(near.parent / "added_tokens.json", vocabulary.ids)
        return _with_prefixes(vocabulary, wants_bos=not whole and bool(config.get("add_bos_token")))


def read_tokenizer_json(path: Path, files: SourceFiles) -> Vocabulary:
    with parsing(path, "a tokenizer.json of the tokenizers library"):
        # Through the library, which checks it and brings older spellings up to date.
        spec = json.loads(Tokenizer.from_str(json.dumps(files.json(path))).to_str())
    spec |= {"truncation": None, "padding": None}  # left over from the last call before saving
    vocabulary = Vocabulary(_kind(spec), path.name, spec)
    require_token_ids(path, vocabulary.ids)
    roles = SPECIAL_ROLES[:3] if END_OF_TEXT in vocabulary.ids else ()
    return replace(vocabulary, options=dict.fromkeys(roles, END_OF_TEXT))


def _kind(spec: dict[str, Any]) -> str:
    model = spec["model"]
    splitter, finisher = (spec[stage] or {} for stage in ("pre_tokenizer", "post_processor"))
    if model["type"] != "BPE" or spec["normalizer"] or model["ignore_merges"]:
        return str(model["type"])
    adds_tokens = finisher.get("type") not in (None, "ByteLevel") and finisher.get(
        "special_tokens", True
    )
    if splitter.get("type") == "ByteLevel" and splitter["use_regex"] and not adds_tokens:
        return BYTE_LEVEL
    return "BPE" if splitter or finisher or model["merges"] else CHARACTERS


def _with_added_tokens(
    vocabulary: Vocabulary, config: dict[str, Any], numbered: dict[str, Any], lines: list[str]
) -> Vocabulary:
    ids = dict(vocabulary.ids)
    added = {token["content"]: token for token in vocabulary.spec["added_tokens"]}

    def add(content: str, number: int | None = None, **flags: bool) -> None:
        number = ids.get(content, max(ids.values()) + 1) if number is None else number
        if ids.setdefault(content, number) != number:
            raise damaged(vocabulary.origin, f"{content!r} has two ids in the tokenizer's files")
        added[content] = added.get(content, added_token(content, number)) | flags

    for content, number in numbered.items():
        add(content, number)
    for number, token in (config.get("added_tokens_decoder") or {}).items():
        add(token["content"], int(number), **{f: bool(token[f]) for f in FLAGS if f in token})
    options = {
        **vocabulary.options,
        **{role: _text(config[role]) for role in ROLES if role in config},
    }
    extra = config.get("additional_special_tokens") or config.get("extra_special_tokens") or []
    extra = [_text(token) for token in (extra.values() if isinstance(extra, dict) else extra)]
    for content in filter(None, (*lines, *options.values(), *extra)):
        add(content, special=True)

    options |= {key: config[key] for key, kind in CARRIED.items() if type(config.get(key)) is kind}
    if options.get("model_max_length", 1) < 1:
        del options["model_max_length"]
    if extra := list(filter(None, extra)):
        options["additional_special_tokens"] = extra
    # The library numbers added tokens afresh unless the model has them too.
    spec = {**vocabulary.spec, "added_tokens": sorted(added.values(), key=lambda t: t["id"])}
    if isinstance(spec["model"]["vocab"], dict):
        spec["model"] = spec["model"] | {"vocab": ids}
    return replace(vocabulary, spec=spec, options=options)


def _with_prefixes(vocabulary: Vocabulary, *, wants_bos: bool) -> Vocabulary:
    if vocabulary.kind != BYTE_LEVEL:
        return vocabulary
    own = vocabulary.spec["pre_tokenizer"]["add_prefix_space"]
    vocabulary = with_prefix_space(vocabulary, vocabulary.options.get("add_prefix_space", own))
    if not wants_bos:
        return vocabulary
    spec, bos = dict(vocabulary.spec), vocabulary.options["bos_token"]
    start, first, second = (
        {kind: {"id": name, "type_id": 0}}
        for kind, name in (("SpecialToken", bos), ("Sequence", "A"), ("Sequence", "B"))
    )
    spec["post_processor"] = {
        "type": "TemplateProcessing",
        "single": [start, first],
        "pair": [start, first, start, second],
        "special_tokens": {bos: {"id": bos, "ids": [vocabulary.ids[bos]], "tokens": [bos]}},
    }
    return replace(vocabulary, kind="BPE", spec=spec)


def _text(token: Any) -> str | None:
    content = token["content"] if isinstance(token, dict) else token
    if content is not None and not isinstance(content, str):
        raise ValueError("a special token is not a string")
    return content or None
