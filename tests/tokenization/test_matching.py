"""A tokenizer that the user wrote gets a stock one with the same ids and text, or is refused."""

import os
import random
import re

import pytest
import sentencepiece
from tokenizers import ByteLevelBPETokenizer
from transformers import AutoTokenizer

import hf_gpt2_port
from hf_gpt2_port.hf_folder import saving
from tests.support.cases import CASES, edit_json, refusal
from tests.support.hand_written import SPLITS, SYMBOLS, TRAINING_TEXT, HandWritten
from tests.support.models import gpt2
from tests.support.tokenizers import CORPUS

ROUNDS = int(os.environ.get("RANDOM_TOKENIZERS", "16"))
ODD = [
    "  ",
    "\n",
    "\t",
    "<eos>",
    "<pad>",
    "ß",
    "İ",
    "語",
    "🙂",
    "\x1c",
    "12345",
    "aaaaa",
    "'S",
    "_",
]


def unseen_texts(encode):
    """Slices of the training text, with oddities put in, that `encode` does not raise on."""
    draw = random.Random(1)
    for number in range(200):
        start = draw.randrange(len(TRAINING_TEXT))
        parts = re.split("( )", TRAINING_TEXT[start : start + 60])[2:-2]
        for _ in range(number % 4):
            parts.insert(draw.randrange(len(parts) + 1), draw.choice(ODD))
        try:
            yield "".join(parts), encode("".join(parts))
        except KeyError:
            continue


def assert_the_same(out, encode, decode):
    tokenizer, compared = AutoTokenizer.from_pretrained(out), list(unseen_texts(encode))
    assert len(compared) > 5
    for text, ids in compared:
        assert tokenizer(text, verbose=False)["input_ids"] == ids, text
        assert decode is None or tokenizer.decode(ids) == decode(ids), text


def convert(tokenizer, rows, out, **options):
    return hf_gpt2_port.convert(gpt2(vocab_size=rows), out, tokenizer=tokenizer, **options)


@pytest.mark.parametrize(
    "choices",
    [
        {},
        {"unknown": "token", "is_lower": True, "has_ends": True, "hides_special": True},
        {"unknown": "drop", "is_special_first": False, "finds_special": True},
        {"symbols": "bytes"},
        {"symbols": "bytes", "merges": 60},
        {"symbols": "bytes", "merges": 60, "split": "gpt2", "finds_special": True},
        {"symbols": "bytes", "merges": 60, "split": "gpt4", "order": "training"},
        {"symbols": "words", "split": "re.split", "unknown": "token"},
        {"symbols": "words", "split": "words", "is_lower": True},
        {"symbols": "words", "split": "replace", "unknown": "token"},
        {"symbols": "words", "split": "spaces", "unknown": "token", "hides_special": True},
        {"symbols": "letters", "merges": 60, "split": "all", "unknown": "token"},
        {"symbols": "letters", "merges": 5, "split": "gpt2", "unknown": "drop"},
        {"symbols": "</w>", "merges": 60, "split": "spaces", "unknown": "token"},
        {"symbols": "</w>", "merges": 60, "split": "words", "has_ends": True},
        {"symbols": "suffix", "merges": 60, "split": "spaces", "unknown": "token"},
        {"symbols": "_", "merges": 60, "split": "spaces", "unknown": "token"},
        {"symbols": "▁", "merges": 60, "split": "spaces", "unknown": "token"},
    ],
    ids=lambda choices: "-".join(map(str, choices.values())),
)
def test_the_usual_kinds_are_matched(choices, out):
    own = HandWritten(**choices)
    report = convert(own, len(own), out)
    assert_the_same(out, own.encode, own.decode)
    assert report.tokenizer["compared_with"] == "code" and "tokenizer's own code" in str(report)


@pytest.mark.parametrize("seed", range(ROUNDS))
def test_no_random_tokenizer_is_accepted_with_other_ids(seed, out):
    draw = random.Random(seed)
    symbols = draw.choice(list(SYMBOLS))
    own = HandWritten(
        symbols,
        draw.choice([split for split in SPLITS if (symbols, split) != ("words", "none")]),
        draw.choice([0, 5, 40, 90]),
        draw.choice(["rank", "rank", "training", "leftmost", "rightmost"]),
        draw.choice(["raise", "token", "drop"]),
        *(draw.random() < 0.3 for _ in range(5)),
    )
    try:
        convert(own, len(own), out)
    except hf_gpt2_port.MissingSettingError:
        assert not out.exists()
    else:
        assert_the_same(out, own.encode, own.decode)


