"""The tokenizers that people have in a notebook, and the characters of a training text."""

import pytest
import tiktoken
from tokenizers import ByteLevelBPETokenizer
from transformers import AutoTokenizer, PreTrainedTokenizerFast

import hf_gpt2_port
from hf_gpt2_port.tokenization.letters import LETTERS
from hf_gpt2_port.tokenization.split_patterns import GPT2_PATTERNS
from tests.support.cases import refusal
from tests.support.models import gpt2

TEXT = "It's 1234567 o'clock,  and the clock's\n\nhands \n stand  still. Grüße!  \n"
CHARS = sorted(set(TEXT))
DIGITS_BY_THREE = r"(?i:'s)|[^\r\n\p{L}\p{N}]?+\p{L}++|\p{N}{1,3}+| ?[^\s\p{L}\p{N}]++|\s++$|\s"


def written(tokenizer, rows, out, **options):
    report = hf_gpt2_port.convert(gpt2(vocab_size=rows), out, tokenizer=tokenizer, **options)
    return AutoTokenizer.from_pretrained(out), report


@pytest.fixture(scope="module")
def trained():
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([TEXT] * 3, vocab_size=290, show_progress=False)
    return tokenizer


@pytest.mark.parametrize(
    "table", [CHARS, dict(enumerate(CHARS)), {c: n for n, c in enumerate(CHARS)}], ids=type
)
def test_a_table_of_characters(table, out):
    tokenizer, _ = written(table, len(CHARS), out)
    assert tokenizer.encode(TEXT) == [CHARS.index(c) for c in TEXT]
    assert tokenizer.decode(tokenizer.encode(TEXT)) == TEXT


def test_special_tokens_among_characters(out):
    tokenizer, _ = written(["<pad>", "<EOS>", "a", "<"], 4, out)
    assert tokenizer.encode("a<<EOS>") == [2, 3, 1]
    assert (tokenizer.pad_token_id, tokenizer.eos_token_id) == (0, 1)


def test_a_table_of_words_needs_its_rule(out):
    words = ["the", "cat", "sat.", "<pad>"]
    assert "does not show how a text is split" in refusal(gpt2(vocab_size=4), out, tokenizer=words)
    tokenizer, report = written(words, 4, out, split_pattern="whitespace")
    assert tokenizer.encode("the cat\nsat.") == [0, 1, 2] and "raises an error" in str(report)
    assert tokenizer.decode([0, 1]) == "the cat" and '"the "' in report.usage
    with pytest.raises(Exception, match="UNK"):
        tokenizer.encode("the cat,")


def test_words_by_a_regex_with_a_token_for_the_unknown(out):
    tokenizer, _ = written(["the", "<unk>", "cat", "."], 4, out, split_pattern=r"\w+|\S")
    assert tokenizer.encode("the cat sat.") == [0, 2, 1, 3]


@pytest.mark.parametrize(
    ("table", "words"),
    [
        (["a", "a"], "different strings"),
        ([], "different strings"),
        ({"a": 0, "b": 0}, "different strings"),
        (["a", " the"], "pieces of words"),
        ([chr(256 + n) for n in range(30, -67, -1)], "has 97 tokens"),
        (type("Mine", (), {"encode": ord})(), "not a list of ids"),
    ],
)
def test_what_cannot_be_a_tokenizer(table, words, out):
    assert words in refusal(gpt2(), out, tokenizer=table)


@pytest.mark.parametrize("kind", ["implementation", "tokenizers", "transformers"])
def test_a_librarys_object(kind, trained, out):
    given = {
        "implementation": trained,
        "tokenizers": trained._tokenizer,
        "transformers": PreTrainedTokenizerFast(tokenizer_object=trained._tokenizer, pad_token="!"),
    }[kind]
    tokenizer, report = written(given, 290, out)
    assert tokenizer.encode("the clock's hands") == trained.encode("the clock's hands").ids
    assert (tokenizer.pad_token == "!") == (kind == "transformers") and not report.source_files


@pytest.mark.parametrize("pattern", [*GPT2_PATTERNS, DIGITS_BY_THREE])
def test_a_tiktoken_encoding(pattern, trained, out):
    ranks = {bytes(map(LETTERS.index, token)): n for token, n in trained.get_vocab().items()}
    special = {"<|endoftext|>": len(ranks)}
    encoding = tiktoken.Encoding(
        "a", pat_str=pattern, mergeable_ranks=ranks, special_tokens=special
    )
    tokenizer, report = written(encoding, len(ranks) + 1, out)
    text = f"{TEXT}<|endoftext|>{TEXT[::-1]}"
    assert tokenizer.encode(text) == encoding.encode(text, allowed_special="all")
    assert tokenizer.decode(tokenizer.encode(text)) == text
    assert (report.tokenizer["kind"] == "byte-level BPE") == (pattern in GPT2_PATTERNS)


@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("is_mark_a_token", [False, True])
def test_characters_of_a_text_however_it_was_saved(mark, newline, is_mark_a_token, out, tmp_path):
    path = tmp_path / "input.txt"
    path.write_text(mark + TEXT, encoding="utf-8", newline=newline)
    tokenizer, _ = written(
        None, len(CHARS) + (is_mark_a_token and bool(mark)), out, characters=path
    )
    assert tokenizer.encode(TEXT) == [CHARS.index(c) for c in TEXT]


def test_characters_of_another_text_are_refused(out, tmp_path):
    path, model = tmp_path / "input.txt", gpt2(vocab_size=len(CHARS) + 1)
    assert "is not a file" in refusal(model, out, characters=path)
    path.write_text(TEXT, encoding="utf-16")
    assert "not UTF-8" in refusal(model, out, characters=path)
    path.write_text(TEXT, encoding="utf-8")
    assert "shifts the ids" in refusal(model, out, characters=path)
    assert "Leave out" in refusal(model, out, characters=path, tokenizer=CHARS)
    hf_gpt2_port.convert(model, out, characters=path, extra_tokens=["<end>"])
    assert AutoTokenizer.from_pretrained(out).encode("<end>") == [len(CHARS)]
