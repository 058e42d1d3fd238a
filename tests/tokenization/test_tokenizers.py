import json

import pytest
import sentencepiece
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoTokenizer

import hf_gpt2_port
from tests.support.cases import CASES, refusal

SP_MODEL = CASES["transformer-lm-2019"].folder / "sp.model"
WORDS = st.sampled_from(
    [
        *("the", "King", "of", "Straße", "Bär", "ﬁrst", "☃", "日本", "e", "…", "'", "."),
        *(" ", "  ", "\t", "\n", "\r\n", "\xa0", "<endofline>", "<|unused_400|>"),
    ]
)


@pytest.fixture(scope="module")
def german(tmp_path_factory):
    out = tmp_path_factory.mktemp("german") / "out"
    hf_gpt2_port.convert(CASES["transformer-lm-2019"].source, out)
    return AutoTokenizer.from_pretrained(out), sentencepiece.SentencePieceProcessor(str(SP_MODEL))


@settings(derandomize=True, deadline=None, max_examples=300, database=None)
@given(st.lists(WORDS, max_size=20).map("".join))
def test_ids_are_sentencepieces_line_by_line(german, text):
    tokenizer, processor = german
    expected = [number for line in text.split("\n") for number in (*processor.encode(line), 1)][:-1]
    assert tokenizer(text, verbose=False)["input_ids"] == expected


def test_decoding_keeps_line_breaks_and_special_ids_agree(german):
    tokenizer, _ = german
    text = "Der Bär läuft.\nThe King\n\nis here"
    assert tokenizer.decode([*tokenizer(text)["input_ids"], 2], skip_special_tokens=True) == text
    assert (tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id) == (2, 2, 0)


def test_a_token_added_later_lands_past_the_padding(out):
    hf_gpt2_port.convert(CASES["transformer-lm"].source, out)
    tokenizer = AutoTokenizer.from_pretrained(out)
    tokenizer.add_tokens(["<new>"])
    assert tokenizer.convert_tokens_to_ids("<new>") == 50257


@pytest.mark.parametrize("text", ["be<bot>or", "be <bot> or", "be\n<bot>or"])
@pytest.mark.parametrize("name", ["transformer-lm-2019", "transformer-lm-tf"])
def test_a_token_added_later_is_found_anywhere_in_a_text(name, text, out):
    hf_gpt2_port.convert(CASES[name].source, out)
    tokenizer = AutoTokenizer.from_pretrained(out)
    before, after = (tokenizer(part)["input_ids"] for part in text.split("<bot>"))
    tokenizer.add_tokens(["<bot>"])
    assert tokenizer(text)["input_ids"] == [*before, len(tokenizer) - 1, *after]


def test_a_character_outside_the_table_raises_as_in_nanogpt(out):
    hf_gpt2_port.convert(CASES["nanogpt-char"].source, out)
    tokenizer = AutoTokenizer.from_pretrained(out)
    assert tokenizer.decode(tokenizer("To be ,\n or")["input_ids"]) == "To be ,\n or"
    with pytest.raises(Exception, match="not in the table"):
        tokenizer("☃")


@pytest.mark.parametrize(
    ("name", "path"),
    [
        ("transformer-lm", "sp.model"),
        ("transformer-lm", ""),
        ("nanogpt-char", "data/shakespeare_char/meta.pkl"),
        ("hf-flax", "tokenizer.json"),
        ("hf-tf-h5", ""),
        ("openai-tf", "vocab.bpe"),
        ("keras-hub", ""),
    ],
)
def test_a_tokenizer_can_be_given_as_a_file_or_a_folder(name, path, out):
    hf_gpt2_port.convert(CASES["megatron-v3"].source, out, tokenizer=CASES[name].folder / path)
    tokenizer = AutoTokenizer.from_pretrained(out)
    assert all(
        tokenizer(s["text"], verbose=False)["input_ids"] == s["ids"]
        for s in CASES[name].facts["texts"]
    )
    suppressed = json.loads((out / "generation_config.json").read_text())["suppress_tokens"]
    assert suppressed == list(range(CASES[name].facts["vocab_size"], 512))


@pytest.mark.parametrize(
    "model",
    [
        models.WordPiece({"[UNK]": 0, "to": 1, "be": 2, "##s": 3}, unk_token="[UNK]"),
        models.Unigram([("<unk>", 0.0), ("to", -1.0), ("be", -2.0), ("s", -3.0)], 0, False),
    ],
    ids=["WordPiece", "Unigram"],
)
def test_any_tokenizer_json_keeps_its_own_rules(model, tmp_path, out):
    own = Tokenizer(model)
    own.pre_tokenizer = pre_tokenizers.Whitespace()
    own.add_special_tokens(["<end>"])
    own.save(str(tmp_path / "mine.json"))
    hf_gpt2_port.convert(CASES["mingpt"].source, out, tokenizer=tmp_path / "mine.json")
    assert AutoTokenizer.from_pretrained(out)("to bes <end>")["input_ids"] == [1, 2, 3, 4]


def test_merges_cut_off_at_the_end_of_a_line(tmp_path, out):
    merges = CASES["openai-tf-half"].copy(tmp_path / "in") / "vocab.bpe"
    merges.write_bytes(b"".join(merges.read_bytes().splitlines(keepends=True)[:-1]))
    assert "vocab.bpe is damaged: it is truncated" in refusal(tmp_path / "in", out)


def test_special_tokens_of_2019_are_numbered_on(tmp_path, out):
    folder = CASES["hf-legacy-bin"].copy(tmp_path / "in")
    (folder / "special_tokens.txt").write_text("<speaker1>\n<speaker2>\n")
    hf_gpt2_port.convert(CASES["megatron-v3"].source, out, tokenizer=folder)
    assert AutoTokenizer.from_pretrained(out)("<speaker2><speaker1>")["input_ids"] == [402, 401]
