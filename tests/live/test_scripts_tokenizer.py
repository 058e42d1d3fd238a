"""The tokenizer of a training script, and `--tokenizer FILE:EXPRESSION`."""

import pickle
import shlex
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer

from hf_gpt2_port.cli import main
from tests.support.models import gpt2
from tests.support.scripts import FOUR, MODEL, SETTINGS, TEXT, TRAINING, converts, script, stops

CHARS = sorted(set(TEXT))
# In another order than `chars`, which the script has too.
BACKWARDS = """
class Letters:
    def __init__(self, text):
        self.itos = sorted(set(text), reverse=True)
    def encode(self, text):
        return [self.itos.index(c) for c in text]
    def decode(self, ids):
        return "".join(self.itos[n] for n in ids)
"""
BUILT = "letters = Letters(open('input.txt').read())"
FUNCTIONS = """
stoi = {c: n for n, c in enumerate(reversed(chars))}
def encode(text, stoi):
    return [stoi[c] for c in text]
"""
IN_MAIN = """
def main():
    letters = Letters(open('input.txt').read())
    Tiny(4).to(device)(torch.tensor([letters.encode("fox")]))
main()
"""


def ids_of_fox(folder=None):
    return AutoTokenizer.from_pretrained(folder or Path.cwd().with_name("converted")).encode("fox")


FORWARD, BACKWARD = ([table.index(c) for c in "fox"] for table in (CHARS, CHARS[::-1]))


@pytest.mark.parametrize(
    "parts",
    [(BACKWARDS, BUILT, TRAINING), (FUNCTIONS, TRAINING), (BACKWARDS, IN_MAIN)],
    ids=["object", "functions", "in a function that has returned"],
)
def test_the_scripts_own_tokenizer_needs_no_flag(parts, model):
    summary = converts(model, script(SETTINGS, FOUR, MODEL, *parts), n_head=4)
    assert ids_of_fox() == BACKWARD and "the same ids as the tokenizer's own code" in summary


def test_it_wins_over_characters(model):
    given = script(SETTINGS, FOUR, MODEL, BACKWARDS, BUILT, TRAINING)
    assert "--characters was not used" in converts(model, given, characters="input.txt")
    assert ids_of_fox() == BACKWARD


def test_a_table_that_the_script_has_only_read(model):
    Path("data").mkdir()
    Path("data/meta.pkl").write_bytes(pickle.dumps({"itos": dict(enumerate(CHARS[::-1]))}))
    size = "import pickle; chars = range(len(pickle.load(open('data/meta.pkl', 'rb'))['itos']))"
    converts(model, script(SETTINGS, size, FOUR, MODEL, TRAINING))
    assert ids_of_fox() == BACKWARD


def test_one_of_another_size_is_passed_over(model):
    small = "letters = Letters('abcdefghij'); chars = range(len(chars))"
    summary = converts(model, script(SETTINGS, FOUR, MODEL, BACKWARDS, small, TRAINING))
    assert summary.startswith("MISSING") and "letters in train.py was not used" in summary


def test_two_that_fit_are_a_question_which_an_expression_answers(model):
    other = "other = Letters(chars); other.itos = chars"
    given = script(SETTINGS, FOUR, MODEL, BACKWARDS, BUILT, other, TRAINING)
    assert "Two tokenizers fit" in stops(model, given)
    converts(model, given, tokenizer="train.py:other")
    assert ids_of_fox() == FORWARD


def test_the_checkpoints_table_contradicts_a_script_whose_data_has_changed(model):
    torch.save({"model": model.state_dict(), "chars": CHARS}, "model.pth")
    given = script(SETTINGS, FOUR, MODEL, BACKWARDS, BUILT, TRAINING)
    assert "they disagree" in stops(model, given)


def test_ids_in_the_order_of_a_set_are_not_those_of_training(model, monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    given = script(SETTINGS, "chars = list(set(chars))", FUNCTIONS.replace("reversed", "list"))
    given = script(Path(given).read_text(), FOUR, MODEL, TRAINING)
    assert "order of a Python set" in stops(model, given)
    torch.save({"model": model.state_dict(), "itos": CHARS[::-1]}, "model.pth")
    converts(model, given)
    assert ids_of_fox() == BACKWARD


def test_one_with_no_match_stops_the_conversion_unless_it_is_left_out(model):
    odd = FUNCTIONS.replace("in text", "in text[::-1]")
    given = script(SETTINGS, FOUR, MODEL, odd, TRAINING)
    assert "The shortest text that differs" in stops(model, given)
    assert "MISSING" not in converts(model, given, tokenizer=False)


@pytest.mark.parametrize("expression", ["", ":letters", ":(letters.encode, letters.decode)"])
def test_a_file_of_its_own_is_run_under_the_guard_and_not_as_main(expression, model):
    harm = "import os; open('model.pth', 'w').close(); os.remove('input.txt')"
    retrain = "if __name__ == '__main__': letters.itos.reverse()"
    script(BACKWARDS, BUILT, harm, retrain, name="tok.py")
    converts(model, script(SETTINGS, FOUR, MODEL, TRAINING), tokenizer=f"tok.py{expression}")
    assert ids_of_fox() == BACKWARD


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ("tok.py:absent", "could not build absent"),
        ("tok.py:3", "not a tokenizer"),
        ("tok.py:Letters(", "not valid Python"),
        ("tok.py", "No tokenizer that fits"),
        ("other.py:letters", "is not a file"),
    ],
)
def test_code_that_gives_no_tokenizer(given, words, model):
    script(BACKWARDS, name="tok.py")
    assert words in stops(model, script(SETTINGS, FOUR, MODEL, TRAINING), tokenizer=given)


def test_a_tokenizer_that_never_answers_meets_the_time_limit(model):
    slow = FUNCTIONS.replace("    return", "    while True: pass\n    return")
    given = script(SETTINGS, FOUR, MODEL, slow, TRAINING)
    assert "--time-limit" in stops(model, given, time_limit=1)


def test_on_the_command_line_with_arguments_and_no_model_flag(model):
    gpt2(vocab_size=len(CHARS)).save_pretrained("folder")
    in_main = "if __name__ == '__main__': letters = Letters(open(sys.argv[1]).read())"
    script("import sys", BACKWARDS, in_main, name="tok.py")
    assert (
        main(shlex.split("convert -i folder -o out --tokenizer tok.py:letters -- input.txt")) == 0
    )
    assert ids_of_fox("out") == BACKWARD
