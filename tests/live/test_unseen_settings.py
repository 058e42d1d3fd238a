"""Where a script may have had another head count in training, we ask, and never guess."""

import zipfile
from pathlib import Path

import pytest

import hf_gpt2_port
from tests.live.test_scripts import ARGUMENTS, both_ways, in_main
from tests.support.cases import refusal
from tests.support.models import BOOK_CONFIG, saved
from tests.support.scripts import (
    FOUR,
    MODEL,
    SETTINGS,
    TRAINING,
    asks,
    converts,
    notebook,
    script,
    stops,
)
from tests.transforms.test_head_count import COPY, VOCABULARY, specialised

# With each of these the script builds two heads here, where it built four in training.
UNKNOWABLE = {
    "failed-load": ("def load(c):\n    c.update(eval(open('a').read()))\nload(CONFIG)", "line 12"),
    "failed-exec": ("exec(open('more.py').read())", "FileNotFoundError"),
    "caught": ("try:\n    exec(open('a.yaml').read())\nexcept OSError:\n    pass", "no a.yaml"),
    "absent-file": ("if os.path.exists('config.json'):\n    load(CONFIG)", "no config.json"),
    "stand-in": ("import sweeps\nsweeps.start(config=CONFIG)", "calls sweeps"),
    "star-import": ("from mine import *", "imports mine"),
    "optional-import": ("try:\n    import local_settings\nexcept ImportError:\n    pass", "local_"),
    "shell": ("os.system('sed -i s/2/4/ settings.py')", "the command sed was not run"),
    "variable": ("CONFIG['heads'] = int(os.getenv('N_HEAD', 2))", "variable N_HEAD"),
    "argv": ("for word in sys.argv[1:]:\n    exec(word)", "reads the script's arguments"),
    "argv-length": ("n = int(sys.argv[1]) if len(sys.argv) > 1 else 4", "another machine"),
    "decorator": ("import gin\n@gin.configurable\ndef start():\n    pass\nstart()", "calls gin"),
    "drawn": ("import random\nCONFIG['heads'] = random.choice([2])", "draws the head count"),
    "two-gpus": (f"if torch.cuda.device_count() > 1:\n    {FOUR}", "another machine"),
}


@both_ways
@pytest.mark.parametrize(("code", "words"), UNKNOWABLE.values(), ids=UNKNOWABLE)
def test_something_that_could_have_set_the_count(code, words, expression, model):
    assert words in asks(model, script(SETTINGS, code, MODEL, TRAINING) + expression)


def test_the_answer_must_be_the_models_count(model):
    given = script(SETTINGS, "load(CONFIG)", MODEL, TRAINING)
    message = stops(model, given, n_head=4)
    assert "--n-head is 4, but the model in --model has 2 heads" in message and "line 11" in message
    converts(model, f"{given}:Tiny(n_head=4)")
    given = script(SETTINGS, "load(CONFIG)", FOUR, MODEL, TRAINING)
    assert "train.py, line 11: NameError" in converts(model, given, n_head=4)
    hf_gpt2_port.verify("model.pth", "../converted", model=given)  # it need not be told again


# Here --n-head 4 is enough for us to find the model that was trained.
ANSWERABLE = {
    "cuda": [f"if torch.cuda.is_available():\n    {FOUR}", TRAINING],
    "device": [
        "kind = 'cuda' if torch.cuda.is_available() else 'cpu'",
        "H = 4 if kind == 'cuda' else 2\nCONFIG['heads'] = H",
        TRAINING,
    ],
    "argument": [ARGUMENTS.replace("required=True", "default=''"), TRAINING],
    "sweep": ["for count in (2, 4, 8):\n    train(Tiny(count))"],
    "second-run": ["train(Tiny())", FOUR, "train(Tiny())"],
    "second-run-by-name": ["train(Tiny())", "H = 4", "train(Tiny(H))"],
    "second-run-in-main": [in_main("train(Tiny(2))\ntrain(Tiny(4))")],
    "never-called": [FOUR, "model = Tiny()"],
    "missing-data": [FOUR, "model = Tiny()\ndata = open('absent.bin')\ntrain(model, data)"],
    "demo-alone": [FOUR, "if __name__ == '__main__':\n    Tiny()(torch.tensor([[1]]))"],
    "several-built": ["a, b = Tiny(4), Tiny(2)\nb(torch.tensor([[1]]))"],
}


