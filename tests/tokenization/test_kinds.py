"""WordPiece, SentencePiece, tiktoken and named BPE files give the ids of their own libraries."""

import base64
import json
import random
import shutil

import pytest
import sentencepiece
import tiktoken
from tokenizers import ByteLevelBPETokenizer, CharBPETokenizer
from transformers import AutoTokenizer, BertTokenizer

import hf_gpt2_port
from hf_gpt2_port.tokenization.split_patterns import PATTERNS, TIKTOKENS
from hf_gpt2_port.verification.tokenizer import is_tie
from tests.support.cases import CASES, refusal
from tests.support.models import gpt2
from tests.support.tokenizers import CORPUS, write_ranks, write_vocab_txt

PARTS = [
    *("the", "King", "Straße", "ﬁrst", "☃", "日本", "…", "'", "don't", ".", "1999", "camelCase"),
    *(" ", " ", " ", "  ", "\t", "\n", "\r\n", "\xa0", "<sep>", "<0x41>", "==="),
]
CHANCE = random.Random(0)
TEXTS = ["".join(CHANCE.choices(PARTS, k=CHANCE.randrange(9))) for _ in range(300)]


@pytest.fixture
def folder(tmp_path):
    gpt2(vocab_size=512).save_pretrained(tmp_path / "in")
    return tmp_path / "in"


def converted(source, out, **options):
    """The report, and the ids that the written tokenizer gives."""
    report = hf_gpt2_port.convert(source, out, overwrite=True, **options)
    tokenizer = AutoTokenizer.from_pretrained(out)
    return report, lambda text: tokenizer(text, verbose=False)["input_ids"]


def trained(path, **options):
    with path.open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(CORPUS),
            model_writer=file,
            vocab_size=400,
            hard_vocab_limit=False,
            minloglevel=2,
            **options,
        )
    return sentencepiece.SentencePieceProcessor(str(path))


@pytest.mark.parametrize("model_type", ["unigram", "bpe", "char"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"byte_fallback": True, "user_defined_symbols": ["<sep>", "\n", "ﬁ"]},
        {"remove_extra_whitespaces": False, "normalization_rule_name": "identity"},
        {"remove_extra_whitespaces": False, "user_defined_symbols": ["<sep>"]},
        {"add_dummy_prefix": False},
        {"treat_whitespace_as_suffix": True},
    ],
    ids=str,
)
def test_any_sentencepiece_model(model_type, options, folder, tmp_path, out):
    processor = trained(tmp_path / "x.model", model_type=model_type, **options)
    _, encode = converted(folder, out, tokenizer=tmp_path / "x.model")
    spell = AutoTokenizer.from_pretrained(out).decode
    for text in TEXTS:
        found, wanted = encode(text), processor.encode(text)
        assert found == wanted or (model_type == "unigram" and is_tie(found, wanted, spell))
        assert 0 in wanted or spell(found) == processor.decode(wanted)


def test_only_the_order_of_the_same_pieces_is_a_tie():
    def spell(ids):
        return "".join({1: "=", 2: "==", 3: "a"}[n] for n in ids)

    assert is_tie([1, 2], [2, 1], spell)
    assert not is_tie([1, 1], [2], spell) and not is_tie([1, 3], [3, 1], spell)


def test_a_model_of_whole_words_is_refused_by_name(folder, tmp_path, out):
    trained(tmp_path / "x.model", model_type="word")
    assert "whole words" in refusal(folder, out, tokenizer=tmp_path / "x.model")


@pytest.mark.parametrize(
    ("file", "config", "before", "after"),
    [
        ("spiece.model", {"tokenizer_class": "T5Tokenizer", "do_lower_case": True}, [], [2]),
        ("spiece.model", {"extra_ids": 0}, [], [2]),
        ("tokenizer.model", {"tokenizer_class": "LlamaTokenizer"}, [1], []),
        ("tokenizer.model", {"tokenizer_class": "LlamaTokenizer", "add_bos_token": False}, [], []),
        ("spiece.model", {}, [], []),
    ],
)
def test_the_class_decides_what_surrounds_a_text(file, config, before, after, folder, out):
    gpt2(vocab_size=128).save_pretrained(folder)
    processor = trained(folder / file, control_symbols="[SEP]")
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"sep_token": "[SEP]"}))
    _, encode = converted(folder, out, extra_tokens=["<new>"])
    first, second = processor.encode(["The King", "is"])
    assert encode("The King[SEP]is") == [*before, *first, 3, *second, *after]
    assert encode("<new>") == [*before, len(processor), *after]


def test_t5_numbers_its_extra_tokens_from_the_last(folder, out):
    gpt2(vocab_size=128).save_pretrained(folder)
    size = len(trained(folder / "spiece.model"))
    (folder / "tokenizer_config.json").write_text('{"extra_ids": 3}')
    assert converted(folder, out)[1]("<extra_id_0><extra_id_2>") == [size + 2, size, 2]


@pytest.mark.parametrize(
    "config",
    [{"tokenizer_class": "XLNetTokenizer"}, {"tokenizer_class": "T5Tokenizer", "legacy": False}],
    ids=str,
)
def test_a_class_with_rules_of_its_own_is_not_taken_for_the_bare_file(config, folder, out):
    trained(folder / "spiece.model")
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    assert config["tokenizer_class"] in refusal(folder, out, tokenizer=folder / "spiece.model")
    report = hf_gpt2_port.convert(folder, out)
    assert report.tokenizer is None and "spiece.model" in str(report.limits)


