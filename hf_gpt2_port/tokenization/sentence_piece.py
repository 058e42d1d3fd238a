"""A SentencePiece model as a tokenizer.json that gives the same ids.

transformer-lm encodes each line by itself and puts the control piece <endofline> after it. So that
piece becomes the newline, as an added token that splits the text before it is normalised.
"""

import math
import re
import struct
from pathlib import Path
from typing import Any

from sentencepiece import SentencePieceProcessor

from hf_gpt2_port.containers.protobuf import Message
from hf_gpt2_port.containers.source_files import SourceFiles
from hf_gpt2_port.errors import REPLACE_IT, parsing, unsupported
from hf_gpt2_port.model.vocabulary import (
    NEVER_CHOSEN,
    SENTENCE_PIECE,
    Vocabulary,
    added_token,
    bpe_model,
    tokenizer_spec,
)
from hf_gpt2_port.plumbing import limits
from hf_gpt2_port.tokenization.word_marks import END_OF_TEXT, UNIGRAM, WORD, Settings, stages

END_OF_LINE = "<endofline>"
# The types of pieces, as sentencepiece_model.proto numbers them.
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
Piece = tuple[str, float, int]


def looks_like_sentencepiece(path: Path) -> bool:
    """Tell whether a file starts as a SentencePiece model does."""
    with path.open("rb") as file:
        return bool(re.match(rb"\n.\n.[^\n]+\x15", file.read(128), re.DOTALL))


def read_sentencepiece(path: Path, files: SourceFiles) -> Vocabulary:
    """Read a unigram, BPE or character model, with its own rules for white space."""
    data = files.bytes(path)
    with parsing(path, "a SentencePiece model"):
        message = Message(data)
        model, pieces = Settings.of(message), list(map(_piece, message.messages(1)))
        processor = SentencePieceProcessor(model_proto=data)
    _require_supported(path, model, pieces)
    by_line = any((piece, kind) == (END_OF_LINE, CONTROL) for piece, _, kind in pieces)
    pieces = [("\n" if by_line and p == END_OF_LINE else p, s, kind) for p, s, kind in pieces]
    ids = {piece: number for number, (piece, *_) in enumerate(pieces)}
    marks = [piece for piece, _, kind in pieces if kind in (UNKNOWN, CONTROL)]
    symbols = [piece for piece, _, kind in pieces if kind == USER_DEFINED]
    limits.enforce(path, "user-defined symbols", len(symbols), limits.SYMBOLS)
    with parsing(path, "a SentencePiece model"):
        spec = tokenizer_spec(
            _model(model, pieces, ids, processor.unk_id()),
            added_tokens=[added_token(mark, ids[mark], special=mark != "\n") for mark in marks],
            **stages(model, symbols, by_line=by_line),
        )

    def encode(text: str) -> list[int]:
        first, *rest = map(processor.encode, text.split("\n") if by_line else [text])
        return [*first, *(number for line in rest for number in (ids["\n"], *line))]

    return Vocabulary(SENTENCE_PIECE, path.name, spec, _roles(processor, list(ids)), encode)


def _piece(message: Message) -> Piece:
    (score,) = struct.unpack("<f", message.raw(2) or bytes(4))
    if not math.isfinite(score):
        raise ValueError("a piece has no score")
    return message.raw(1).decode(), score, message.integer(3, NORMAL)


def _require_supported(path: Path, model: Settings, pieces: list[Piece]) -> None:
    unusual = {
        "whole words as its pieces": model.kind == WORD,
        "merges that are switched off": model.kind != UNIGRAM
        and any(kind == UNUSED for *_, kind in pieces),
        "spaces that it leaves unmarked": not model.escape_whitespaces,
    }
    if seen := [feature for feature, present in unusual.items() if present]:
        raise unsupported(path, f"a SentencePiece model with {seen[0]}", REPLACE_IT)


def _roles(processor: SentencePieceProcessor, pieces: list[str]) -> dict[str, str]:
    unknown = pieces[processor.unk_id()]
    roles = {"unk_token": unknown, "pad_token": unknown}  # padding with the end would hide it
    for role, number in (("bos_token", processor.bos_id()), ("eos_token", processor.eos_id())):
        if END_OF_TEXT in pieces or number >= 0:
            roles[role] = END_OF_TEXT if END_OF_TEXT in pieces else pieces[number]
    return roles


def _model(
    model: Settings, pieces: list[Piece], ids: dict[str, int], unknown: int
) -> dict[str, Any]:
    if model.kind == UNIGRAM:
        scored = [[piece, _score(piece, score, kind)] for piece, score, kind in pieces]
        return {
            "type": "Unigram",
            "unk_id": unknown,
            "vocab": scored,
            "byte_fallback": model.byte_fallback,
        }
    return bpe_model(
        ids,
        _merges({piece: score for piece, score, kind in pieces if kind == NORMAL}),
        unk_token=pieces[unknown][0],
        fuse_unk=True,
        byte_fallback=model.byte_fallback,
        # No merge makes a symbol. It is split off, and then looked up whole.
        ignore_merges=any(kind == USER_DEFINED for *_, kind in pieces),
    )


def _score(piece: str, score: float, kind: int) -> float:
    if kind == USER_DEFINED:  # SentencePiece's own bonus, so that the longest symbol wins
        return 0.1 * (len(piece.encode()) - 1)
    return NEVER_CHOSEN if kind in (UNUSED, BYTE) else score


def _merges(scores: dict[str, float]) -> list[list[str]]:
    """List every way to make each piece, the best-scoring first, as SentencePiece joins them."""
    return [
        [piece[:cut], piece[cut:]]
        for piece in sorted(scores, key=scores.__getitem__, reverse=True)
        for cut in range(1, len(piece))
        if piece[:cut] in scores and piece[cut:] in scores
    ]
