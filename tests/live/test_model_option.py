"""`--model` runs the user's file as far as the model needs, and never so far that it trains."""

import json
import shlex
import shutil
import sys
import textwrap
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_model
from transformers import pipeline

import hf_gpt2_port
from hf_gpt2_port.cli import main
from tests.support.cases import CASES, refusal
from tests.support.models import IDS, randomised, saved, trusted_load

TEXT = "Far off, the quick brown fox jumps over the lazy dog.\n"
SETTINGS = """
import torch
from torch import nn

CONFIG = {"heads": 2}
with open("input.txt", encoding="utf-8") as f:
    chars = sorted(set(f.read()))
device = "cuda"
"""
MODEL = """
class Tiny(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.places = nn.Embedding(len(chars), 16), nn.Embedding(12, 16)
        options = {"batch_first": True, "norm_first": True}
        self.layer = nn.TransformerEncoderLayer(16, CONFIG["heads"], 32, **options)
        self.norm, self.out = nn.LayerNorm(16), nn.Linear(16, len(chars), bias=False)
        self.out.weight = self.tokens.weight

    def forward(self, ids):
        steps = torch.arange(ids.shape[1], device=device)
        x = self.layer(self.tokens(ids) + self.places(steps), steps[:, None] < steps)
        return self.out(self.norm(x)), None

    def talk(self):
        return decode(self)
"""
TRAINING = """
model = Tiny().to(device)
open("has trained", "w").close()
for step in range(3):
    model.train()
    model(torch.tensor([[1, 2]]))[0].sum().backward()
with open("model.pth", "wb") as f:
    torch.save(model.state_dict(), f)
import torch
decode = print
"""


@pytest.fixture
def model(tmp_path, monkeypatch):
    """The model with four heads, saved as model.pth in the current folder."""
    monkeypatch.chdir(tmp_path)
    Path("input.txt").write_text(TEXT)
    names = {}
    exec(SETTINGS + "CONFIG['heads'] = 4\ndevice = 'cpu'" + MODEL, names)
    built = randomised(names["Tiny"]())
    torch.save(built.state_dict(), "model.pth")
    return built


def script(*parts, name="gpt.py"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text("\n".join(map(textwrap.dedent, parts)))
    return f"{name}:Tiny()"


def assert_builds(model, given, source="model.pth", **options):
    before = set(Path().rglob("*")), Path("model.pth").read_bytes(), list(sys.path)
    converted, ids = hf_gpt2_port.load(source, model=given, **options), IDS % 30
    assert torch.allclose(converted(ids).logits, model(ids)[0], atol=1e-4)
    assert (set(Path().rglob("*")), Path("model.pth").read_bytes(), sys.path) == before


def test_a_script_that_trains_converts_with_one_command(model, capsys):
    script(SETTINGS, "CONFIG['heads'] = 4; print('noise')", MODEL, TRAINING)
    command = "convert -i model.pth -o out --model 'gpt.py:Tiny()' --characters input.txt --json"
    assert main(shlex.split(command)) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["steps"][0] == "ran gpt.py as far as line 27 to build the model, and no further"
    assert [file["name"] for file in report["source_files"]] == ["model.pth", "gpt.py", "input.txt"]
    assert not Path("has trained").exists()
    chars = sorted(set(TEXT))
    ids = [chars.index(c) for c in "fox"]
    for _ in range(8):
        ids.append(int(model(torch.tensor([ids]))[0][0, -1].argmax()))
    (answer,) = pipeline("text-generation", "out")("fox", max_new_tokens=8, do_sample=False)
    assert answer["generated_text"] == "".join(chars[n] for n in ids)
    assert main(["verify", "-i", "model.pth", "out", "--model", "gpt.py:Tiny()"]) == 0


CHANGES = {
    "item": "CONFIG['heads'] = 4",
    "update": "CONFIG.update(heads=4)",
    "augmented": "CONFIG |= {'heads': 4}",
    "rebinding": "CONFIG = {'heads': 4}",
    "alias": "other = CONFIG\nother['heads'] = 4",
    "loop": "for each in [CONFIG]:\n    each['heads'] = 4",
    "condition": "if True:\n    CONFIG['heads'] = 4",
    "function": "def grow():\n    CONFIG['heads'] = 4\nresult = grow()",
    "global": "def grow():\n    global CONFIG\n    CONFIG = {'heads': 4}\ngrow()",
    "argument": "def grow(n, config):\n    config['heads'] = n\nresult = grow(4, CONFIG)",
    "method": "class A:\n    def grow(self):\n        CONFIG['heads'] = 4\nresult = A().grow()",
    "exec": "exec('CONFIG.update(heads=4)')",
    "globals": "globals()['CONFIG'] = {'heads': 4}",
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_later_change_is_needed(change, model, out):
    assert_builds(model, script(SETTINGS, MODEL, change, TRAINING))
    message = refusal("model.pth", out, model=script(SETTINGS, MODEL, TRAINING, change))
    assert "gpt.py, line 31 would have to train" in message and "Move the model" in message
    assert not Path("has trained").exists()


def test_a_change_by_the_users_other_files_is_needed(model):
    script("def grow(config):\n    config['heads'] = 4", name="code/helpers.py")
    parts = SETTINGS, "from helpers import grow", MODEL, "grow(CONFIG)", TRAINING
    assert_builds(model, script(*parts, name="code/gpt.py"))
    assert "helpers" not in sys.modules


def test_a_change_under_the_main_guard_counts_only_if_that_trains(model, out):
    guard = "if __name__ == '__main__':\n    CONFIG['heads'] = 4"
    assert_builds(model, script(SETTINGS, MODEL, guard + textwrap.indent(TRAINING, "    ")))
    assert "only when the file is run" in refusal(
        "model.pth", out, model=script(SETTINGS, MODEL, guard)
    )


def test_the_expression_may_be_the_scripts_own_model(model):
    training = TRAINING.replace('open("has trained", "w").close()', "")
    script(SETTINGS, "CONFIG['heads'] = 4", MODEL, training)
    assert_builds(model, "gpt.py:model")


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("torch.ones(1, requires_grad=True).backward()", "would train"),
        ("torch.save({}, 'model.pth')", "would save a file"),
    ],
)
def test_training_and_saving_are_stopped_in_imported_code_too(code, words, model, out):
    script(f"import torch\ntry:\n    {code}\nexcept Exception:\n    pass", name="other.py")
    before = Path("model.pth").read_bytes()
    message = refusal("model.pth", out, model=script("import other", SETTINGS, MODEL))
    assert f"other.py, line 3 {words}" in message and Path("model.pth").read_bytes() == before


