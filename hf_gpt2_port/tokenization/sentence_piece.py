"""A SentencePiece model as a tokenizer.json that gives the ids of transformer-lm's training data.

That trainer encodes each line by itself and puts <endofline> after it. So that piece becomes the
newline, as an added token that splits the text before it is normalised.
"""

import base64
import re
import struct
from pathlib import Path
from typing import Any

from sentencepiece import SentencePieceProcessor

from hf_gpt2_port.containers.protobuf import Message
from hf_gpt2_port.errors import parsing, unsupported
from hf_gpt2_port.files import SourceFiles
from hf_gpt2_port.tokenization.vocabulary import Vocabulary, added_token, bpe_spec

END_OF_LINE, END_OF_TEXT, WORD_START = "<endofline>", "<endoftext>", "\u2581"
BPE_MODEL = 2
NORMAL, CONTROL = 1, 3


def looks_like_sentencepiece(path: Path) -> bool:
    with path.open("rb") as file:
        return bool(re.match(rb"\n.\n.[^\n]+\x15", file.read(128), re.DOTALL))


def read_sentencepiece(path: Path, files: SourceFiles) -> Vocabulary:
    data = files.bytes(path)
    with parsing(path, "a SentencePiece model"):
        model = Message(data)
        trainer, normaliser = model.message(2), model.message(3)
        if not model.raw(2) or not model.raw(3):
            raise ValueError("its settings are missing")
        processor = SentencePieceProcessor(model_proto=data)
        pieces = [
            (
                piece.raw(1).decode(),
                struct.unpack("<f", piece.raw(2, bytes(4)))[0],
                piece.integer(3, NORMAL),
            )
            for piece in model.messages(1)
        ]
        unusual = {
            "a model type other than BPE": trainer.integer(3, 1) != BPE_MODEL,
            "user-defined symbols or byte fallback": any(kind > CONTROL for *_, kind in pieces),
            "its own rules for white space": trainer.integer(24)
            or not all(normaliser.integer(field, 1) for field in (3, 4, 5)),
        }
    if seen := [feature for feature, present in unusual.items() if present]:
        raise unsupported(
            path,
            f"a SentencePiece model with {seen[0]}",
            "Pass an equivalent tokenizer.json with --tokenizer, or pass --no-tokenizer.",
        )

    by_line = any(piece == END_OF_LINE for piece, *_ in pieces)
    ids = {"\n" if piece == END_OF_LINE else piece: n for n, (piece, *_) in enumerate(pieces)}
    unknown = pieces[processor.unk_id()][0]
    marks = [p for p, _, kind in pieces if kind != NORMAL and p != END_OF_LINE]
    added = [added_token(mark, ids[mark], special=True) for mark in marks]
    spec = bpe_spec(
        ids,
        _merges({piece: score for piece, score, kind in pieces if kind == NORMAL}),
        model={"unk_token": unknown, "fuse_unk": True},
        added_tokens=[*added, added_token("\n", ids["\n"])] if by_line else added,
        normalizer=_normaliser(normaliser.raw(2)),
        pre_tokenizer=_word_starts(),
        decoder=_decoder(),
    )
    special = {"unk_token": unknown, "pad_token": unknown}  # padding with the end would hide it
    for role, number in (("bos_token", processor.bos_id()), ("eos_token", processor.eos_id())):
        if END_OF_TEXT in ids or number >= 0:
            special[role] = END_OF_TEXT if END_OF_TEXT in ids else pieces[number][0]

    def encode(text: str) -> list[int]:
        first, *rest = (
            processor.encode(line) for line in (text.split("\n") if by_line else [text])
        )
        return [*first, *(number for line in rest for number in (ids["\n"], *line))]

    return Vocabulary("SentencePiece", path.name, spec, special, encode)


def _merges(scores: dict[str, float]) -> list[list[str]]:
    """SentencePiece joins whichever neighbours make the best-scoring piece."""
    return [
        [piece[:cut], piece[cut:]]
        for piece in sorted(scores, key=scores.__getitem__, reverse=True)
        for cut in range(1, len(piece))
        if piece[:cut] in scores and piece[cut:] in scores
    ]


def _replace(regex: str, content: str) -> dict[str, Any]:
    return {"type": "Replace", "pattern": {"Regex": regex}, "content": content}


def _normaliser(character_map: bytes) -> dict[str, Any]:
    mapped = {
        "type": "Precompiled",
        "precompiled_charsmap": base64.b64encode(character_map).decode(),
    }
    steps = [mapped] * bool(character_map) + [_replace(" +", " ")]
    return {"type": "Sequence", "normalizers": steps}


def _word_starts() -> dict[str, Any]:
    """Mark word starts after the text is split, or a token added later would get a mark too."""
    ends = {"pattern": {"Regex": r"\A | \z"}, "behavior": "Removed", "invert": False}
    marks = {"replacement": WORD_START, "prepend_scheme": "always", "split": False}
    steps = [{"type": "Split", **ends}, {"type": "Metaspace", **marks}]
    return {"type": "Sequence", "pretokenizers": steps}


def _decoder() -> dict[str, Any]:
    steps = [
        _replace(WORD_START, " "),
        {"type": "Fuse"},
        _replace(rf"(?<=\n|{END_OF_TEXT}) ", ""),
        {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    ]
    return {"type": "Sequence", "decoders": steps}
