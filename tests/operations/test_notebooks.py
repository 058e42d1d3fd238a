"""What a caller in Python sees."""

import pytest
import torch

import hf_gpt2_port
from hf_gpt2_port import UsageError
from hf_gpt2_port.plumbing.spelling import in_keywords
from tests.support.cases import CASES, TOLERANCE

CASE = CASES["transformer-lm"]
KEYWORDS = dict.fromkeys(("n_head", "format", "tokenizer", "ignore_setting", "model"), False)


def test_a_result_shows_as_its_summary(out):
    report = hf_gpt2_port.convert(CASE.source, out)
    for result in (report, hf_gpt2_port.push(out, "me/model", dry_run=True)):
        assert repr(result) == str(result)
        assert "{" not in repr(result)


def test_an_error_names_keywords_and_a_call(out):
    with pytest.raises(hf_gpt2_port.MissingSettingError) as caught:
        hf_gpt2_port.convert(CASES["scratch-lora"].source, out)
    assert "lora_scale=" in str(caught.value)
    assert "--" not in str(caught.value)


@pytest.mark.parametrize(
    ("flags", "keywords"),
    [
        ("Pass --n-head with the number.", "Pass n_head= with the number."),
        ("Pass --tokenizer or --no-tokenizer.", "Pass tokenizer= or tokenizer=False."),
        ("Pass --format a or --format b-c.", "Pass format='a' or format='b-c'."),
        ("pass --ignore-setting KEY for it", "pass ignore_setting=KEY for it"),
        ("Pass --tokenizer 'my dir/t.json'.", "Pass tokenizer='my dir/t.json'."),
        ("Pass --overwrite again.", "Pass overwrite=True again."),
        ("the one that --model builds.", "the one that model= builds."),
        (
            "Run:\n    gpt2-port convert -i 'a b' -o OUT --model 'm.py:M(x=\"y\")'\nor not",
            "Run:\n    convert('a b', OUT, model='m.py:M(x=\"y\")')\nor not",
        ),
        ("models--org--model/--format/x, --ckpt-format y", None),
    ],
)
def test_spelling(flags, keywords):
    assert in_keywords(flags, KEYWORDS | {"overwrite": True}) == (keywords or flags)


@pytest.mark.parametrize(
    "device_map",
    ["auto", "sequential", "cpu", torch.device("cpu"), {"transformer": "cpu", "lm_head": "cpu"}],
    ids=str,
)
def test_load_places_the_model(device_map):
    model = hf_gpt2_port.load(CASE.source, device_map=device_map)
    assert model.hf_device_map
    assert model.lm_head.weight is model.transformer.wte.weight
    assert CASE.error(model.cpu()) < TOLERANCE


def test_load_really_moves_it():
    assert {
        p.device.type for p in hf_gpt2_port.load(CASE.source, device_map="meta").parameters()
    } == {"meta"}


@pytest.mark.parametrize(
    "device_map", ["abacus", "cuda:99", {"lm_head": "cpu"}, {"": "disk"}], ids=str
)
def test_a_device_map_that_cannot_be_used(device_map):
    with pytest.raises(UsageError, match="device_map="):
        hf_gpt2_port.load(CASE.source, device_map=device_map)
