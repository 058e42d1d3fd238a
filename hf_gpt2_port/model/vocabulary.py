"""A tokenizer as plain data, so that reading one needs no transformers."""

import hashlib
import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from tokenizers import Tokenizer

from hf_gpt2_port.errors import damaged
from hf_gpt2_port.plumbing import limits

BYTE_LEVEL = "byte-level BPE"
CHARACTERS = "characters"
WORDS = "words"
SENTENCE_PIECE = "SentencePiece"
WORD_PIECE = "WordPiece"
END_OF_TEXT = "<|endoftext|>"
GPT2_VOCAB_SIZE = 50257
GPT2_TOKENS_SHA256 = "c5b6d0dd3a8e7a88e5ccd1053ee40e63047a280d04bc29e2f9340d847f013b90"
# How byte-level BPE spells the byte 0xFF, which UTF-8 text never contains.
IMPOSSIBLE_TOKEN = "\xff"
# With an unknown token that is not in the table, foreign text raises, as it does in the trainer.
# With none, a BPE would drop it in silence.
NO_SUCH_TOKEN = "<character not in the table>"
BYTE_STAGE = {
    "type": "ByteLevel",
    "add_prefix_space": False,
    "trim_offsets": False,
    "use_regex": True,
}
NEVER_CHOSEN = -1e9  # as a unigram model's score
# What trainers round a vocabulary up to a multiple of. Megatron takes 128 for each rank.
MULTIPLES = range(64, 1025, 64)
SMALL_MULTIPLE = 128
ROLE_NAMES = {
    **dict.fromkeys(("bos", "sos", "s"), "bos"),
    **dict.fromkeys(("eos", "endoftext", "/s"), "eos"),
    "pad": "pad",
}
SPECIAL_ROLES = ("bos_token", "eos_token", "unk_token", "pad_token")


class Example(NamedTuple):
    """A text, the ids that the user's own code gives it, and what that code makes of those ids."""

    text: str
    ids: list[int]
    decoded: str | None


@dataclass(frozen=True)
class Vocabulary:
    """A tokenizer of any kind."""

    kind: str
    origin: str  # a file's name or a Hub id, never a path
    spec: Mapping[str, Any]  # the contents of tokenizer.json
    # Entries for tokenizer_config.json: the special tokens by role, and the like.
    options: Mapping[str, Any] = field(default_factory=dict)
    # The trainer's own encoder, where that is a library other than `tokenizers`.
    trainer_encode: Callable[[str], list[int]] | None = None
    # The ids that the trainer puts before and after those of `trainer_encode`.
    ends: tuple[tuple[int, ...], tuple[int, ...]] = ((), ())
    # What its files do not show, for the summary.
    assumptions: tuple[str, ...] = ()
    # Where it differs from the trainer's, for the summary.
    limits: tuple[str, ...] = ()
    # Whether the user or the checkpoint itself named it, so that it cannot be a stray.
    is_named: bool = False
    # Rows past its end that were trained as tokens, though their names are lost.
    nameless: int = 0
    # What running the user's own tokenizer has shown. They may hold the user's text.
    examples: Sequence[Example] = ()
    # Whether `spec` is what the tokenizers library itself saved, and not our reading of a file.
    is_native: bool = False

    @property
    def compared_with(self) -> str | None:
        """What gives the ids that the folder's must equal: "code", "library" or nothing."""
        if self.examples:
            return "code"
        return "library" if self.trainer_encode or self.is_native else None

    @cached_property
    def ids(self) -> dict[str, int]:
        """The id of every token, added ones included."""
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
        """The tokenizers library's object for it."""
        backend = Tokenizer.from_str(json.dumps(self.spec))
        backend.encode_special_tokens = bool(self.options.get("split_special_tokens"))
        return backend

    @property
    def is_gpt2(self) -> bool:
        """Whether its first 50,257 tokens are those of OpenAI's GPT-2."""
        tokens = sorted(self.ids, key=self.ids.__getitem__)[:GPT2_VOCAB_SIZE]
        digest = hashlib.sha256(" ".join(tokens).encode()).hexdigest()
        return self.kind == BYTE_LEVEL and digest == GPT2_TOKENS_SHA256

    @property
    def can_pad_itself(self) -> bool:
        """Whether it is a tokenizer like the book's, which can be made to pad every text."""
        return self.kind == BYTE_LEVEL and {END_OF_TEXT, IMPOSSIBLE_TOKEN} <= self.ids.keys()

    def assuming(self, note: str) -> "Vocabulary":
        """Return a copy with one more assumption, which comes first."""
        return replace(self, assumptions=(note, *self.assumptions))

    def special_id(self, role: str) -> int | None:
        """Return the id of the token with a role such as eos_token, if there is one."""
        return self.ids.get(self.options.get(role) or "")

    def encode(self, text: str) -> list[int]:
        """Return the ids that the trainer would give a text."""
        if self.trainer_encode is None:
            return list(self.backend.encode(text).ids)
        return [*self.ends[0], *self.trainer_encode(text), *self.ends[1]]

    def try_encoding(self, text: str) -> list[int] | None:
        """Return a text's ids, or None if it has a character or a word that has no token."""
        try:
            return self.encode(text)
        except Exception:  # tokenizers has no class of its own for that
            return None

    def encoding_around(self, ids: Mapping[str, int]) -> "Vocabulary":
        """Leave the trainer's encoder only what lies between these tokens, which it lacks."""
        kept = [each for each in self.examples if not any(token in each.text for token in ids)]
        if not ids or (encode := self.trainer_encode) is None:
            return replace(self, examples=kept) if self.examples else self
        tokens = f"({any_of(ids)})"

        def around(text: str) -> list[int]:
            parts = re.split(tokens, text)
            return [n for part in parts for n in ([ids[part]] if part in ids else encode(part))]

        return replace(self, trainer_encode=around, examples=kept)