@pytest.mark.parametrize("parts", ANSWERABLE.values(), ids=ANSWERABLE)
def test_a_question_that_n_head_settles(parts, model):
    given = script(SETTINGS, MODEL, *parts)
    asks(model, given)
    converts(model, given, n_head=4)


def test_an_expression_is_in_doubt_too_if_several_models_train(model):
    given = script(SETTINGS, MODEL, *ANSWERABLE["second-run"]) + ":Tiny()"
    asks(model, given)
    converts(model, given, n_head=4)


SWITCHING = """
def train():
    model = Tiny()
    model(torch.tensor([[1, 2]]))[0].sum().backward()
    model.train()
train()
"""
NO_DOUBT = {
    "demo-first": ["Tiny()(torch.tensor([[1, 2]]))", FOUR, TRAINING],
    "batch-size": [FOUR, "batch_size = 8 if torch.cuda.is_available() else 2", TRAINING],
    "literals": [FOUR, "import logs\nlogs.start(name='a', config={'n_head': 4})", TRAINING],
    "unused-function": [FOUR, "import web\n@web.get('/')\ndef page():\n    pass", TRAINING],
    "built-again": [TRAINING.replace("Tiny()", "Tiny(4)"), "best = Tiny(4)"],
    "mode": ["def fit(n_head=2):\n    pass", FOUR, SWITCHING],
    "only-called": [FOUR, "Tiny()(torch.tensor([[1, 2]]))"],
}


@pytest.mark.parametrize("parts", NO_DOUBT.values(), ids=NO_DOUBT)
def test_no_question(parts, model):
    converts(model, script(SETTINGS.replace('{"heads": 2}', "dict(heads=int('2'))"), MODEL, *parts))


def test_an_argument_of_another_parser(model):
    command = """
        import click
        @click.command()
        @click.option("--heads", default=2)
        def main(heads):
            train(Tiny(heads))
        main()
    """
    given = script(SETTINGS, MODEL, command)
    assert "argument heads was left at its default" in asks(model, given)
    converts(model, given, script_args=["--heads=4"])


