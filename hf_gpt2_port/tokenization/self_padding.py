"""A tokenizer that pads every text as the book's classifier saw it in training.

That classifier reads the last position of a text padded with <|endoftext|> to one length. Padding
that is stored in tokenizer.json is ignored by transformers, so the normaliser appends more of that
token than the context holds. Truncating then gives exactly the trained length, and a call that does
not truncate runs past the context and raises.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from hf_gpt2_port.model.vocabulary import (
    END_OF_TEXT,
    IMPOSSIBLE_TOKEN,
    Vocabulary,
    added_token,
    replace_stage,
)

# transformers reads the last position that is not the pad token, and Trainer takes that from the
# tokenizer. So IMPOSSIBLE_TOKEN becomes the pad token, under a name that is not also a letter.
PAD_TOKEN = "<|never_occurs|>"
OPTIONS = {
    "pad_token": PAD_TOKEN,
    "padding_side": "right",
    "truncation_side": "right",
    "split_special_tokens": False,
    "model_input_names": ["input_ids"],
}


def padding_itself(vocabulary: Vocabulary, length: int, context: int) -> Vocabulary:
    """Return the tokenizer that gives `length` ids for any text, when it is told to truncate."""
    spec = _renamed(vocabulary.spec, IMPOSSIBLE_TOKEN, PAD_TOKEN)
    # Only tokens that are matched after normalising leave the text in one piece until then. Their
    # own spellings pass through the normaliser too, and must come out as they are.
    added = [token | {"normalized": True} for token in spec["added_tokens"]]
    exempt = "".join(rf"(?<!\A{re.escape(token['content'])})" for token in added)
    pad = added_token(PAD_TOKEN, vocabulary.ids[IMPOSSIBLE_TOKEN], special=True)
    spec["added_tokens"] = [pad, *added]
    spec["normalizer"] = replace_stage(rf"{exempt}\z", END_OF_TEXT * (context + 1))
    options = {**vocabulary.options, **OPTIONS, "model_max_length": length}
    return replace(vocabulary, kind="BPE", spec=spec, options=options)


def padded_ids(vocabulary: Vocabulary, ids: list[int], length: int) -> list[int]:
    """Pad or cut a text's ids as the book does."""
    return (ids + [vocabulary.ids[END_OF_TEXT]] * length)[:length]


def spec_without_padding(spec: dict[str, Any]) -> dict[str, Any]:
    """Undo `padding_itself` in the contents of a tokenizer.json, if it was done."""
    added = [token for token in spec["added_tokens"] if token["content"] != PAD_TOKEN]
    if added == spec["added_tokens"]:
        return spec
    return _renamed(spec, PAD_TOKEN, IMPOSSIBLE_TOKEN) | {"added_tokens": added, "normalizer": None}


def config_without_padding(config: dict[str, Any]) -> dict[str, Any]:
    """Undo `padding_itself` in the contents of a tokenizer_config.json, if it was done."""
    if PAD_TOKEN not in str(config.get("pad_token")):
        return config
    ours = (*OPTIONS, "model_max_length", "added_tokens_decoder")
    return {key: value for key, value in config.items() if key not in ours}


def _renamed(spec: Mapping[str, Any], old: str, new: str) -> dict[str, Any]:
    model = spec["model"]
    vocab = {new if token == old else token: number for token, number in model["vocab"].items()}
    merges = [pair for pair in model["merges"] if old not in pair]
    return {**spec, "model": model | {"vocab": vocab, "merges": merges}}