def test_a_file_in_a_package_with_its_data_and_arguments(model):
    script("HEADS = 4", name="project/sizes.py")
    Path("input.txt").rename("project/input.txt")
    start = """
        from __future__ import annotations
        import argparse, dataclasses
        from .sizes import HEADS
        from project import sizes
        argparse.ArgumentParser().parse_args()
        @dataclasses.dataclass
        class Unused:
            field: Later
    """
    assert_builds(
        model, script(start, SETTINGS, "CONFIG['heads'] = HEADS", MODEL, name="project/a.py")
    )


def test_a_notebook(model, out):
    def notebook(*cells):
        listed = [{"cell_type": "code", "source": cell.splitlines(True)} for cell in cells]
        listed.insert(0, {"cell_type": "markdown", "source": "# A GPT (mine"})
        Path("a.ipynb").write_text(json.dumps({"cells": listed}), encoding="utf-8-sig")
        return "a.ipynb:Tiny()"

    magics = (
        "!wget a \\\n  b\n%matplotlib inline\nfiles = !ls\nif True:\n    !ls\nlen?\npip install x"
    )
    heads = "%%time\n%time CONFIG['heads'] = (9\n  % 5)"
    given = notebook(magics, "%%bash\nexit 1", SETTINGS, MODEL, heads, TRAINING)
    assert_builds(model, given)
    assert "as far as cell 6, line 3" in hf_gpt2_port.inspect("model.pth", model=given).steps[0]
    given = notebook(SETTINGS, "\n1 / 0", MODEL)
    assert "a.ipynb, cell 3, line 2: ZeroDivisionError" in refusal("model.pth", out, model=given)


@pytest.mark.parametrize(
    ("code", "given", "words"),
    [
        ("\nimport absent", "gpt.py:Tiny()", "gpt.py, line 2: ModuleNotFoundError"),
        ("raise SystemExit", "gpt.py:Tiny()", "gpt.py, line 1: SystemExit"),
        ("input()", "gpt.py:Tiny()", "gpt.py, line 1: EOFError"),
        ("def (", "gpt.py:Tiny()", "gpt.py, line 1 is not valid Python"),
        ("", "gpt.py:Small()", "NameError: name 'Small' is not defined"),
        ("", "gpt.py:Tiny", "is no module"),
        ("", "gpt.py:Tiny(", "is not valid Python"),
        ("", "gpt.py", "a colon"),
        ("", "absent.py:Tiny()", "absent.py is not a file"),
    ],
)
def test_a_mistake_is_named_with_its_place(code, given, words, model, out):
    script(code, SETTINGS, MODEL)
    assert words in refusal("model.pth", out, model=given)


def test_loading_is_strict(model, out):
    given, state = script(SETTINGS, MODEL), model.state_dict()
    for words, changed in {
        "Not in the checkpoint: norm.bias": {k: t for k, t in state.items() if k != "norm.bias"},
        "Not in the model: gate.weight": state | {"gate.weight": torch.ones(2)},
        "norm.bias [3], not [16]": state | {"norm.bias": torch.ones(3)},
        "Tied in the model alone": state | {"out.weight": -state["out.weight"]},
    }.items():
        assert words in refusal(saved(changed, Path("other.pth")), out, model=given)


