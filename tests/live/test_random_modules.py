"""Any way of writing a GPT-2 converts exactly, and any other feature is refused by its name."""

import os

import pytest
import torch
from transformers.activations import ACT2FN

import hf_gpt2_port
from hf_gpt2_port import CheckpointError
from tests.support.home_made import FEATURES, WAYS, Choices, HomeMade

SEEDS = int(os.environ.get("RANDOM_MODULES", "40"))


def assert_is_exact_or_named(choices):
    module = HomeMade(choices)
    if choices.feature:
        with pytest.raises(CheckpointError, match=FEATURES[choices.feature]) as raised:
            hf_gpt2_port.load(module)
        assert str(raised.value).count("\n  - ") == 1, "another feature was named too"
        return
    if choices.activation == "hardswish" and "hardswish" not in ACT2FN:
        with pytest.raises(hf_gpt2_port.PortError, match="lacks the activation"):
            hf_gpt2_port.load(module)
        return
    rows, context, _, _ = choices.sizes
    ids = torch.randint(rows, (context,), generator=torch.Generator().manual_seed(choices.seed))
    converted = hf_gpt2_port.load(module)
    assert converted.config.n_positions == context
    expected = module.log_probabilities(ids)
    found = converted(ids[None]).logits[0, -len(expected) :].log_softmax(-1)
    assert (found - expected).abs().max() < 1e-4


@pytest.mark.parametrize(
    ("name", "way"),
    [
        (name, way)
        for name, ways in WAYS.items()
        for way in dict.fromkeys(ways)
        if way != getattr(Choices, name)
    ],
    ids=str,
)
def test_each_way_converts_exactly(name, way):
    assert_is_exact_or_named(Choices(**{name: way}))


@pytest.mark.parametrize("feature", FEATURES)
def test_each_feature_is_named(feature):
    assert_is_exact_or_named(Choices(feature=feature))


@pytest.mark.parametrize("seed", range(SEEDS))
def test_any_mixture(seed):
    assert_is_exact_or_named(Choices.drawn(seed))