def encodable_part(text: str, encode: Callable[[str], Sequence[int] | None]) -> str:
    """Return a text without the characters, or else the words, for which `encode` gives None."""
    if encode(text) is not None:
        return text
    cuts = (text, re.findall(r"\S+|\s+", text))
    kept = ("".join(part for part in parts if encode(part) is not None) for parts in cuts)
    return max((each for each in kept if each and encode(each) is not None), key=len, default="")


def is_rounded_up(tokens: int, rows: int) -> bool:
    """Tell whether a trainer would make this many rows for that many tokens."""
    multiples = (m for m in MULTIPLES if m <= max(SMALL_MULTIPLE, rows // 2))
    return any(rows % multiple == 0 and rows - tokens < multiple for multiple in multiples)


def placeholder(row: int) -> str:
    """Name a row that has no token."""
    return f"<|unused_{row}|>"


def tokenizer_spec(model: Mapping[str, Any], **parts: Any) -> dict[str, Any]:
    """Return the contents of a tokenizer.json for a model with these other `parts`."""
    empty = ("truncation", "padding", "normalizer", "pre_tokenizer", "post_processor", "decoder")
    return {"version": "1.0", "added_tokens": [], **dict.fromkeys(empty), **parts, "model": model}


def bpe_model(vocab: Mapping[str, int], merges: list[list[str]], **rest: Any) -> dict[str, Any]:
    """Return tokenizer.json's entry for a BPE model."""
    return {"type": "BPE", **rest, "vocab": vocab, "merges": merges}


def replace_stage(regex: str, content: str) -> dict[str, Any]:
    """Return tokenizer.json's entry for a normaliser or a decoder that replaces each match."""
    return {"type": "Replace", "pattern": {"Regex": regex}, "content": content}


def split_stage(regex: str, behaviour: str, *, invert: bool = False) -> dict[str, Any]:
    """Return tokenizer.json's entry for a pre-tokenizer that splits at each match."""
    return {"type": "Split", "pattern": {"Regex": regex}, "behavior": behaviour, "invert": invert}


def any_of(tokens: Iterable[str]) -> str:
    """Return a regex for these tokens, which matches the longest that it can."""
    return "|".join(map(re.escape, sorted(tokens, key=len, reverse=True)))


def roles_by_name(special: Iterable[str]) -> dict[str, str]:
    """Give roles such as eos_token to the special tokens that are named for them."""
    names = {token: token.strip("<|>[]").lower() for token in special}
    return {f"{ROLE_NAMES[name]}_token": t for t, name in names.items() if name in ROLE_NAMES}


def added_token(content: str, number: int, **flags: bool) -> dict[str, Any]:
    """Return an entry for tokenizer.json's added_tokens, with all other flags off."""
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)
    return {"id": number, "content": content, **plain, **flags}


def require_token_ids(file: object, ids: Mapping[Any, Any]) -> None:
    """Refuse a table unless it gives each of some valid strings an id of its own."""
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
