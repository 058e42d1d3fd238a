"""Tokenizers that their authors saved as data: in the checkpoint, beside it, or by a library."""

import json
import pickle
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer

import hf_gpt2_port
from tests.support.cases import ROOT, refusal
from tests.support.models import gpt2, saved

REPORTED = ROOT / "tests" / "reported"
CHARS = ["<pad>", *"zyxwvutsrqponm é日\n", "<eos>", *"abcdefghijk"]
STOI = {token: number for number, token in enumerate(CHARS)}
ITOS = dict(enumerate(CHARS))
TEXT = "a fox\n日 é"
SHAPES = {
    "list": CHARS,
    "stoi": STOI,
    "itos": ITOS,
    "pairs": list(STOI.items()),
    "nested": {"version": 2, "data": {"a": STOI, "b": ITOS, "names": ["train", "val"]}},
}


def reported(name):
    """Copy a case's input to the current folder, and return its source and options."""
    shutil.copytree(REPORTED / name / "input", ".", dirs_exist_ok=True)
    if Path("net.py").exists():
        return "model.pt", {"model": "net.py:Net(52)"}
    return "ckpt.pt" if Path("ckpt.pt").exists() else ".", {}


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(_outside_this_project, tmp_path, monkeypatch):
    (tmp_path / "run").mkdir()
    monkeypatch.chdir(tmp_path / "run")


def checkpoint(rows=None, **beside):
    state = gpt2(vocab_size=rows or len(CHARS)).state_dict()
    return saved({"model": state, "n_head": 4, **beside}, Path("model.pt"))


def converted(source, out, **options):
    report = hf_gpt2_port.convert(source, out, n_head=4, overwrite=True, **options)
    return report, AutoTokenizer.from_pretrained(out)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("table-inside-checkpoint", {}),
        ("table-as-json", {}),
        ("table-as-json", {"tokenizer": "chars.json"}),
        ("table-as-json", {"tokenizer": "char_tokenizer.json"}),
        ("table-as-json", {"tokenizer": "vocab.json"}),
        ("minbpe-regex", {}),
        ("minbpe-regex", {"tokenizer": "tok.model"}),
        ("tiktoken-pickle", {}),
        ("tiktoken-pickle", {"tokenizer": "tokenizer/tokenizer.pkl"}),
        ("bytes-vocab-merges-pickles", {"split_pattern": "gpt2"}),
        ("bytes-vocab-merges-pickles", {"split_pattern": "gpt2", "tokenizer": "vocab.pkl"}),
        ("bytes-vocab-merges-pickles", {"split_pattern": "gpt2", "tokenizer": "merges.pkl"}),
        ("vocab-merges-other-pattern", {"split_pattern": "gpt4"}),
        ("vocab-merges-other-pattern", {"split_pattern": "gpt4", "tokenizer": "."}),
        ("word-list-vocab-txt", {"split_pattern": "whitespace"}),
    ],
)
def test_a_reported_tokenizer_gives_its_own_ids(name, options, out):
    source, needed = reported(name)
    hf_gpt2_port.convert(source, out, **needed, **options)
    tokenizer = AutoTokenizer.from_pretrained(out)
    for each in json.loads((REPORTED / name / "case.json").read_text(encoding="utf-8"))["texts"]:
        assert tokenizer.encode(each["text"]) == each["ids"]
    expected = load_file(REPORTED / name / "expected.safetensors")
    logits = hf_gpt2_port.load(out)(expected["input_ids"]).logits
    assert torch.allclose(
        logits[..., : expected["logits"].shape[-1]], expected["logits"], atol=5e-5
    )
    assert hf_gpt2_port.inspect(out).tokenizer["tokens"] >= max(each["ids"])


@pytest.mark.parametrize(
    ("name", "options", "words"),
    [
        (
            "table-inside-checkpoint",
            {"characters": "input.txt", "extra_tokens": ["<pad>", "<eos>"]},
            "contradicts --characters",
        ),
        ("table-inside-checkpoint", {"characters": "input.txt"}, "Leave out --characters"),
        ("charbpe-vocab-merges", {}, "not byte-level"),
        ("charbpe-vocab-merges", {"tokenizer": "vocab.json"}, "not byte-level"),
        ("vocab-merges-other-pattern", {}, "--split-pattern"),
        ("vocab-merges-other-pattern", {"tokenizer": "merges.txt"}, "--split-pattern"),
        ("bytes-vocab-merges-pickles", {}, "--split-pattern"),
        ("word-list-vocab-txt", {}, "is a table of words"),
        ("word-list-vocab-txt", {"tokenizer": "vocab.txt"}, "is a table of words"),
        ("youtokentome", {"tokenizer": "yt.model"}, "is a YouTokenToMe model"),
        ("subword-nmt", {"tokenizer": "bpe.codes"}, "subword-nmt's list of merges"),
        ("subword-nmt", {"tokenizer": "vocab.txt"}, "subword-nmt's list of tokens"),
    ],
)
def test_a_reported_tokenizer_that_leaves_something_open(name, options, words, out):
    source, needed = reported(name)
    message = refusal(source, out, **needed, **options)
    assert words in message and "damaged" not in message


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("unread-tokenizer-in-subfolder", "yt.model (a YouTokenToMe model)"),
        ("youtokentome", "yt.model (a YouTokenToMe model)"),
        ("subword-nmt", "bpe.codes (subword-nmt's list of merges)"),
    ],
)
def test_a_reported_tokenizer_that_we_cannot_read_is_named(name, words, out):
    report = hf_gpt2_port.convert(reported(name)[0], out)
    assert report.tokenizer is None and words in str(report.limits)
    assert str(report).startswith("MISSING") and "--tokenizer" in str(report).split("Found")[0]


