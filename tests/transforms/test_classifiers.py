"""From text to label, called as the summary says, against the book's way of classifying."""

import itertools
import json

import pytest
import torch
import transformers
from tokenizers import ByteLevelBPETokenizer

import hf_gpt2_port
from tests.support.cases import CASES, edit_json, refusal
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


@pytest.fixture(params=["scratch", "transformers"])
def converted(request, classifier, tmp_path, out):
    """Straight from the book's file, or by way of a folder of transformers' that was told."""
    model, path = classifier
    if request.param == "transformers":
        hf_gpt2_port.load(path, n_head=4).save_pretrained(path := tmp_path / "plain")
    options = {"n_head": 4, "tokenizer": VOCABULARY, "labels": "ham,spam", "prompt": TEXTS[0]}
    report = hf_gpt2_port.convert(path, out, padded_length=LENGTH, **options)
    return report, [as_the_book_does(model, text) for text in TEXTS]


def test_every_call_that_truncates_agrees_with_the_book(converted, out):
    report, expected = converted
    names = {}
    exec(report.usage, names)
    assert report.sample == f"{TEXTS[0]} -> {expected[0]['label']}"
    assert report.usage.splitlines()[-1] in (out / "README.md").read_text()
    for padding, batch_size in itertools.product((False, True, "max_length"), (1, 3)):
        call = {"padding": padding, "truncation": True, "batch_size": batch_size}
        assert names["classify"](TEXTS, **call) == expected


def test_a_call_that_does_not_truncate_raises(converted, out):
    classify = transformers.pipeline("text-classification", str(out))
    for text in TEXTS:
        with pytest.raises(IndexError):
            classify(text)


def test_trainer_keeps_the_labels_and_its_folder_converts_again(converted, out, tmp_path):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(out)
    tokenizer = transformers.AutoTokenizer.from_pretrained(out)
    trainer = transformers.Trainer(
        model,
        transformers.TrainingArguments(
            tmp_path / "run", max_steps=1, learning_rate=0, save_strategy="no", use_cpu=True
        ),
        train_dataset=[tokenizer(text, truncation=True) | {"labels": 0} for text in TEXTS],
        processing_class=tokenizer,
    )
    trainer.train()
    trainer.save_model(tmp_path / "tuned")
    hf_gpt2_port.convert(tmp_path / "tuned", tmp_path / "again")
    for folder in ("tuned", "again"):
        classify = transformers.pipeline("text-classification", str(tmp_path / folder))
        assert classify(TEXTS, padding=True, truncation=True, batch_size=3) == converted[1]


def test_the_length_is_asked_for_where_a_tokenizer_would_feed_it_wrongly(classifier, out):
    options = {"n_head": 4, "tokenizer": VOCABULARY}
    assert "--padded-length" in refusal(classifier[1], out, **options)
    assert list(hf_gpt2_port.inspect(classifier[1], **options).needs) == ["--padded-length"]
    options["tokenizer"] = CASES["transformer-lm-2019"].folder
    assert "--no-tokenizer" in refusal(classifier[1], out, padded_length=LENGTH, **options)


def test_verify_notices_another_padded_length(classifier, out):
    options = {"n_head": 4, "tokenizer": VOCABULARY}
    hf_gpt2_port.convert(classifier[1], out, padded_length=LENGTH, **options)
    hf_gpt2_port.verify(classifier[1], out, **options)
    edit_json(out / "tokenizer_config.json", model_max_length=LENGTH + 1)
    with pytest.raises(hf_gpt2_port.VerificationError, match="tokenizer"):
        hf_gpt2_port.verify(classifier[1], out, **options)


def test_converting_it_again_keeps_how_it_is_called(classifier, out, tmp_path):
    first = hf_gpt2_port.convert(
        classifier[1], out, n_head=4, tokenizer=VOCABULARY, padded_length=LENGTH
    )
    second = hf_gpt2_port.convert(out, tmp_path / "again")
    assert first.model == second.model
    for name in ("config.json", "tokenizer_config.json"):
        assert json.loads((out / name).read_text()) == json.loads(
            (tmp_path / "again" / name).read_text()
        )


@pytest.mark.parametrize("options", [{"labels": ["one"]}, {"labels": "a,a"}, {"padded_length": 17}])
def test_options_that_do_not_fit_the_classifier(options, classifier, out):
    assert f"--{next(iter(options)).replace('_', '-')}" in refusal(
        classifier[1], out, n_head=4, **options
    )