def test_checkpoints_as_people_save_them(model, out):
    given, state = script(SETTINGS, "CONFIG['heads'] = 4", MODEL), model.state_dict()

    def under(prefix):
        return {prefix + key: tensor for key, tensor in state.items()}

    save_model(model, "tied.safetensors")
    saved({"state_dict": under("net.module._orig_mod."), "epoch": 1}, Path("run/last.ckpt"))
    saved({"model": state, "ema": state}, Path("entries.pt"))
    saved(under("online.") | under("ema."), Path("prefixes.pt"))
    for source in ("tied.safetensors", "run", state):
        assert_builds(model, given, source)
    assert "--weights" in refusal("entries.pt", out, model=given)
    assert_builds(model, given, "entries.pt", weights="ema")
    assert_builds(model, given, "prefixes.pt", weights="ema")
    half = saved({key: tensor.bfloat16() for key, tensor in state.items()}, Path("half.pt"))
    assert hf_gpt2_port.load(half, model=given).dtype == torch.bfloat16


def test_a_module_given_as_the_model_keeps_its_own_weights(model):
    blank = type(model)()
    before = blank.tokens.weight.clone()
    assert_builds(model, blank)
    assert torch.equal(blank.tokens.weight, before)


FORK = """
import torch
from torch import nn
from transformers import GPT2Config, GPT2LMHeadModel

GPTConfig = dict

def GPT(c):
    sizes = {key: c[key] for key in ("vocab_size", "n_embd", "n_layer", "n_head")}
    config = GPT2Config(**sizes, n_positions=c["block_size"], activation_function="gelu")
    model = GPT2LMHeadModel(config)
    for block in model.transformer.h:
        block.attn.scaling = 1 / block.attn.head_dim
        for part in (block.attn, block.mlp):
            for name in {"c_attn", "c_fc", "c_proj"} & part._modules.keys():
                setattr(part, name, nn.Linear(*getattr(part, name).weight.shape))
    for part in model.modules():
        if not c["bias"] and hasattr(part, "bias"):
            part.bias = None
    model.transformer.drop.register_forward_hook(lambda part, inputs, x: x * c["mup_alpha"])
    return model
"""


def test_the_command_that_a_forks_refusal_gives_converts_it(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(CASES["nanogpt-char"].folder, tmp_path / "fork"))
    path = Path("out-shakespeare-char/ckpt.pt")
    tree = trusted_load(path)
    tree["model_args"] |= {"mup_alpha": 2.5, "a b": 1, "name": "'; touch injected; '"}
    saved(tree, path)
    script(FORK, name="model.py")
    assert main(["convert", "-i", str(path), "-o", "my out"]) == 1
    command = shlex.split(capsys.readouterr().err.splitlines()[1])
    assert command[:7] == ["gpt2-port", "convert", "-i", str(path), "-o", "my out", "--model"]
    assert command[7].endswith("mup_alpha=2.5, name=...))")
    assert main(command[1:]) == 0
    summary = capsys.readouterr().out
    assert "factor of 2.5 on the embeddings" in summary and "from meta.pkl" in summary


def test_an_unknown_layout_leads_with_the_command(model, capsys):
    assert main(["convert", "-i", "model.pth", "-o", "out"]) == 1
    assert capsys.readouterr().err.splitlines()[1].split() == [
        *("gpt2-port", "convert", "-i", "model.pth", "-o", "out"),
        *("--model", "'FILE.py:YourModel(...)'"),
    ]


def test_options_for_a_run_need_a_model(model, out):
    assert "Name it with --model" in refusal("model.pth", out, context=8)
    assert "module already" in refusal(model, out, model=model)


def test_a_model_that_contradicts_the_record_is_asked_about(model, out):
    given = script(SETTINGS, MODEL)
    path = saved({"model": model.state_dict(), "args": {"n_head": 4, "lr": 1}}, Path("a.pt"))
    assert "n_head=4, not 2" in refusal(path, out, model=given)
    assert (
        "n_head" in hf_gpt2_port.inspect(path, model=given, ignore_setting="n_head").assumptions[0]
    )

    own = {"n_head": 2, "use_mup": True, "dropout": 0.2}
    saved({"model": model.state_dict(), "model_args": own, "args": {"n_head": 4}}, path)
    model.layer = type(model.layer)(16, 2, 32, batch_first=True, norm_first=True)
    model.config = own | {"use_mup": False, "dropout": 0.0}
    assert "has: use_mup=True, not False." in refusal(path, out, model=model)
    model.config["use_mup"] = True
    assert not hf_gpt2_port.inspect(path, model=model).needs
