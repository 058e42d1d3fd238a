"""Characters are mapped exactly as SentencePiece maps them, combining marks included."""

import io
import json
import random
import unicodedata
from functools import partial

import pytest
import sentencepiece
from transformers import AutoTokenizer

import hf_gpt2_port
from hf_gpt2_port.containers.source_files import SourceFiles
from hf_gpt2_port.tokenization.character_map import character_map
from hf_gpt2_port.tokenization.sentence_piece import read_sentencepiece
from tests.support.models import gpt2

NFD = partial(unicodedata.normalize, "NFD")
LINES = [
    "한국어 문장을 읽습니다",
    "Tiếng Việt được viết bằng chữ",
    "Grüße aus İzmir, ᾳ ｶﾞ ガ ﬁ abc--",
]
OWN_RULES = "61 62\t63\n61 62 63\t78 79\n41\t61\n65 301\tE9\n2D 2D\t2014\n5D 5C\t\n"
EVERY = [chr(n) for n in range(1, 0x20000) if not 0xD800 <= n < 0xE000 and not 0xFDD0 <= n < 0xFDF0]
DECOMPOSING = [c for c in EVERY if unicodedata.decomposition(c)]
POOLS = [
    DECOMPOSING,
    [NFD(c) for c in DECOMPOSING],
    [NFD(chr(n)) for n in range(0xAC00, 0xD7A4, 7)],
    [chr(n) for n in (*range(0x1100, 0x1200), *range(0x3131, 0x318F), *range(0xFF66, 0xFFDD))],
    [c for c in EVERY if unicodedata.category(c)[0] == "M"],
    [chr(n) for n in range(0x300, 0x346)],
    "abcAIJEeoêα가-]\\\r\n\u200d\ufe0f",  # noqa: RUF001
]


def trained(folder, **options):
    written = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(LINES * 20), model_writer=written, minloglevel=2, **options
    )
    (folder / "sp.model").write_bytes(written.getvalue())
    return sentencepiece.SentencePieceProcessor(model_proto=written.getvalue())


@pytest.mark.parametrize("rule", ["nmt_nfkc", "nfkc", "nmt_nfkc_cf", "own"])
def test_random_texts(rule, tmp_path):
    (tmp_path / "own.tsv").write_text(OWN_RULES)
    own = {"normalization_rule_tsv": str(tmp_path / "own.tsv")}
    plain = {"add_dummy_prefix": False, "remove_extra_whitespaces": False, "model_type": "char"}
    theirs = trained(
        tmp_path, **plain, **own if rule == "own" else {"normalization_rule_name": rule}
    )
    ours = read_sentencepiece(tmp_path / "sp.model", SourceFiles(tmp_path)).backend.normalizer
    draw = random.Random(0)
    for _ in range(5000):
        text = "".join(draw.choice(draw.choice(POOLS)) for _ in range(draw.randint(1, 6)))
        assert ours.normalize_str(text).replace(" ", "▁") == theirs.normalize(text), ascii(text)


@pytest.mark.parametrize("kind", ["bpe", "unigram"])
def test_decomposed_text_gets_the_trainers_ids_and_verification_sees_to_it(kind, tmp_path, out):
    theirs = trained(tmp_path, model_type=kind, vocab_size=60, hard_vocab_limit=False)
    gpt2(vocab_size=theirs.vocab_size()).save_pretrained(tmp_path)
    hf_gpt2_port.convert(tmp_path, out)
    tokenizer = AutoTokenizer.from_pretrained(out)
    for text in (*map(NFD, LINES), "Viê\u0323t"):
        encoded = tokenizer(text, return_offsets_mapping=True, verbose=False)
        assert encoded["input_ids"] == theirs.encode(text)
        assert encoded["offset_mapping"][-1][1] <= len(text)

    spec = json.loads((out / "tokenizer.json").read_text())
    stages = spec["normalizer"]["normalizers"]
    stages[:] = [s for s in stages if s["type"] == "Precompiled" or s.get("content") == " "]
    (out / "tokenizer.json").write_text(json.dumps(spec))  # as other converters write it
    assert (
        "on decomposed text" in hf_gpt2_port.verify(tmp_path / "model.safetensors", out).limits[-1]
    )


def test_a_conversion_that_differed_on_it_would_not_be_kept(tmp_path, out, monkeypatch):
    theirs = trained(tmp_path, model_type="char")
    gpt2(vocab_size=theirs.vocab_size()).save_pretrained(tmp_path)
    plain = lambda table, _: [s for s in character_map(table, ()) if s["type"] == "Precompiled"]  # noqa: E731
    monkeypatch.setattr("hf_gpt2_port.tokenization.word_marks.character_map", plain)
    with pytest.raises(hf_gpt2_port.VerificationError, match="tokenizer is not the checkpoint's"):
        hf_gpt2_port.convert(tmp_path, out)
