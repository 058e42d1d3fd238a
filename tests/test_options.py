"""Each option is declared once, and a wrong one is our own error before any work starts."""

import inspect

import pytest

import hf_gpt2_port
from hf_gpt2_port import GPTModel, UsageError
from hf_gpt2_port.cli.parser import build_parser
from hf_gpt2_port.operations.download import download
from tests.support.cases import CASES

SOURCE = CASES["mingpt"].source
CALLS = {
    hf_gpt2_port.convert: {"source": SOURCE, "output": "out"},
    hf_gpt2_port.export: {"source": SOURCE, "output": "out", "to": "scratch"},
    hf_gpt2_port.inspect: {"source": SOURCE},
    hf_gpt2_port.load: {"source": SOURCE},
    hf_gpt2_port.score: {"source": SOURCE},
    hf_gpt2_port.verify: {"source": SOURCE, "folder": "out"},
    hf_gpt2_port.push: {"folder": "out", "repo_id": "account/model"},
    hf_gpt2_port.download_and_load_gpt2: {"model_size": "124M", "models_dir": "models"},
    GPTModel.from_checkpoint: {"source": SOURCE},
}
for_functions = pytest.mark.parametrize("function", CALLS, ids=lambda f: f.__name__)


@pytest.fixture(autouse=True)
def _nothing_is_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    assert not list(tmp_path.iterdir())


@for_functions
@pytest.mark.parametrize("value", [object(), {1.5}, b"bytes", 1j], ids=lambda v: type(v).__name__)
def test_a_value_of_the_wrong_type_is_a_usage_error(function, value):
    for name in inspect.signature(function).parameters:
        named = "" if name in CALLS[function] else name.replace("_", ".")
        with pytest.raises(UsageError, match=named or None):
            function(**CALLS[function] | {name: value})


@for_functions
def test_a_wrong_or_missing_keyword_is_a_usage_error(function):
    with pytest.raises(UsageError, match="no option 'heads'"):
        function(**CALLS[function], heads=4)
    with pytest.raises(UsageError, match="missing"):
        function()


@pytest.mark.parametrize(
    "options",
    [
        {"n_head": "4"},
        {"n_head": True},
        {"lora_scale": "2"},
        {"overwrite": "no"},
        {"tokenizer": True},
        {"rename": [("a", "b")]},
        {"pad_vocab": 500.0},
        {"language": ["de", None]},
        {"prompt": ["To be"]},
    ],
    ids=str,
)
def test_a_likely_slip_names_its_option(options):
    with pytest.raises(UsageError, match=f"{next(iter(options))}=? must be"):
        hf_gpt2_port.convert(SOURCE, "out", **options)


def test_none_is_the_default_of_every_option(tmp_path_factory):
    _, _, *names = inspect.signature(hf_gpt2_port.convert).parameters
    output = tmp_path_factory.mktemp("out")
    hf_gpt2_port.convert(SOURCE, output, **dict.fromkeys(names))
    CASES["mingpt"].assert_loads_from(output)


def test_each_command_has_a_flag_for_every_keyword_of_its_function():
    for name, command in build_parser()._subparsers._group_actions[0].choices.items():
        function = download if name == "download" else getattr(hf_gpt2_port, name)
        flags = {action.dest for action in command._actions} - {"help", "json"}
        assert flags == inspect.signature(function).parameters.keys() - {
            "progress",
            "call",
            "script_args",
        }
