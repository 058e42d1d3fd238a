"""Write tokenizer files that AutoTokenizer loads alike in transformers 4 and 5."""

import json
from pathlib import Path
from typing import Any

from hf_gpt2_port.model.checkpoint import Sizes
from hf_gpt2_port.model.vocabulary import (
    BYTE_LEVEL,
    NEVER_CHOSEN,
    SPECIAL_ROLES,
    Vocabulary,
    placeholder,
)
from hf_gpt2_port.plumbing.paths import write_json
from hf_gpt2_port.tokenization.byte_level import HF_NAMES, merges_text


def write_tokenizer(vocabulary: Vocabulary | None, folder: Path, sizes: Sizes) -> None:
    """Write the tokenizer's files or, with no vocabulary, one that makes AutoTokenizer raise.

    Otherwise it would invent an empty tokenizer.
    """
    config: dict[str, Any] = {
        # Left to itself, transformers picks GPT2Tokenizer, which replaces the pre-tokenizer.
        "tokenizer_class": "PreTrainedTokenizerFast",
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],  # GPT-2 would add in token types
    }
    if vocabulary:
        spec = as_long_as(vocabulary, sizes.vocab_size)
        write_json(folder / "tokenizer.json", spec)
        config |= dict.fromkeys(SPECIAL_ROLES) | dict(vocabulary.options)
        if vocabulary.kind == BYTE_LEVEL:
            config["tokenizer_class"] = "GPT2Tokenizer"
            write_byte_level(vocabulary, folder, HF_NAMES, spec["model"]["vocab"])
    context = sizes.n_positions
    config["model_max_length"] = min(context, config.get("model_max_length", context))
    write_json(folder / "tokenizer_config.json", config, indent=2)


def write_byte_level(
    vocabulary: Vocabulary, folder: Path, names: tuple[str, str], ids: dict[str, int]
) -> None:
    """Write the table of tokens and the list of merges, under these two names."""
    # Escaped, because OpenAI's encoder opens this file in the platform's encoding.
    (folder / names[0]).write_text(json.dumps(ids), encoding="utf-8")
    (folder / names[1]).write_text(merges_text(vocabulary), encoding="utf-8", newline="\n")


def as_long_as(vocabulary: Vocabulary, rows: int) -> dict[str, Any]:
    """Return tokenizer.json's contents with a token for each row. No text gives a placeholder."""
    model = vocabulary.spec["model"]
    known = {number: token for token, number in vocabulary.ids.items()}
    tokens = [known[row] if row in known else placeholder(row) for row in range(rows)]
    entries: Any = {token: row for row, token in enumerate(tokens)}
    if isinstance(model["vocab"], list):
        scores = dict(model["vocab"])
        entries = [[token, scores.get(token, NEVER_CHOSEN)] for token in tokens]
    return {**vocabulary.spec, "model": model | {"vocab": entries}}
