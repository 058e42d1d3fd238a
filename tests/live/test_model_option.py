"""`--model`: the command, expressions, files that only define classes, and what we suggest."""

import json
import shlex
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_model
from transformers import pipeline

import hf_gpt2_port
from hf_gpt2_port.cli import main
from tests.live.test_scripts import ARGUMENTS, in_main
from tests.support.cases import CASES, ROOT, refusal
from tests.support.models import saved, trusted_load
from tests.support.scripts import (
    FOUR,
    MODEL,
    SETTINGS,
    TEXT,
    TRAINING,
    asks,
    converts,
    script,
    stops,
)


@pytest.mark.cold
def test_a_script_that_trains_converts_with_one_command(model, capfd):
    script(SETTINGS, "print('noise'); os.write(1, b'noise')", ARGUMENTS, MODEL, TRAINING)
    rest = "--model train.py --json -- --data --json --n_head 4".replace("--data ", "--data=")
    assert main(shlex.split(f"convert -i model.pth -o out {rest}")) == 0
    report = json.loads(capfd.readouterr().out)
    assert report["steps"][0] == "ran train.py until it called the model at train.py, line 38"
    assert [file["name"] for file in report["source_files"]] == ["model.pth", "train.py"]
    chars = sorted(set(TEXT))
    ids = [chars.index(c) for c in "fox"]
    for _ in range(8):
        ids.append(int(model(torch.tensor([ids]))[0][0, -1].argmax()))
    (answer,) = pipeline("text-generation", "out")("fox", max_new_tokens=8, do_sample=False)
    assert answer["generated_text"] == "".join(chars[n] for n in ids)
    assert main(shlex.split(f"verify -i model.pth out {rest}")) == 0


def test_what_is_published_names_no_folder_and_no_error(model):
    given = script(SETTINGS, "print(open('/secret/a'))", FOUR, MODEL, TRAINING, name="secret/a.py")
    assert "/secret/a" in converts(model, given)
    for name in ("conversion.json", "README.md"):
        assert "secret" not in Path("../converted", name).read_text()


@pytest.mark.parametrize("expression", ["model", "Tiny()", "main()"])
def test_an_expression_sees_the_scripts_variables(expression, model):
    training = (
        in_main(TRAINING) if expression != "main()" else in_main(TRAINING).rpartition("if ")[0]
    )
    converts(model, script(SETTINGS, FOUR, MODEL, training) + f":{expression}")


@pytest.mark.parametrize(
    ("code", "given", "words"),
    [
        ("raise SystemExit", "train.py", "until it exited at train.py, line 1"),
        ("def (", "train.py:Tiny()", "train.py, line 1 is not valid Python"),
        ("", "train.py:Small()", "NameError: name 'Small' is not defined"),
        ("Small = absent", "train.py:Small()", "the script failed: train.py, line 1: NameError"),
        ("", "train.py:Tiny", "is no module"),
        ("", "train.py:Tiny(", "is not valid Python"),
        ("", "train.py --n_head 4", "at the end of the command, after --"),
        ("", "absent.py", "absent.py is not a file"),
    ],
)
def test_a_mistake_is_named_with_its_place(code, given, words, model):
    script(code, SETTINGS, MODEL.replace("n_head=None", "n_head" if code else "n_head=None"))
    assert words in stops(model, given)


CONFIG_CLASS = """
from dataclasses import dataclass
@dataclass(frozen=True)
class Config:
    n_head: int = 2
    width: int = 8
"""
TAKING = {
    "config-class": [CONFIG_CLASS, "def __init__(self, config: Config)", "config.n_head"],
    "dict": ["", "def __init__(self, cfg)", "cfg['n_head']"],
    "object": ["", "def __init__(self, args)", "args.n_head"],
    "keywords": ["", "def __init__(self, width, n_head=2)", "n_head"],
}


def taking(start, signature, count):
    own = MODEL.replace("def __init__(self, n_head=None)", signature)
    return SETTINGS, start, own.replace('n_head or CONFIG["heads"]', count)


@pytest.fixture
def recorded(model):
    settings = {"n_head": 4, "width": 16, "code": "__import__('os')"}
    return saved({"model": model.state_dict(), "model_args": settings}, Path("ckpt.pt"))


@pytest.mark.parametrize("parts", TAKING.values(), ids=TAKING)
def test_a_file_of_classes_is_built_from_the_recorded_settings(parts, model, recorded):
    given = script(*taking(*parts), name="net.py")
    assert "built Tiny from the recorded settings" in converts(model, given, recorded)


def test_a_file_of_classes_with_no_record(model):
    given = script(SETTINGS, MODEL, name="net.py")
    assert "never called the model" in asks(model, given)
    converts(model, given, n_head=4)
    given = script(*taking(*TAKING["keywords"]), name="net.py")
    assert "--model 'net.py:Tiny(width=..., n_head=...)'" in stops(model, given)


def test_the_classes_defaults_are_no_guide_to_a_script_that_failed(model, recorded):
    given = script(SETTINGS, MODEL, in_main("open('absent')", TRAINING))
    assert "FileNotFoundError" in stops(model, given, n_head=4)
    for parts in TAKING.values():
        converts(model, script(*taking(*parts), "open('absent')"), recorded)
    unrecorded = taking("", "def __init__(self, n_head, activation='relu')", "n_head")
    assert "FileNotFoundError" in stops(model, script(*unrecorded, "open('absent')"), recorded)