def test_a_checkpoint_from_a_gpu_takes_the_scripts_gpu_branch(model):
    with zipfile.ZipFile("model.pth") as old, zipfile.ZipFile("gpu.pth", "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name).replace(b"\3\0\0\0cpu", b"\6\0\0\0cuda:0"))
    branch = f"if torch.cuda.is_available():\n    print(torch.cuda.get_device_name(0))\n    {FOUR}"
    converts(model, script(SETTINGS, branch, MODEL, TRAINING), "gpu.pth")
    real_gpu = "if torch.cuda.is_available():\n    stream = torch.cuda.Stream()"
    converts(model, script(SETTINGS, FOUR, MODEL, in_main(real_gpu, TRAINING)), "gpu.pth")


@both_ways
def test_execution_counts_are_evidence(expression, model):
    two = "CONFIG['heads'] = 2"
    cells = SETTINGS, MODEL, FOUR, two, TRAINING
    for counts, words in [([1, 2, 4, 3, 5], "last run before"), ([1, 2, 3, None, 4], "never run")]:
        given = notebook(*cells, counts=counts) + expression
        assert words in asks(model, given)
        converts(model, given, n_head=4)
    cells = "!pip install torch", SETTINGS, MODEL, FOUR, TRAINING, two
    converts(model, notebook(*cells, counts=[None, 2, 5, 6, 9, None]) + expression)


def test_an_expression_is_the_users_word(model):
    converts(model, script(SETTINGS, MODEL, FOUR) + ":Tiny()")
    guarded = script(SETTINGS, MODEL, f"if __name__ == '__main__':\n    {FOUR}")
    assert "only if the file is run" in asks(model, f"{guarded}:Tiny()")


def test_a_recorded_count_settles_any_doubt_and_must_agree(model):
    path = saved({"model": model.state_dict(), "args": {"nhead": 4, "lr": 1}}, Path("a.pt"))
    converts(model, script(SETTINGS, "load(CONFIG)", FOUR, MODEL, TRAINING), path)
    given = script(SETTINGS, MODEL, TRAINING)
    assert "nhead=4, not 2" in stops(model, given, path)
    assumed = hf_gpt2_port.inspect(path, model=given, ignore_setting="nhead").assumptions
    assert "nhead" in assumed[0]


def test_other_recorded_settings_must_agree(model, out):
    own = {"n_head": 4, "use_mup": True, "dropout": 0.2}
    path = saved({"model": model.state_dict(), "model_args": own, "args": {"n_head": 2}}, Path("a"))
    model.config = own | {"use_mup": False, "dropout": 0.0}
    assert "has: use_mup=True, not False." in refusal(path, out, model=model)
    model.config["use_mup"] = True
    assert not hf_gpt2_port.inspect(path, model=model).needs

    saved({"model": model.state_dict(), "args": {"lr": 1, "act": "silu", "rope": True}}, path)
    rope = "import argparse\np = argparse.ArgumentParser()\np.add_argument('--rope', default=False)"
    given = script(SETTINGS, rope, "p.parse_args()", FOUR, MODEL, TRAINING)
    assert "act=silu, not relu, rope=True, not False" in stops(model, given, path)


def test_an_activation_that_is_left_at_its_default(model):
    parser = (
        "import argparse\np = argparse.ArgumentParser()\np.add_argument('--act', default='gelu')"
    )
    chosen = MODEL.replace("**options", "activation=p.parse_args().act, **options")
    given = script(SETTINGS, parser, FOUR, chosen, TRAINING)
    assert "argument --act was left at its default, gelu" in stops(model, given)
    converts(model, given, script_args=["--act", "relu"])


HEADS_APART = """
class Apart(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.places = nn.Embedding(30, 16), nn.Embedding(12, 16)
        self.heads = nn.ModuleList(nn.ModuleList(nn.Linear(16, 4) for _ in "qkv") for _ in "1234")
        self.first, self.last = nn.LayerNorm(16), nn.LayerNorm(16)

    def forward(self, ids):
        x = self.tokens(ids) + self.places(torch.arange(ids.shape[1]))
        attend = nn.functional.scaled_dot_product_attention
        mixed = [attend(*(f(self.first(x)) for f in head), is_causal=True) for head in self.heads]
        return self.last(x + torch.cat(mixed, -1)) @ self.tokens.weight.T, None
"""


def test_shapes_that_show_the_count_settle_any_doubt(model):
    exec(SETTINGS + HEADS_APART, names := {})
    apart = names["Apart"]()
    path = saved(apart.state_dict(), Path("apart.pt"))
    converts(apart, script(SETTINGS, "load(CONFIG)", HEADS_APART, "Apart()"), path)


BOOK = "from hf_gpt2_port import GPTModel\nmodel = GPTModel({})"


def test_a_measurement_confirms_or_refutes_the_script(model, out):
    state = specialised(2).state_dict()
    sizes = {"vocab_size": VOCABULARY, "context_length": 2 * COPY, "emb_dim": 64, "n_layers": 1}
    given = script(BOOK.format(BOOK_CONFIG | sizes | {"n_heads": 2}))
    report = hf_gpt2_port.inspect(state, model=given)
    assert "measured the head count" in str(report) and not report.needs
    given = script(BOOK.format(BOOK_CONFIG | sizes | {"n_heads": 4})) + ":model"
    assert "has 4 heads, but the state dict was trained with 2" in refusal(state, out, model=given)
