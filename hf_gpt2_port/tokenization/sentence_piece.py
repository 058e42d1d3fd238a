"""A SentencePiece model as a tokenizer.json that gives the ids of transformer-lm's training data.

That trainer encodes each line by itself and puts <endofline> after it. So that piece becomes the
newline, as an added token that splits the text before it is normalised.
"""

import base64
import re
from pathlib import Path
from typing import Any

from sentencepiece import SentencePieceProcessor

from hf_gpt2_port.containers.source_files import SourceFiles
from hf_gpt2_port.errors import REPLACE_IT, parsing, unsupported
from hf_gpt2_port.model.vocabulary import Vocabulary, added_token, bpe_spec

END_OF_LINE, END_OF_TEXT, WORD_START = "<endofline>", "<endoftext>", "\u2581"


def looks_like_sentencepiece(path: Path) -> bool:
    """Tell whether a file starts as a SentencePiece model does."""
    with path.open("rb") as file:
        return bool(re.match(rb"\n.\n.[^\n]+\x15", file.read(128), re.DOTALL))


def read_sentencepiece(path: Path, files: SourceFiles) -> Vocabulary:
    """Read a BPE model with the usual rules, and refuse any other by name."""
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # protobuf is slow to import

    data = files.bytes(path)
    with parsing(path, "a SentencePiece model"):
        model = ModelProto.FromString(data)
        if not model.HasField("trainer_spec") or not model.HasField("normalizer_spec"):
            raise ValueError("its settings are missing")
        processor = SentencePieceProcessor(model_proto=data)
        pieces = [(each.piece, each.score, each.type) for each in model.pieces]
        if not all(isinstance(piece, str) for piece, *_ in pieces):
            raise ValueError("a piece is not UTF-8")
    trainer, normaliser, kinds = model.trainer_spec, model.normalizer_spec, model.SentencePiece
    spaces = ("add_dummy_prefix", "remove_extra_whitespaces", "escape_whitespaces")
    plain = {kinds.NORMAL, kinds.UNKNOWN, kinds.CONTROL}
    unusual = {
        "a model type other than BPE": trainer.model_type != trainer.BPE,
        "user-defined symbols or byte fallback": any(kind not in plain for *_, kind in pieces),
        "its own rules for white space": trainer.treat_whitespace_as_suffix
        or not all(getattr(normaliser, rule) for rule in spaces),
    }
    if seen := [feature for feature, present in unusual.items() if present]:
        raise unsupported(path, f"a SentencePiece model with {seen[0]}", REPLACE_IT)

    by_line = any(piece == END_OF_LINE for piece, *_ in pieces)
    ids = {"\n" if piece == END_OF_LINE else piece: n for n, (piece, *_) in enumerate(pieces)}
    unknown = pieces[processor.unk_id()][0]
    marks = [p for p, _, kind in pieces if kind != kinds.NORMAL and p != END_OF_LINE]
    added = [added_token(mark, ids[mark], special=True) for mark in marks]
    spec = bpe_spec(
        ids,
        _merges({piece: score for piece, score, kind in pieces if kind == kinds.NORMAL}),
        model={"unk_token": unknown, "fuse_unk": True},
        added_tokens=[*added, added_token("\n", ids["\n"])] if by_line else added,
        normalizer=_normaliser(normaliser.precompiled_charsmap),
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
    """List every way to make each piece, the best-scoring first, as SentencePiece joins them."""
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