def test_a_config_class_that_sets_its_attributes_itself(model, recorded):
    plain = "class Config:\n    def __init__(self):\n        self.n_head, self.other = 2, 0"
    parts = taking(plain, "def __init__(self, config)", "config.n_head + config.other")
    converts(model, script(*parts), recorded)


def test_an_expression_may_use_the_recorded_settings(model, recorded):
    start, *rest = TAKING["config-class"]
    given = script(*taking(start + "model_args = {'n_head': 1}", *rest), name="net.py")
    converts(model, f"{given}:Tiny(Config(**model_args))", recorded)
    converts(model, f"{given}:Tiny(Config(n_head))", recorded)
    assert "'code' is not defined" in stops(model, f"{given}:eval(code)", recorded)


def test_a_config_class_in_another_file(model):
    script(CONFIG_CLASS, name="lib/sizes.py")
    given = script(*taking("", "def __init__(self, config)", "config.n_head"), name="net.py")
    assert "write lib.sizes.Config" in stops(model, f"{given}:Tiny(Config(4))")
    converts(model, f"{given}:Tiny(lib.sizes.Config(4))")
    converts(model, script("import net, lib.sizes") + ":Tiny(Config(4))")


@pytest.mark.parametrize(
    ("name", "source", "expression", "options"),
    [
        ("unneeded-missing-import", "model.pt", "Net(70)", {}),
        ("lightning-extra-tensor", "lightning_logs", "Net(300)", {"weights": "gpt"}),
    ],
)
def test_reported_cases(name, source, expression, options):
    folder = ROOT / "tests" / "reported" / name
    given = f"{folder}/input/net.py:{expression}"
    converted = hf_gpt2_port.load(folder / "input" / source, model=given, **options)
    expected = load_file(folder / "expected.safetensors")
    found = converted(expected["input_ids"]).logits
    assert torch.allclose(found, expected["logits"], atol=5e-5)


def test_loading_is_strict(model):
    given, state = script(SETTINGS, MODEL) + ":Tiny()", model.state_dict()
    for words, changed in {
        "Not in the checkpoint: norm.bias": {k: t for k, t in state.items() if k != "norm.bias"},
        "Not in the model: gate.weight": state | {"gate.weight": torch.ones(2)},
        "norm.bias [3], not [16]": state | {"norm.bias": torch.ones(3)},
        "Tied in the model alone": state | {"out.weight": -state["out.weight"]},
    }.items():
        assert words in stops(model, given, saved(changed, Path("other.pth")))


def test_checkpoints_as_people_save_them(model):
    given, state = script(SETTINGS, FOUR, MODEL, TRAINING), model.state_dict()

    def under(prefix):
        return {prefix + key: tensor for key, tensor in state.items()}

    save_model(model, "tied.safetensors")
    saved({"state_dict": under("net.module._orig_mod."), "epoch": 1}, Path("run/last.ckpt"))
    saved({"model": state, "ema": state}, Path("entries.pt"))
    saved(under("online.") | under("ema."), Path("prefixes.pt"))
    for source in ("tied.safetensors", "run", state):
        converts(model, given, source)
    assert "--weights" in stops(model, given, "entries.pt")
    converts(model, given, "entries.pt", weights="ema")
    converts(model, given, "prefixes.pt", weights="ema")
    half = saved({key: tensor.bfloat16() for key, tensor in state.items()}, Path("half.pt"))
    assert hf_gpt2_port.load(half, model=given).dtype == torch.bfloat16


def test_a_module_given_as_the_model_keeps_its_own_weights(model):
    blank = type(model)()
    before = blank.tokens.weight.clone()
    converts(model, blank)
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
    assert command[7:] == ["model.py:GPT(GPTConfig(**model_args))"]
    assert main(command[1:]) == 0
    summary = capsys.readouterr().out
    assert "factor of 2.5 on the embeddings" in summary and "from meta.pkl" in summary


def test_a_refusal_suggests_the_likely_script_and_does_not_run_it(model, capsys):
    def suggestion():
        assert main(["convert", "-i", "runs/a/model.pth", "-o", "out"]) == 1
        return capsys.readouterr().err.splitlines()[1].strip()

    saved(model.state_dict(), Path("runs/a/model.pth"))
    script("import torch\nfor step in range(3):\n    loss.backward()", name="other.py")
    assert suggestion() == "gpt2-port convert -i runs/a/model.pth -o out --model YOUR_SCRIPT.py"
    script(SETTINGS, "open('has run', 'w')", FOUR, MODEL, name="src/net.py")
    assert suggestion().endswith("--model src/net.py")
    script("from net import *", "Tiny()(torch.tensor([[1]]))", name="src/sample.py")
    script("from net import *", TRAINING, name="src/fit it.py")
    assert suggestion().endswith("--model 'src/fit it.py'") and not Path("has run").exists()
    assert main(shlex.split(suggestion())[1:]) == 0


def test_options_for_a_run_need_a_model(model, out):
    for options in ({"context": 8}, {"script_args": ["a"]}, {"allow_network": True}):
        assert "Name it with --model" in refusal("model.pth", out, **options)
    assert "module already" in refusal(model, out, model=model)