@pytest.mark.parametrize(("merges", "order"), [(60, "leftmost"), (5, "rightmost")])
def test_a_refusal_shows_a_short_text_and_both_lists_of_ids(merges, order, out):
    own = HandWritten("bytes", "gpt4", merges, order)
    message = refusal(gpt2(vocab_size=len(own)), out, tokenizer=own)
    text, theirs, ours = (eval(line.split(":", 1)[1]) for line in message.split("\n")[1:4])
    assert len(text) < 6 and own.encode(text) == theirs != ours and "--no-tokenizer" in message


def test_two_functions_with_no_table(out):
    def encode(text):
        return [1, *(byte + 3 for byte in text.encode())]

    def decode(ids):
        return bytes(n - 3 for n in ids if n >= 3).decode(errors="replace")

    convert((encode, decode), 259, out)
    assert_the_same(out, encode, decode)


def test_a_decoder_with_no_match_is_refused_unless_it_is_left_out(out):
    own = HandWritten()
    backwards = own.encode, lambda ids: own.decode(ids[::-1])
    assert "not the text" in refusal(gpt2(vocab_size=len(own)), out, tokenizer=backwards)
    convert((own.encode, None), len(own), out)
    assert_the_same(out, own.encode, own.decode)


def test_a_rule_that_only_the_users_text_shows(out, tmp_path):
    own, model = HandWritten(), gpt2(vocab_size=len(HandWritten()))
    pair = (lambda text: own.encode(text.replace("the first of his", "his"))), own.decode
    (tmp_path / "text.txt").write_text(CORPUS[0] * 9)
    assert "the first of his" in refusal(model, out, tokenizer=pair, text=tmp_path / "text.txt")


def test_a_tokenizer_that_learns_new_words_is_left_as_it_was(out):
    stoi = {word: number for number, word in enumerate(sorted(set(TRAINING_TEXT.split())))}
    before = dict(stoi)

    def encode(text):
        print("noise")
        return [stoi.setdefault(word, len(stoi)) for word in text.split()]

    convert((encode, None), len(stoi), out)
    assert stoi == before and AutoTokenizer.from_pretrained(out).get_vocab() == before


@pytest.mark.parametrize("library", ["tokenizers", "sentencepiece"])
def test_a_wrapper_around_a_librarys_tokenizer(library, out):
    if library == "tokenizers":
        inner = ByteLevelBPETokenizer()
        inner.train_from_iterator(CORPUS, 300, special_tokens=["<p>", "<s>"], show_progress=False)
        size, encode = inner.get_vocab_size(), lambda text: [1, *inner.encode(text).ids]
    else:
        file = CASES["nanogpt-own-tokenizer"].folder / "data/own/tok.model"
        inner = sentencepiece.SentencePieceProcessor(str(file))
        size, encode = len(inner), lambda text: [1, *inner.encode(text)]
    convert((encode, inner.decode), size, out)
    assert_the_same(out, encode, None)


def test_the_proof_is_on_the_saved_folder(out, monkeypatch):
    own, save = HandWritten(is_lower=True, unknown="token"), saving.save_folder

    def save_without_normaliser(checkpoint, folder, *rest):
        save(checkpoint, folder, *rest)
        edit_json(folder / "tokenizer.json", normalizer=None)

    monkeypatch.setattr(saving, "save_folder", save_without_normaliser)
    assert "it gives the ids" in refusal(gpt2(vocab_size=len(own)), out, tokenizer=own)


@pytest.mark.parametrize("choices", [{"has_ends": True}, {"symbols": "words", "split": "words"}])
def test_a_matched_folder_is_a_source_too(choices, out, tmp_path):
    own = HandWritten(**choices)
    convert(own, len(own), tmp_path / "first")
    hf_gpt2_port.convert(tmp_path / "first", out)
    assert_the_same(out, own.encode, own.decode)
    assert hf_gpt2_port.verify(tmp_path / "first", out).verification["tokenizer_texts"]
