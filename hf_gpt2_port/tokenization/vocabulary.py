"""A tokenizer as plain data, so that reading one needs no transformers."""

import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from tokenizers import Tokenizer

from hf_gpt2_port import limits
from hf_gpt2_port.errors import damaged

BYTE_LEVEL = "byte-level BPE"
CHARACTERS = "characters"
END_OF_TEXT = "<|endoftext|>"
GPT2_VOCAB_SIZE = 50257
GPT2_TOKENS_SHA256 = "c5b6d0dd3a8e7a88e5ccd1053ee40e63047a280d04bc29e2f9340d847f013b90"
SPECIAL_ROLES = ("bos_token", "eos_token", "unk_token", "pad_token")


@dataclass(frozen=True)
class Vocabulary:
    kind: str
    origin: str  # a file's name or a Hub id, never a path
    spec: Mapping[str, Any]  # the contents of tokenizer.json
    # Entries for tokenizer_config.json: the special tokens by role, and the like.
    options: Mapping[str, Any] = field(default_factory=dict)
    # The trainer's own encoder, where that is a library other than `tokenizers`.
    trainer_encode: Callable[[str], list[int]] | None = None
    # Whether the user or the checkpoint itself named it, so that it cannot be a stray.
    is_named: bool = False

    @cached_property
    def ids(self) -> dict[str, int]:
        entries = self.spec["model"]["vocab"]
        if isinstance(entries, list):  # Unigram has (piece, score) pairs
            entries = {piece: number for number, (piece, _) in enumerate(entries)}
        return {**entries, **{t["content"]: t["id"] for t in self.spec["added_tokens"]}}

    @cached_property
    def size(self) -> int:
        """The number of rows that it needs. Placeholders at the end do not count."""
        return 1 + max((n for token, n in self.ids.items() if token != placeholder(n)), default=-1)

    @cached_property
    def backend(self) -> Tokenizer:
        backend = Tokenizer.from_str(json.dumps(self.spec))
        backend.encode_special_tokens = bool(self.options.get("split_special_tokens"))
        return backend

    @property
    def is_gpt2(self) -> bool:
        """Whether its first 50,257 tokens are those of OpenAI's GPT-2."""
        tokens = sorted(self.ids, key=self.ids.__getitem__)[:GPT2_VOCAB_SIZE]
        digest = hashlib.sha256(" ".join(tokens).encode()).hexdigest()
        return self.kind == BYTE_LEVEL and digest == GPT2_TOKENS_SHA256

    def special_id(self, role: str) -> int | None:
        return self.ids.get(self.options.get(role) or "")

    def encode(self, text: str) -> list[int]:
        return self.trainer_encode(text) if self.trainer_encode else self.backend.encode(text).ids


def placeholder(row: int) -> str:
    return f"<|unused_{row}|>"


def bpe_spec(
    vocab: Mapping[str, int], merges: list[list[str]], *, model: Mapping[str, Any], **parts: Any
) -> dict[str, Any]:
    empty = ("truncation", "padding", "normalizer", "pre_tokenizer", "post_processor", "decoder")
    return {
        "version": "1.0",
        "added_tokens": [],
        **dict.fromkeys(empty),
        **parts,
        "model": {"type": "BPE", **model, "vocab": vocab, "merges": merges},
    }


def added_token(content: str, number: int, **flags: bool) -> dict[str, Any]:
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)
    return {"id": number, "content": content, **plain, **flags}


def require_token_ids(file: object, ids: Mapping[Any, Any]) -> None:
    numbers = ids.values()
    if not ids or not all(isinstance(t, str) and type(n) is int and n >= 0 for t, n in ids.items()):
        raise damaged(file, "it is not a table from tokens to ids")
    if len(set(numbers)) != len(ids):
        raise damaged(file, "two tokens in it have the same id")
    limits.enforce(file, "token ids", max(numbers), limits.AXIS_LENGTH)
    try:
        "".join(ids).encode()
    except UnicodeEncodeError as error:
        raise damaged(file, "a token in it is not valid Unicode") from error
