"""The ids that stock AutoTokenizer gives, against those of the checkpoint's tokenizer."""

import unicodedata
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from hf_gpt2_port.errors import parsing
from hf_gpt2_port.model.vocabulary import (
    SENTENCE_PIECE,
    Example,
    Vocabulary,
    encodable_part,
    placeholder,
)
from hf_gpt2_port.tokenization.self_padding import padded_ids

FILES = ("tokenizer.json", "vocab.json")
TEXTS = [
    "To be, or not to be: that's the 1st question.",
    "  two spaces,  two more and one at the end ",
    "First line.\nSecond line.\n\n\tAn indented one.\n",
    "Grüße aus Köln, 日本語 and a snowman ☃",
]
# As macOS saves Korean and Vietnamese, and as some Vietnamese keyboards type it.
DECOMPOSED = [unicodedata.normalize("NFD", "한국어 문장, tiếng Việt, Grüße"), "Viê\u0323t"]
TOKENS_IN_A_TEXT = 50
SAMPLED_TOKENS = 1000


def load_tokenizer(folder: Path) -> Any | None:
    """Load a folder's tokenizer as stock transformers does, if it has one."""
    if not any((folder / name).is_file() for name in FILES):
        return None
    with parsing(folder / "tokenizer.json", "a tokenizer that transformers can load"):
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)


def probe_texts(vocabulary: Vocabulary, *, every_token: bool) -> list[str]:
    """Return awkward texts, and texts made of the vocabulary itself, which try its merges."""
    stride = 1 if every_token else max(1, vocabulary.size // SAMPLED_TOKENS)
    words = vocabulary.backend.decode_batch([[n] for n in range(0, vocabulary.size, stride)])
    # Other tools' normalisers differ on stray combining marks, which start no real word.
    words = [word for word in words if not any(unicodedata.category(c)[0] == "M" for c in word)]
    starts = range(0, len(words), TOKENS_IN_A_TEXT)
    texts = [*TEXTS, *(" ".join(words[start : start + TOKENS_IN_A_TEXT]) for start in starts)]
    if not vocabulary.trainer_encode:  # SentencePiece spells its special tokens out
        texts.append(f"Some {vocabulary.options.get('eos_token')} more")
    name = placeholder(vocabulary.size)
    texts += [] if _can_look_up(vocabulary, name) else [name]
    unknown = vocabulary.spec["model"].get("unk_token")
    if unknown is None or unknown in vocabulary.ids:
        return texts
    return [part for text in texts if (part := encodable_part(text, vocabulary.try_encoding))]


def decomposed_texts(vocabulary: Vocabulary, texts: list[str]) -> list[str]:
    """Return texts with combining marks, on which normalisers are apt to disagree."""
    if vocabulary.kind != SENTENCE_PIECE:
        return []
    others = (
        unicodedata.normalize("NFD", t) for t in texts if not unicodedata.is_normalized("NFD", t)
    )
    return [*DECOMPOSED, *others]


def _can_look_up(vocabulary: Vocabulary, name: str) -> bool:
    """Tell whether a placeholder could be found whole, where the trainer would spell it out."""
    model, splitter = vocabulary.spec["model"], vocabulary.backend.pre_tokenizer
    if vocabulary.kind == SENTENCE_PIECE and model["type"] == "Unigram":
        return True
    is_cut = splitter is not None and len(splitter.pre_tokenize_str(name)) > 1
    return bool(model.get("ignore_merges") or model["type"] == "WordLevel") and not is_cut


def examples_of(vocabulary: Vocabulary, texts: Iterable[str]) -> list[Example]:
    """Return each text with the ids that the checkpoint's tokenizer gives it."""
    return [Example(text, vocabulary.encode(text), None) for text in texts if text]


def compare_tokenizer(
    vocabulary: Vocabulary, tokenizer: Any, examples: Iterable[Example], padded_length: int | None
) -> list[str]:
    """Describe the first text that gets other ids, or is decoded otherwise.

    With `padded_length`, the ids must be padded as the book does.
    """
    can_tie = vocabulary.kind == SENTENCE_PIECE and vocabulary.spec["model"]["type"] == "Unigram"
    spell = partial(vocabulary.backend.decode, skip_special_tokens=False)
    for text, ids, decoded in examples:
        expected = padded_ids(vocabulary, ids, padded_length) if padded_length else ids
        with parsing("The folder's tokenizer", "one that can encode the checkpoint's texts"):
            found = tokenizer(text, truncation=bool(padded_length), verbose=False)["input_ids"]
        if found != expected and not (can_tie and is_tie(found, expected, spell)):
            at = next(
                (n for n, (a, b) in enumerate(zip(found, expected, strict=False)) if a != b), 0
            )
            return [
                f"the tokenizer is not the checkpoint's ({vocabulary.origin}): in {text[:40]!r} "
                f"it gives the ids {found[at : at + 5]} for {expected[at : at + 5]}"
            ]
        if decoded is not None and (spelled := tokenizer.decode(ids)) != decoded:
            return [f"the tokenizer decodes {decoded[:40]!r} as {spelled[:40]!r}"]
    return []


def is_tie(found: list[int], expected: list[int], spell: Callable[[list[int]], str]) -> bool:
    """Tell whether a unigram model cut a text into the same pieces, in an order as good.

    Between "==" "=" and "=" "==" only rounding decides: in float32 in SentencePiece, and in
    float64 in the tokenizers library.
    """
    return sorted(found) == sorted(expected) and spell(found) == spell(expected)