@pytest.mark.parametrize(
    "config",
    [
        {"do_lower_case": True},
        {"tokenizer_class": "BertTokenizer", "do_lower_case": False},
        {"tokenizer_class": "BertTokenizerFast", "strip_accents": False},
        {"tokenizer_class": "BertTokenizer", "tokenize_chinese_chars": False},
    ],
    ids=str,
)
def test_word_piece_with_berts_settings(config, folder, out):
    write_vocab_txt(folder / "vocab.txt")
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    stock, (_, encode) = BertTokenizer.from_pretrained(folder), converted(folder, out)
    for text in [*TEXTS, "Café 1999年[SEP]日本"]:
        assert encode(text) == stock(text)["input_ids"]


def test_a_bare_chinese_vocabulary_is_read_as_gpt2_chinese_reads_it(folder, tmp_path, out):
    ids = write_vocab_txt(tmp_path / "vocab_small.txt")
    report, encode = converted(folder, out, tokenizer=tmp_path / "vocab_small.txt")
    wanted = ["cafe", "1", "9", "9", "9", "年", "[SEP]", "日", "本", "²", "[UNK]"]
    assert encode("Café 1999年[SEP]日本²☃") == [ids[token] for token in wanted]
    assert "GPT2-Chinese" in str(report.assumptions)


def test_any_other_bare_vocabulary_keeps_its_numbers_and_capitals(folder, tmp_path, out):
    for text in ("[UNK]\nKing\n1999\n##s\n", "\ufeff[UNK] \r\nKing \r\n1999 \r\n##s\r\n \r\n"):
        (tmp_path / "vocab.txt").write_text(text, encoding="utf-8", newline="")
        report, encode = converted(folder, out, tokenizer=tmp_path / "vocab.txt")
        assert encode("King 1999") == [1, 2] and report.tokenizer["tokens"] == 4
    (tmp_path / "dict.txt").write_text("the 200\nking 100\n")
    assert "not a list of" in refusal(folder, tmp_path / "other", tokenizer=tmp_path / "dict.txt")


@pytest.mark.parametrize("name", TIKTOKENS)
def test_a_tiktoken_file_gets_the_pattern_that_its_tokens_fit(name, folder, out):
    ranks = write_ranks(folder / "own.tiktoken", PATTERNS[name])
    special = {"<|endoftext|>": len(ranks)}
    own = tiktoken.Encoding(
        name, pat_str=PATTERNS[name], mergeable_ranks=ranks, special_tokens=special
    )
    report, encode = converted(folder, out, extra_tokens=list(special))
    assert f"{name}'s pattern" in str(report.assumptions)
    assert AutoTokenizer.from_pretrained(out).eos_token_id == len(ranks)
    for text in [*TEXTS, "a<|endoftext|>"]:
        assert encode(text) == own.encode(text, allowed_special="all")


def test_a_pattern_of_the_users_own_is_asked_for(folder, tmp_path, out):
    pattern, path = r"[^\n]+|\n", tmp_path / "tokenizer.model"
    ranks = write_ranks(path, pattern)
    assert "--split-pattern" in refusal(folder, out, tokenizer=path)
    for wrong in ("cl100", "(a"):
        assert "must be gpt2" in refusal(folder, out, tokenizer=path, split_pattern=wrong)
    _, encode = converted(folder, out, tokenizer=path, split_pattern=pattern)
    own = tiktoken.Encoding("own", pat_str=pattern, mergeable_ranks=ranks, special_tokens={})
    assert all(encode(text) == own.encode(text) for text in [*TEXTS, *CORPUS])


@pytest.mark.parametrize(
    "line", ["not base64! 300", f"{base64.b64encode(b'a').decode()} 600", "YWE="]
)
def test_a_damaged_tiktoken_file(line, folder, tmp_path, out):
    write_ranks(tmp_path / "x.tiktoken", PATTERNS["gpt2"])
    with (tmp_path / "x.tiktoken").open("a") as file:
        file.write(line)
    assert "x.tiktoken is damaged" in refusal(folder, out, tokenizer=tmp_path / "x.tiktoken")


def test_the_pair_that_the_tokenizers_library_saves_under_a_name(folder, out):
    own = ByteLevelBPETokenizer()
    own.train_from_iterator(
        CORPUS, 400, show_progress=False, special_tokens=["<s>", "<pad>", "</s>"]
    )
    own.save_model(str(folder), "my-lang")
    for named in (None, folder / "my-lang-vocab.json", folder / "my-lang-merges.txt"):
        _, encode = converted(folder, out, tokenizer=named)
        assert all(encode(text) == own.encode(text).ids for text in [*TEXTS, "<s>a</s>"])
    assert AutoTokenizer.from_pretrained(out).eos_token == "</s>"


def test_a_pair_that_is_not_byte_level_is_refused_by_name(folder, tmp_path, out):
    own = CharBPETokenizer()
    own.train_from_iterator(CORPUS, 300, show_progress=False)
    own.save_model(str(tmp_path), "words")
    assert "not byte-level" in refusal(folder, out, tokenizer=tmp_path / "words-vocab.json")


def test_a_meta_pkl_with_only_a_size_lets_the_weights_convert(tmp_path, out):
    source = CASES["nanogpt-own-tokenizer"].copy(tmp_path / "in")
    shutil.move(tmp_path / "in/data/own/tok.model", tmp_path)
    assert hf_gpt2_port.convert(source, out).tokenizer is None
