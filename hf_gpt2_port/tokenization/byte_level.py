"""GPT-2's kind of tokenizer, from a table of tokens and a list of merges."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from tokenizers.pre_tokenizers import ByteLevel

from hf_gpt2_port.containers.source_files import SourceFiles
from hf_gpt2_port.errors import REPLACE_IT, CheckpointError, damaged, unsupported
from hf_gpt2_port.model.vocabulary import (
    BYTE_LEVEL,
    END_OF_TEXT,
    SPECIAL_ROLES,
    Vocabulary,
    added_token,
    bpe_model,
    require_token_ids,
    roles_by_name,
    tokenizer_spec,
)
from hf_gpt2_port.plumbing.paths import beside

OPENAI_NAMES = ("encoder.json", "vocab.bpe")
HF_NAMES = ("vocab.json", "merges.txt")
KERAS_NAMES = ("assets/tokenizer/vocabulary.json", "assets/tokenizer/merges.txt")
NAMED_PAIR = re.compile(r".+-(vocab\.json|merges\.txt)")
NO_PREFIX_SPACE = "the tokenizer splits a text as GPT-2's does, and puts no space before it"
VERSION_LINE = "#version: 0.2"
STAGE = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}


def find_byte_level(near: Path, names: tuple[str, str], files: SourceFiles) -> Vocabulary | None:
    """Read the two files of these names beside `near`. Only one of them is an error."""
    tokens, merges = (beside(near, name) for name in names)
    if tokens and merges:
        return read_byte_level(tokens, merges, files)
    if found := tokens or merges:
        raise CheckpointError(
            f"{found} is only half of the tokenizer: {names[bool(tokens)]} is missing. "
            "Copy it there, or pass --tokenizer or --no-tokenizer."
        )
    return None


def read_named_pair(path: Path, files: SourceFiles) -> Vocabulary | None:
    """Read NAME-vocab.json and NAME-merges.txt, as the tokenizers library saves them, by either."""
    name = path.name.rpartition("-")[0]
    found = find_byte_level(path, (f"{name}-{HF_NAMES[0]}", f"{name}-{HF_NAMES[1]}"), files)
    if found is None:
        return None
    merges, letters = found.spec["model"]["merges"], set(ByteLevel.alphabet())
    merged = set(map("".join, merges))
    if not letters.issuperset("".join(merged)) or any(t.endswith("</w>") for t in merged):
        raise unsupported(
            path, "from a BPE that is not byte-level, whose rules it lacks", REPLACE_IT
        )
    special = [token for token in found.ids if len(token) > 1 and token not in merged]
    vocabulary = byte_level_bpe(found.origin, found.ids, merges, special)
    options = {**vocabulary.options, **roles_by_name(special)}
    return replace(vocabulary, options=options, assumptions=(NO_PREFIX_SPACE,))


def read_byte_level(tokens_path: Path, merges_path: Path, files: SourceFiles) -> Vocabulary:
    """Read a table of tokens and a list of merges, and check that they belong together."""
    tokens = files.json(tokens_path)
    require_token_ids(tokens_path, tokens)
    lines = [line for line in files.text(merges_path).split("\n") if line.strip()]
    # OpenAI's encoder skips the first line whatever it holds. Keras writes no version line.
    if lines and (lines[0].lstrip().startswith("#version") or merges_path.suffix == ".bpe"):
        del lines[0]
    merges = [line.split() for line in lines]
    _require_matching(tokens, merges, tokens_path, merges_path)
    origin = f"{tokens_path.name} and {merges_path.name}"
    return byte_level_bpe(origin, tokens, merges, [END_OF_TEXT] if END_OF_TEXT in tokens else [])


def byte_level_bpe(
    origin: str, tokens: Mapping[str, int], merges: list[list[str]], special: list[str]
) -> Vocabulary:
    """Make a tokenizer that splits texts as GPT-2's does. Some of its tokens are `special`."""
    spec = tokenizer_spec(
        bpe_model(tokens, merges, continuing_subword_prefix="", end_of_word_suffix=""),
        added_tokens=[added_token(token, tokens[token], special=True) for token in special],
        **dict.fromkeys(("pre_tokenizer", "post_processor", "decoder"), STAGE),
    )
    roles = SPECIAL_ROLES[:3] if END_OF_TEXT in special else ()
    return Vocabulary(BYTE_LEVEL, origin, spec, dict.fromkeys(roles, END_OF_TEXT))


def looks_like_merges(path: Path) -> bool:
    """Tell whether a file starts as a list of merges does."""
    with path.open("rb") as file:
        return b"#version" in file.read(16)


def with_prefix_space(vocabulary: Vocabulary, wanted: bool) -> Vocabulary:
    """Set whether a space is put before every text."""
    spec = {**vocabulary.spec, "pre_tokenizer": STAGE | {"add_prefix_space": wanted}}
    return replace(
        vocabulary, spec=spec, options={**vocabulary.options, "add_prefix_space": wanted}
    )


def merges_text(vocabulary: Vocabulary) -> str:
    """Return the contents of merges.txt."""
    lines = [VERSION_LINE, *map(" ".join, vocabulary.spec["model"]["merges"])]
    return "\n".join(lines) + "\n"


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
