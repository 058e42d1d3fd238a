"""From text to label, called as the summary says, against the book's way of classifying."""

import pytest
import torch
from tokenizers import ByteLevelBPETokenizer

import hf_gpt2_port
from tests.support.cases import CASES, refusal
from tests.support.models import book_model, randomised, saved

VOCABULARY, END_OF_TEXT, LENGTH = CASES["hf-flax"].folder, 400, 12
TEXTS = [
    "You won!",
    "ÿ",
    "Call me when you are home, and bring the King of Denmark with you",
    "ok",
    "to be",
]


@pytest.fixture
def classifier(tmp_path):
    model = book_model(vocab_size=401)
    model.out_head = randomised(torch.nn.Linear(16, 2), seed=3)
    return model, saved(model.state_dict(), tmp_path / "review_classifier.pth")


def as_the_book_does(model, text):
    encoder = ByteLevelBPETokenizer(str(VOCABULARY / "vocab.json"), str(VOCABULARY / "merges.txt"))
    ids = encoder.encode(text).ids[:LENGTH]
    scores = model(torch.tensor([ids + [END_OF_TEXT] * (LENGTH - len(ids))]))[0, -1].softmax(-1)
    return {
        "label": ["ham", "spam"][scores.argmax()],
        "score": pytest.approx(scores.max().item(), abs=1e-5),
    }


@pytest.mark.parametrize("known_length", [True, False])
def test_the_summarys_call_agrees_with_the_book(known_length, classifier, out):
    model, path = classifier
    options = {"padded_length": LENGTH} if known_length else {}
    report = hf_gpt2_port.convert(
        path, out, n_head=4, tokenizer=VOCABULARY, labels="ham,spam", prompt=TEXTS[0], **options
    )
    names = {}
    exec(report.usage, names)
    expected = [as_the_book_does(model, text) for text in TEXTS]
    if known_length:
        assert f'padding="max_length", truncation=True, max_length={LENGTH}' in report.usage
        assert report.sample == f"{TEXTS[0]} -> {expected[0]['label']}"
        for batch_size in (1, 3):
            assert (
                names["classify"](
                    TEXTS, padding="max_length", truncation=True, batch_size=batch_size
                )
                == expected
            )
    else:
        assert "--padded-length" in str(report)
        assert names["labels"](TEXTS, LENGTH) == expected
    assert report.usage.splitlines()[-1] in (out / "README.md").read_text()


def test_converting_it_again_keeps_how_it_is_called(classifier, out, tmp_path):
    first = hf_gpt2_port.convert(
        classifier[1], out, n_head=4, tokenizer=VOCABULARY, padded_length=LENGTH
    )
    second = hf_gpt2_port.convert(out, tmp_path / "again")
    assert first.usage.splitlines()[-1] == second.usage.splitlines()[-1]
    assert (out / "config.json").read_text() == (tmp_path / "again" / "config.json").read_text()


@pytest.mark.parametrize("options", [{"labels": ["one"]}, {"labels": "a,a"}, {"padded_length": 17}])
def test_options_that_do_not_fit_the_classifier(options, classifier, out):
    assert f"--{next(iter(options)).replace('_', '-')}" in refusal(
        classifier[1], out, n_head=4, **options
    )
