"""GPT-2's kind of tokenizer, from a table of tokens and a list of merges."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from hf_gpt2_port.containers.pickles import fields
from hf_gpt2_port.containers.source_files import SourceFiles
from hf_gpt2_port.errors import NAME_ITS_CODE, CheckpointError, MissingSettingError, damaged
from hf_gpt2_port.model.vocabulary import (
    BYTE_LEVEL,
    BYTE_STAGE,
    CHARACTERS,
    END_OF_TEXT,
    SPECIAL_ROLES,
    Vocabulary,
    added_token,
    bpe_model,
    require_token_ids,
    roles_by_name,
    split_stage,
    tokenizer_spec,
)
from hf_gpt2_port.plumbing.paths import beside
from hf_gpt2_port.tokenization.characters import character_table
from hf_gpt2_port.tokenization.dialects import in_dialect
from hf_gpt2_port.tokenization.letters import ALPHABET
from hf_gpt2_port.tokenization.split_patterns import (
    GPT2_PATTERNS,
    PATTERNS,
    ask_for_pattern,
    cut_token,
    fitting_patterns,
    named_pattern,
    splitting_by,
)
from hf_gpt2_port.tokenization.tables import as_table

OPENAI_NAMES = ("encoder.json", "vocab.bpe")
HF_NAMES = ("vocab.json", "merges.txt")
KERAS_NAMES = ("assets/tokenizer/vocabulary.json", "assets/tokenizer/merges.txt")
NAMED_PAIR = re.compile(r".+-(vocab\.json|merges\.txt)")
NO_PREFIX_SPACE = "the tokenizer splits a text as GPT-2's does, and puts no space before it"
VERSION_LINE = "#version: 0.2"


def find_byte_level(
    near: Path, names: tuple[str, str], files: SourceFiles, split_pattern: str | None
) -> Vocabulary | None:
    """Read the two files of these names beside `near`. Only half of a BPE is an error."""
    tokens, merges = (beside(near, name) for name in names)
    if tokens and merges:
        return read_byte_level(tokens, merges, files, split_pattern)
    if tokens and not _is_byte_level(fields(SourceFiles(files.scratch).json_value(tokens))):
        return None  # a table of another kind, which needs no merges
    if found := tokens or merges:
        raise CheckpointError(
            f"{found} is only half of the tokenizer: {names[bool(tokens)]} is missing. "
            "Copy it there, or pass --tokenizer or --no-tokenizer."
        )
    return None


def read_named_pair(path: Path, files: SourceFiles, split_pattern: str | None) -> Vocabulary | None:
    """Read NAME-vocab.json and NAME-merges.txt, as the tokenizers library saves them, by either."""
    name = path.name.rpartition("-")[0]
    names = f"{name}-{HF_NAMES[0]}", f"{name}-{HF_NAMES[1]}"
    found = find_byte_level(path, names, files, split_pattern)
    if found is None or found.kind == CHARACTERS:
        return found
    merged = set(map("".join, found.spec["model"]["merges"]))
    special = [token for token in found.ids if len(token) > 1 and token not in merged]
    added = [added_token(token, found.ids[token], special=True) for token in special]
    return replace(
        found,
        spec={**found.spec, "added_tokens": added},
        options={**found.options, **roles_by_name(special)},
        assumptions=() if split_pattern else (NO_PREFIX_SPACE,),
    )


def read_byte_level(
    tokens_path: Path, merges_path: Path, files: SourceFiles, split_pattern: str | None = None
) -> Vocabulary:
    """Read a table of tokens and a list of merges, and check that they are of GPT-2's kind."""
    tokens, origin = files.json(tokens_path), f"{tokens_path.name} and {merges_path.name}"
    require_token_ids(tokens_path, tokens)
    is_byte_level = _is_byte_level(tokens)
    # Only a table of characters may come with an empty file of merges.
    text = files.text(merges_path) if is_byte_level or merges_path.stat().st_size else ""
    lines = [line for line in text.split("\n") if line.strip()]
    # OpenAI's encoder skips the first line whatever it holds. Keras writes no version line.
    if lines and (lines[0].lstrip().startswith("#version") or merges_path.suffix == ".bpe"):
        del lines[0]
    merges = [line.split() for line in lines]
    if not is_byte_level:
        if not merges and (table := as_table(tokens)) and table.is_characters:
            return character_table(origin, tokens, where=tokens_path)
        raise MissingSettingError(
            f"{tokens_path} and {merges_path.name} are from a BPE that is not byte-level, and do "
            "not show how it splits a text.",
            f"Pass --tokenizer with its tokenizer.json. Or {NAME_ITS_CODE}",
        )
    _require_matching(tokens, merges, tokens_path, merges_path)
    vocabulary = byte_level_bpe(origin, tokens, merges, [END_OF_TEXT] * (END_OF_TEXT in tokens))
    if split_pattern:
        return splitting_by(vocabulary, named_pattern(split_pattern))
    if not vocabulary.is_gpt2 and (token := cut_token(vocabulary, PATTERNS["gpt2"])):
        raise ask_for_pattern(
            f"{tokens_path} has the token {token[:40]!r}, so it was not trained with the pattern "
            "by which GPT-2 splits a text.",
            fitting_patterns(vocabulary, PATTERNS),
        )
    return vocabulary