@pytest.mark.parametrize(
    ("name", "counts"), [("bpe", True), ("my_tokenizer", True), ("tiktok-clone", False)]
)
def test_a_folder_beside_the_source_counts_if_it_is_named_for_a_tokenizer(name, counts):
    reported("unread-tokenizer-in-subfolder")
    Path("bpe").rename(name)
    report = hf_gpt2_port.convert("model", "out")
    assert (report.tokenizer is None) == ("yt.model" in str(report.limits)) == counts


def test_a_tokenizer_that_was_left_out_on_purpose_is_not_missing(out):
    assert "MISSING" not in str(hf_gpt2_port.convert(checkpoint(), out, n_head=4, tokenizer=False))


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("place", ["inside", "any.json", "any.pkl"])
def test_a_table_is_known_by_its_shape(shape, place, out):
    table = SHAPES[shape]
    if place != "inside":
        is_json = place.endswith("json")
        Path(place).write_bytes(json.dumps(table).encode() if is_json else pickle.dumps(table))
    report, tokenizer = converted(checkpoint(**{"x": table} if place == "inside" else {}), out)
    assert tokenizer.encode(TEXT) == [STOI[c] for c in TEXT]
    assert tokenizer.decode([STOI[c] for c in TEXT]) == TEXT
    assert (tokenizer.pad_token_id, tokenizer.eos_token_id) == (0, STOI["<eos>"])
    assert report.tokenizer["compared_with"] is None and "no code or library" in str(report)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_table_that_was_saved_on_windows(encoding, out, tmp_path):
    text = json.dumps(ITOS, indent=2, ensure_ascii=False)
    Path("table.json").write_text(text, encoding="utf-8")
    converted(checkpoint(), tmp_path / "clean")
    Path("table.json").write_text(text, encoding=encoding, newline="\r\n")
    for options in ({}, {"tokenizer": "table.json"}):
        converted("model.pt", out, **options)
        assert (out / "tokenizer.json").read_bytes() == (
            tmp_path / "clean" / "tokenizer.json"
        ).read_bytes()


def test_a_table_in_a_windows_code_page_is_never_misread(out):
    table = [token.replace("日", "ü") for token in CHARS]
    Path("chars.json").write_text(json.dumps(table, ensure_ascii=False), encoding="cp1252")
    assert "UTF-8" in refusal(checkpoint(), out, n_head=4, tokenizer="chars.json")
    assert "chars.json" in str(hf_gpt2_port.convert("model.pt", out, n_head=4).limits)


def test_tables_that_disagree_are_a_question(out):
    Path("a.json").write_text(json.dumps(CHARS))
    Path("b.json").write_text(json.dumps(CHARS[::-1]))
    assert "they disagree" in refusal(checkpoint(), out, n_head=4)
    assert converted("model.pt", out, tokenizer="a.json")[1].encode("a") == [STOI["a"]]
    Path("a.json").unlink()
    assert "they disagree" in refusal(checkpoint(stoi=STOI), out, n_head=4, overwrite=True)
    assert "contradicts" in refusal("model.pt", out, n_head=4, tokenizer="b.json", overwrite=True)


def test_a_table_of_another_size_is_not_taken(out):
    report = hf_gpt2_port.convert(checkpoint(rows=96, stoi=STOI), out, n_head=4)
    assert report.tokenizer is None and "stoi in model.pt" in str(report.dropped)


def test_a_set_has_no_order_and_so_is_no_table(out):
    assert hf_gpt2_port.convert(checkpoint(chars=set(CHARS)), out, n_head=4).tokenizer is None


@pytest.mark.parametrize(
    ("tokens", "kind"), [("{}", "table of words"), ("{}</w>", "pieces of words")]
)
def test_a_table_of_longer_tokens_is_a_question(tokens, kind, out):
    table = [tokens.format(f"w{number}") for number in range(len(CHARS))]
    assert kind in refusal(checkpoint(vocab=table), out, n_head=4)


@pytest.mark.parametrize("merges", [None, "", "#version: 0.2\n"])
def test_a_vocab_json_of_characters_needs_no_merges(merges, out):
    Path("vocab.json").write_text(json.dumps(STOI))
    if merges is not None:
        Path("merges.txt").write_text(merges)
    assert converted(checkpoint(), out)[1].encode(TEXT) == [STOI[c] for c in TEXT]


@pytest.mark.parametrize("merge", ["97 999", "97", "a b"])
def test_a_damaged_minbpe_file(merge, out):
    Path("tok.model").write_text(f"minbpe v1\n\n0\n97 98\n{merge}\n")
    assert "damaged" in refusal(checkpoint(rows=258), out, n_head=4, tokenizer="tok.model")


def test_minbpes_basic_tokenizer_does_not_split_and_has_its_special_tokens(out):
    text = "minbpe v1\n\n1\n<|endoftext|> 258\n97 32\n256 98\n"
    Path("tok.model").write_text(text, encoding="utf-8-sig", newline="\r\n")
    _, tokenizer = converted(checkpoint(rows=259), out)
    assert tokenizer.encode("a ba<|endoftext|>") == [257, 97, 258]


def test_a_model_that_only_guesses_on_the_text_is_refused(out):
    Path("text.txt").write_text(TEXT * 40, encoding="utf-8")
    message = refusal(checkpoint(stoi=STOI), out, n_head=4, text="text.txt")
    assert "no better than guessing" in message and "leave out --text" in message
