"""Our errors can leave a worker process, and our own mistakes are never called damage."""

import pickle

import pytest

import hf_gpt2_port
from hf_gpt2_port import errors
from hf_gpt2_port.containers import torch_pickles
from hf_gpt2_port.live.running import RunError
from hf_gpt2_port.live.tracing.refusals import seen
from tests.support.cases import CASES

EXAMPLES = [
    *(
        kind("A finding.", "Some advice.")
        for kind in (
            *(errors.PortError, errors.UsageError, errors.CheckpointError, errors.OutputError),
            *(errors.MissingSettingError, errors.NetworkError, errors.OutOfMemoryError, RunError),
        )
    ),
    errors.VerificationError("It differs:", ["here", "there"]),
    errors.IncompleteRunError("One failed.", run=[1]),
    seen("rotary positions", "blocks.0"),
]


def subclasses(kind):
    return {kind, *(each for inner in kind.__subclasses__() for each in subclasses(inner))}


def test_every_error_has_an_example():
    assert set(map(type, EXAMPLES)) == subclasses(errors.PortError)


@pytest.mark.parametrize("error", EXAMPLES, ids=lambda error: type(error).__name__)
def test_an_error_survives_pickling(error):
    again = pickle.loads(pickle.dumps(error))
    assert (type(again), str(again), vars(again)) == (type(error), str(error), vars(error))


@pytest.mark.parametrize("mistake", [lambda: None, lambda *_: None.absent])
def test_a_mistake_in_a_parser_is_not_damage(mistake, monkeypatch):
    monkeypatch.setattr(torch_pickles.Unpickler, "_strided", mistake)
    with pytest.raises((TypeError, AttributeError)):
        hf_gpt2_port.inspect(CASES["nanogpt-char"].source)
