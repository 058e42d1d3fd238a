"""The plugin in docs/adding-a-format.md, installed by pip, and plugins that are broken."""

import subprocess
import sys

import pytest
import torch
from torch import nn
from transformers import AutoModelForCausalLM

import hf_gpt2_port
from hf_gpt2_port.cli import main
from hf_gpt2_port.formats import plugins, registry
from tests.support.cases import CASES, ROOT, TOLERANCE, refusal
from tests.support.models import IDS, gpt2, randomised, saved
from tests.support.pages import examples

PAGE = ROOT / "docs" / "adding-a-format.md"
(PLUGIN,) = examples(PAGE, "python")


class Layer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.q, self.k, self.v, self.mix = (nn.Linear(width, width) for _ in range(4))
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        parts = (f(self.norm1(x)).unflatten(-1, (4, -1)) for f in (self.q, self.k, self.v))
        heads = (part.transpose(1, 2) for part in parts)
        mixed = nn.functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.mix(mixed.transpose(1, 2).flatten(2))
        return x + self.down(nn.functional.gelu(self.up(self.norm2(x))))


class TinyGPT(nn.Module):
    """The trainer that the page describes."""

    def __init__(self, width=32):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(96, width), nn.Embedding(24, width)
        self.layers = nn.Sequential(Layer(width), Layer(width))
        self.norm, self.output = nn.LayerNorm(width), nn.Linear(width, 96, bias=False)

    def forward(self, ids):
        x = self.tokens(ids) + self.positions.weight[: ids.shape[1]]
        return self.output(self.norm(self.layers(x)))


def trained(path, **more):
    model, hparams = randomised(TinyGPT()), {"heads": 4, "width": 32, "seed": 0}
    return model, saved({"model": model.state_dict(), "hparams": hparams | more}, path)


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A folder on the path, whose plugins are forgotten afterwards."""

    def forget():
        plugins.installed.cache_clear()
        registry.loaded.cache_clear()
        sys.modules.pop("tiny_gpt_format", None)

    (tmp_path / "site").mkdir()
    monkeypatch.syspath_prepend(tmp_path / "site")
    forget()
    yield tmp_path / "site"
    forget()


def install(site, code, name="tiny-gpt"):
    """Leave what pip would."""
    (site / "tiny_gpt_format.py").write_text(code)
    info = site / "tiny_gpt_format-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: tiny-gpt-format\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[{plugins.GROUP}]\n{name} = tiny_gpt_format:FORMAT\n")


def test_the_documented_plugin_installs_converts_and_exports(site, tmp_path, monkeypatch, capsys):
    project = tmp_path / "project"
    project.mkdir()
    (project / "tiny_gpt_format.py").write_text(PLUGIN)
    (project / "pyproject.toml").write_text(*examples(PAGE, "toml"))
    pip = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-index",
        "--no-deps",
        "--no-build-isolation",
    ]
    subprocess.run([*pip, "--target", site, project], check=True, capture_output=True)
    monkeypatch.chdir(tmp_path)
    model, _ = trained(tmp_path / "tiny.pt")

    _, *commands = examples(PAGE, "sh")[0].splitlines()
    assert [main(command.split()[1:]) for command in commands] == [0, 0]
    assert "tiny-gpt in tiny.pt" in capsys.readouterr().out
    logits = AutoModelForCausalLM.from_pretrained("out")(IDS).logits
    assert (logits - model(IDS)).abs().max() < TOLERANCE
    again = TinyGPT()
    again.load_state_dict(torch.load("back/tiny.pt")["model"])
    assert torch.equal(again(IDS), model(IDS))


def test_a_plugins_settings_are_accounted_for_like_any_other(site, tmp_path, out):
    install(site, PLUGIN)
    assert "rope=True" in refusal(trained(tmp_path / "fork.pt", rope=True)[1], out)


def test_a_trainer_that_computes_no_gelu_takes_only_its_own_activation(site, out):
    install(site, PLUGIN.replace('"gelu"', '"relu"'))
    with pytest.raises(hf_gpt2_port.UsageError, match="the activation gelu_new"):
        hf_gpt2_port.export(gpt2(), out, to="tiny-gpt")
    assert hf_gpt2_port.export(gpt2(activation_function="relu"), out, to="tiny-gpt").files


CRASHING = PLUGIN.replace("needs_head=True,", "{}=lambda *_: 1 / 0,")
BROKEN = {
    "ModuleNotFoundError": "import a_library_that_is_missing",
    "SyntaxError": "def",
    "SystemExit": "raise SystemExit(3)",
    "AttributeError": "",
    "is not a Format": "FORMAT = {}",
    "of that name": PLUGIN.replace('"tiny-gpt"', '"another"'),
    "unterminated": PLUGIN.replace("^wte", "(wte"),
    "ZeroDivisionError": CRASHING.replace("{}=", "claims="),
}


@pytest.mark.parametrize("cause", BROKEN)
def test_a_broken_plugin_gives_one_message_and_stops_no_other_format(cause, site, tmp_path, out):
    install(site, BROKEN[cause])
    message = refusal(trained(tmp_path / "tiny.pt")[1], out)
    report = hf_gpt2_port.convert(CASES["mingpt"].source, out)
    (notice,) = report.notices
    assert cause in notice and notice.endswith("Upgrade or uninstall tiny-gpt-format.")
    assert message.count(notice) == 1
    assert "tiny-gpt" not in (out / "conversion.json").read_text()
    CASES["mingpt"].assert_loads_from(out)


def test_naming_a_broken_plugin_gives_its_message(site, out, capsys):
    install(site, BROKEN["SyntaxError"])
    for words in (["convert", "--format"], ["export", "--to"]):
        assert main([*words, "tiny-gpt", "-i", str(CASES["mingpt"].source), "-o", str(out)]) == 1
        assert capsys.readouterr().err.count("could not be loaded (SyntaxError") == 1


@pytest.mark.parametrize("field", ["read", "tokenizer", "assumes_gpt2_tokenizer"])
def test_a_crash_while_reading_names_the_package(field, site, tmp_path, out):
    install(site, CRASHING.replace("{}=", f"{field}="))
    assert "uninstall tiny-gpt-format" in refusal(trained(tmp_path / "tiny.pt")[1], out)


def test_a_plugin_cannot_take_the_place_of_a_built_in_format(site):
    install(site, PLUGIN.replace('"tiny-gpt"', '"mingpt"'), "mingpt")
    report = hf_gpt2_port.inspect(CASES["mingpt"].source, format="mingpt")
    assert report.model["activation_function"] == "gelu_new"
    assert "another format has that name" in report.notices[0]


def test_a_source_that_a_plugin_claims_too_asks_for_the_format(site, out):
    install(site, PLUGIN.replace("needs_head=True,", "claims=lambda source: True,"))
    message = refusal(CASES["mingpt"].source, out, activation="gelu_new")
    assert "--format mingpt or --format tiny-gpt" in message
    CASES["mingpt"].assert_loads_from(CASES["mingpt"].source, format="mingpt")
