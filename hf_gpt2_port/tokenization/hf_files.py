"""The tokenizer files of a Hugging Face folder, from 2019 on."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from hf_gpt2_port.containers.pickles import fields
from hf_gpt2_port.containers.source_files import SourceFiles
from hf_gpt2_port.errors import REPLACE_IT, CheckpointError, parsing, unsupported
from hf_gpt2_port.model.vocabulary import (
    BYTE_LEVEL,
    CHARACTERS,
    END_OF_TEXT,
    SENTENCE_PIECE,
    SPECIAL_ROLES,
    WORDS,
    Vocabulary,
    require_token_ids,
)
from hf_gpt2_port.plumbing.paths import beside
from hf_gpt2_port.tokenization.added_tokens import with_added_tokens, with_ends
from hf_gpt2_port.tokenization.byte_level import HF_NAMES, find_byte_level, with_prefix_space
from hf_gpt2_port.tokenization.classes import (
    BYTE_LEVEL_CLASSES,
    CLASSES,
    read_for_class,
    recorded_class,
    sentinels,
)
from hf_gpt2_port.tokenization.self_padding import config_without_padding, spec_without_padding

CHAT_TEMPLATES = "additional_chat_templates"


def find_pretrained(near: Path, files: SourceFiles, split_pattern: str | None) -> Vocabulary | None:
    """Read the tokenizer that transformers would load from the files beside `near`."""
    whole = beside(near, "tokenizer.json")
    vocabulary = read_tokenizer_json(whole, files) if whole else None
    vocabulary = vocabulary or find_byte_level(near, HF_NAMES, files, split_pattern)
    if vocabulary is None:
        return _find_by_class(near, files)
    is_whole = vocabulary.is_native
    config = read_settings(near, files)
    _require_stock(near.parent / "tokenizer_config.json", config, is_whole=is_whole)
    with parsing(near.parent / "tokenizer_config.json", "a valid tokenizer configuration"):
        vocabulary = _with_settings(vocabulary, near, files, config, {})
        if vocabulary.kind == BYTE_LEVEL:
            own = vocabulary.spec["pre_tokenizer"]["add_prefix_space"]
            wanted = vocabulary.options.get("add_prefix_space", own)
            vocabulary = with_prefix_space(vocabulary, wanted)
        # A tokenizer.json has its own rule for these.
        return vocabulary if is_whole else with_ends(vocabulary, config, (None, None))


def read_settings(near: Path, files: SourceFiles) -> dict[str, Any]:
    """Return tokenizer_config.json, with what older folders keep in special_tokens_map.json."""
    config, roles = (
        _side(near, name, files) for name in ("tokenizer_config.json", "special_tokens_map.json")
    )
    return roles | config if "added_tokens_decoder" in config else config | roles


def _side(near: Path, name: str, files: SourceFiles) -> dict[str, Any]:
    return files.json(path) if (path := beside(near, name)) else {}


def _find_by_class(near: Path, files: SourceFiles) -> Vocabulary | None:
    """Read a vocab.txt or a SentencePiece model, if the settings name a class that we know."""
    if not any(beside(near, kind.file) for kind in CLASSES.values()):
        return None
    config, kind = read_settings(near, files), None
    with suppress(CheckpointError):  # the weights convert without it, and it is named as unread
        kind = recorded_class(near, files, config)
    if kind is None or (path := beside(near, kind.file)) is None:
        return None
    vocabulary, config = read_for_class(kind, path, files, config), {**kind.defaults, **config}
    with parsing(near.parent / "tokenizer_config.json", "a valid tokenizer configuration"):
        vocabulary = _with_settings(vocabulary, near, files, config, sentinels(vocabulary, config))
        if vocabulary.kind == SENTENCE_PIECE:  # these classes split a text before normalising it
            added = [token | {"normalized": False} for token in vocabulary.spec["added_tokens"]]
            vocabulary = replace(vocabulary, spec={**vocabulary.spec, "added_tokens": added})
            vocabulary = vocabulary.encoding_around({t["content"]: t["id"] for t in added})
        return with_ends(vocabulary, config, kind.ends)


def _with_settings(
    vocabulary: Vocabulary,
    near: Path,
    files: SourceFiles,
    config: dict[str, Any],
    implied: dict[str, int],
) -> Vocabulary:
    config = config_without_padding(config) | _chat_templates(near, files)
    config.setdefault("model_max_length", config.get("max_len"))
    numbered = beside(near, "special_tokens.txt")
    lines = files.text(numbered).split("\n") if numbered and numbered.stat().st_size else []
    added = implied | _side(near, "added_tokens.json", files)
    vocabulary = with_added_tokens(vocabulary, config, added, lines)
    require_token_ids(near.parent / "added_tokens.json", vocabulary.ids)
    return vocabulary


def is_tokenizer_json(values: Mapping[Any, Any]) -> bool:
    """Tell whether some values have the keys of a tokenizer.json that the library wrote."""
    return values.keys() >= {"model", "added_tokens", "pre_tokenizer"}


def read_tokenizer_json(path: Path, files: SourceFiles) -> Vocabulary | None:
    """Read a tokenizer.json by itself. None if it is JSON that the library did not write."""
    data = SourceFiles(files.scratch).json_value(path)
    if not is_tokenizer_json(fields(data)):
        return None
    files.use(path)
    with parsing(path, "a tokenizer.json of the tokenizers library"):
        # Through the library, which checks it and brings older spellings up to date.
        spec = json.loads(Tokenizer.from_str(json.dumps(data)).to_str())
    padding = spec["padding"]
    spec |= {"truncation": None, "padding": None}  # left over from the last call before saving
    spec = spec_without_padding(spec)
    vocabulary = Vocabulary(_kind(spec), path.name, spec, is_native=True)
    require_token_ids(path, vocabulary.ids)
    roles = SPECIAL_ROLES[:3] if END_OF_TEXT in vocabulary.ids else ()
    options = dict.fromkeys(roles, END_OF_TEXT)
    if padding and padding["pad_token"] in vocabulary.ids:  # transformers takes these from there
        options |= {"pad_token": padding["pad_token"], "padding_side": padding["direction"].lower()}
    return replace(vocabulary, options=options)


def _require_stock(path: Path, config: dict[str, Any], *, is_whole: bool) -> None:
    """Refuse files whose rules are in a class's code, where GPT-2's would give other ids."""
    name = str(config.get("tokenizer_class") or "GPT2Tokenizer")
    if config.get("auto_map") or not (is_whole or BYTE_LEVEL_CLASSES.fullmatch(name)):
        raise unsupported(path, f"for a tokenizer of the class {name[:80]}", REPLACE_IT)


def _chat_templates(near: Path, files: SourceFiles) -> dict[str, Any]:
    paths = {path.stem: path for path in sorted(near.parent.glob(f"{CHAT_TEMPLATES}/*.jinja"))}
    if default := beside(near, "chat_template.jinja"):
        paths = {"default": default} | paths
    named = [{"name": name, "template": files.text(path)} for name, path in paths.items()]
    if list(paths) == ["default"]:
        return {"chat_template": named[0]["template"]}
    return {"chat_template": named} if named else {}


def _kind(spec: dict[str, Any]) -> str:
    model = spec["model"]
    splitter, finisher = (spec[stage] or {} for stage in ("pre_tokenizer", "post_processor"))
    if model["type"] == "WordLevel" and model["unk_token"] not in model["vocab"]:
        return WORDS
    if model["type"] != "BPE" or spec["normalizer"] or model["ignore_merges"]:
        return str(model["type"])
    adds_tokens = finisher.get("type") not in (None, "ByteLevel") and finisher.get(
        "special_tokens", True
    )
    if splitter.get("type") == "ByteLevel" and splitter["use_regex"] and not adds_tokens:
        return BYTE_LEVEL
    return "BPE" if splitter or finisher or model["merges"] else CHARACTERS