def byte_level_bpe(
    origin: str, tokens: Mapping[str, int], merges: list[list[str]], special: list[str]
) -> Vocabulary:
    """Make a tokenizer that splits texts as GPT-2's does. Some of its tokens are `special`."""
    spec = tokenizer_spec(
        bpe_model(tokens, merges, continuing_subword_prefix="", end_of_word_suffix=""),
        added_tokens=[added_token(token, tokens[token], special=True) for token in special],
        **dict.fromkeys(("pre_tokenizer", "post_processor", "decoder"), BYTE_STAGE),
    )
    roles = SPECIAL_ROLES[:3] if END_OF_TEXT in special else ()
    return Vocabulary(BYTE_LEVEL, origin, spec, dict.fromkeys(roles, END_OF_TEXT))


def as_gpt2s_kind(vocabulary: Vocabulary) -> Vocabulary:
    """Write a tokenizer as GPT-2's, which more programs read, if it has no other rule."""
    spec, model = vocabulary.spec, vocabulary.spec["model"]
    splitters = (spec["pre_tokenizer"] or {}).get("pretokenizers", [])
    bytewise = BYTE_STAGE | {"use_regex": False}
    gpt2s = (split_stage(in_dialect(p, "regex"), "Removed", invert=True) for p in GPT2_PATTERNS)
    is_plain = not (spec["normalizer"] or spec["post_processor"] or model.get("unk_token"))
    is_plain = is_plain and spec["decoder"] == BYTE_STAGE and not model.get("ignore_merges")
    if not (is_plain and model.get("merges") and splitters in ([each, bytewise] for each in gpt2s)):
        return vocabulary
    stock = byte_level_bpe(vocabulary.origin, model["vocab"], model["merges"], [])
    spec = {**stock.spec, "added_tokens": spec["added_tokens"]}
    return replace(vocabulary, kind=BYTE_LEVEL, spec=spec)


def looks_like_merges(path: Path) -> bool:
    """Tell whether a file starts as a list of merges does."""
    with path.open("rb") as file:
        return b"#version" in file.read(16)


def with_prefix_space(vocabulary: Vocabulary, wanted: bool) -> Vocabulary:
    """Set whether a space is put before every text."""
    spec = {**vocabulary.spec, "pre_tokenizer": BYTE_STAGE | {"add_prefix_space": wanted}}
    return replace(
        vocabulary, spec=spec, options={**vocabulary.options, "add_prefix_space": wanted}
    )


def merges_text(vocabulary: Vocabulary) -> str:
    """Return the contents of merges.txt."""
    lines = [VERSION_LINE, *map(" ".join, vocabulary.spec["model"]["merges"])]
    return "\n".join(lines) + "\n"


def _is_byte_level(tokens: Mapping[str, int]) -> bool:
    """Tell whether a table spells bytes as GPT-2's does, with no mark for the end of a word."""
    single = {token for token in tokens if len(token) == 1}
    has_marks = any(token + "</w>" in tokens for token in single)
    # A few characters may have been added later, as tokens of their own.
    return "Ġ" in single and (single >= ALPHABET or single <= ALPHABET) and not has_marks


def _require_matching(
    tokens: Mapping[str, int], merges: list[list[str]], tokens_path: Path, merges_path: Path
) -> None:
    last = -1
    for pair in merges:
        merged = tokens.get("".join(pair)) if len(pair) == 2 else None
        if merged is None or pair[0] not in tokens or pair[1] not in tokens:
            raise CheckpointError(
                f"{merges_path} has the line {' '.join(pair)[:60]!r}, which does not merge two "
                f"tokens of {tokens_path.name} into a third.",
                "Check that both files are whole, and from the same model.",
            )
        last = max(last, merged)
    # Ids follow the merges. If the next token could be merged too, its line has been cut off.
    following = min(((n, t) for t, n in tokens.items() if n > last and len(t) > 1), default=None)
    if following:
        token = following[1]
        if any(token[:cut] in tokens and token[cut:] in tokens for cut in range(1, len(token))):
            raise damaged(merges_path, f"it is truncated, with no merge for the token {token!r}")
