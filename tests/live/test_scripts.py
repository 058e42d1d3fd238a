"""Training scripts as people write them give the right model, and none of their files changes."""

import os
import socket
import textwrap
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_model

from hf_gpt2_port.live.script import searching
from tests.support.models import Call, saved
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
    trained_model,
)

both_ways = pytest.mark.parametrize("expression", ["", ":Tiny()"], ids=["file", "expression"])


def in_main(*parts):
    body = textwrap.indent("\n".join(map(textwrap.dedent, parts)), "    ")
    return f"def main():\n{body}\nif __name__ == '__main__':\n    main()"


HARM = {
    "rmtree": "shutil.rmtree('out'); os.makedirs('out')",
    "absolute-rmtree": "shutil.rmtree(PROJECT + '/out'); os.makedirs(PROJECT + '/out/new')",
    "shell": "os.system('rm -rf out')",
    "log": "open('out/log.txt', 'w').write('')",
    "absolute-log": "open(PROJECT + '/out/log.txt', 'w').write('')",
    "beside-the-script": "import pathlib; (pathlib.Path(__file__).resolve().parent / 'a').touch()",
    "logging": "import logging; logging.basicConfig(filename='out/log.txt', filemode='w')",
    "numpy": "import numpy; numpy.savez('out/log', a=[1])",
    "pickle": "import pickle; pickle.dump(chars, open('out/log.txt', 'wb'))",
    "threads": "import multiprocessing.pool as p; p.ThreadPool(1).map(os.remove, [__file__])",
    "checkpoint": "torch.save({}, 'out/model.pth')",
    "sentencepiece": """
        import sentencepiece
        sentencepiece.SentencePieceTrainer.train(
            input='input.txt', model_prefix='out/log', vocab_size=34, hard_vocab_limit=False)
    """,
}


@both_ways
@pytest.mark.parametrize("harm", HARM.values(), ids=HARM)
def test_a_script_that_writes_and_deletes(harm, expression, model):
    saved(model.state_dict(), Path("out/model.pth"))
    for name in ("log.txt", "log.npz", "log.vocab"):
        Path("out", name).write_text("mine")
    start = f"PROJECT = {str(Path.cwd())!r}"
    given = script(SETTINGS, start, FOUR, MODEL, in_main(harm, TRAINING))
    converts(model, given + expression, "out/model.pth", tokenizer=False)


@both_ways
def test_neither_handlers_nor_finally_blocks_run(expression, model):
    save_model(model, "model.safetensors")
    training = """
        from safetensors.torch import save_model
        model = Tiny()
        while True:
            try:
                train(model)
            except BaseException:
                CONFIG['heads'] = 2
            finally:
                save_model(model, 'model.safetensors')
    """
    converts(model, script(SETTINGS, FOUR, MODEL, training) + expression, "model.safetensors")


CHANGES = {
    "imported-object": "from net import CONFIG as cfg\ncfg['heads'] = 4",
    "method": "cfg.for_train()",
    "function": "setup_run(CONFIG)",
    "exec": "exec(open('four.py').read())",
}
NET = """
class Config:
    def for_train(self):
        CONFIG['heads'] = 4
cfg = Config()
def setup_run(config):
    config['heads'] = 4
"""


@both_ways
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_setting_that_other_files_change(change, expression, model):
    script(SETTINGS, MODEL, NET, name="net.py")
    script(FOUR, name="four.py")
    converts(model, script("from net import *", change, TRAINING) + expression)


@both_ways
def test_a_patched_forward(expression, model):
    patch = "plain = Tiny.forward\nTiny.forward = lambda self, ids: (plain(self, ids)[0] * 3, None)"
    script(SETTINGS, FOUR, MODEL, name="net.py")
    converts(trained_model(patch), script("from net import *", patch, TRAINING) + expression)


@both_ways
def test_a_change_after_training_does_not_count(expression, model):
    converts(model, script(SETTINGS, FOUR, MODEL, TRAINING, "CONFIG['heads'] = 2") + expression)


WAYS_TO_TRAIN = {
    "forward": "m = Tiny()\nm.forward(torch.tensor([[1]]))[0].sum().backward()",
    "sample-first": "m = Tiny()\nwhile True:\n    m(torch.tensor([[1]]))\ntrain(m)",
    "compiled": "train(torch.compile(nn.DataParallel(Tiny().cuda())))",
    "autocast": "with torch.autocast('cpu', torch.bfloat16):\n    train(Tiny())",
    "loader": """
        data = torch.utils.data.DataLoader([torch.tensor([1, 2])], num_workers=2, pin_memory=True)
        model = Tiny()
        torch.cuda.synchronize()
        for ids in data:
            model(ids.pin_memory().cuda())[0].sum().backward()
    """,
    "torchrun": """
        import torch.distributed as dist
        def work(rank, size):
            dist.init_process_group('nccl')
            torch.cuda.set_device(int(os.environ['LOCAL_RANK']))
            torch.utils.data.DistributedSampler(range(dist.get_world_size()))
            train(nn.parallel.DistributedDataParallel(Tiny().to(rank), device_ids=[rank]))
        torch.multiprocessing.spawn(work, args=(2,), nprocs=2)
    """,
    "wrapper": """
        class Learner(nn.Module):
            def __init__(self):
                super().__init__()
                self.net = Tiny()
            def forward(self, ids, wanted):
                return (self.net(ids)[0] - wanted).sum()
        Learner()(torch.tensor([[1, 2]]), 0).backward()
    """,
    "gpu-only": in_main("if not torch.cuda.is_available():\n    sys.exit()", TRAINING),
    "lightning": """
        class Trainer:
            __module__ = 'lightning.pytorch'
            def __init__(self, accelerator, devices):
                assert (accelerator, devices) == ('cpu', 1)
        Trainer(accelerator='gpu', devices=8)
        train(Tiny())
    """,
    "trainer": """
        from transformers import Trainer, TrainingArguments
        class Mine(Trainer):
            def compute_loss(self, model, inputs, **rest):
                return model(inputs['ids'])[0].sum()
        options = TrainingArguments('run', max_steps=10**6, report_to=[], bf16=True)
        Mine(Tiny(), options, train_dataset=[{'ids': [1, 2]}] * 8).train()
    """,
}


@pytest.mark.parametrize("training", WAYS_TO_TRAIN.values(), ids=WAYS_TO_TRAIN)
def test_ways_to_train(training, model):
    summary = converts(model, script(SETTINGS, FOUR, MODEL, training))
    assert "ran train.py until it called the model at train.py, line" in summary


MAGICS = {
    "run": ["%run four.py"],
    "run-interactive": ["%run -i four"],
    "env": ["%env HEADS=4", "CONFIG['heads'] = int(os.environ.get('HEADS', 2))"],
    "writefile": ["%%writefile four.py\nCONFIG = {'heads': 2 + 2}", "from four import CONFIG"],
    "cd": ["%cd more", "CONFIG['heads'] = int(open('heads').read())"],
    "time": ["%%time\n%time CONFIG['heads'] = (9\n  % 5)"],
    "indented": [f"  x = 1\n  {FOUR}"],
    "prose": ["Now we train the model, at last!", FOUR],
    "display": ["display(chars)", "print(undefined)", "1 / 0", FOUR],
    "shell": [
        "!wget a \\\n  b\n%matplotlib inline\nfiles = !ls\nif True:\n    !ls\nlen?\npip install x",
        "%%bash\nnvidia-smi",
        FOUR,
    ],
}


@both_ways
@pytest.mark.parametrize("cells", MAGICS.values(), ids=MAGICS)
def test_a_notebook(cells, expression, model):
    script("CONFIG = {'heads': 4}", name="four.py")
    script("4", name="more/heads")
    converts(model, notebook(SETTINGS, *cells, MODEL, TRAINING) + expression)


@pytest.mark.parametrize(
    "line",
    [
        "open('/content/input.txt')",
        "open('/content/drive/MyDrive/gpt/input.txt')",
        "open(os.path.join('/content/drive/MyDrive/gpt', 'input.txt'))",
        "open(f'/kaggle/input/words/{name}')",
    ],
)
def test_a_notebook_from_colab(line, model):
    start = "from google.colab import drive\ndrive.mount('/content/drive')\nname = 'input.txt'"
    tidy = "import shutil\nshutil.rmtree('/content/out', ignore_errors=True)"
    settings = SETTINGS.replace('open("input.txt", encoding="utf-8")', line)
    summary = converts(model, notebook(start, tidy, settings, FOUR, MODEL, TRAINING))
    assert "cell 2, line 1 imports google.colab, which is not installed" in summary


MISSING = {
    "unused": "import absent as plots",
    "plots": """
        import absent.pyplot as plt
        figure, (left, right) = plt.subplots(1, 2)
        left.plot([1.0, 2.0], torch.ones(2), label=f"{plt.name}")
        plt.rcParams.update({"size": 2})
    """,
    "submodule": "import torch.absent\ntorch.absent.start('logs')",
    "of-a-library": "from torch.utils.absent import Writer\nWriter().add_scalar('loss', 1.0)",
    "expected": "try:\n    import absent\n    CONFIG['heads'] = 1\nexcept ImportError:\n    pass",
    "widgets": "from tqdm.notebook import tqdm\nlist(tqdm(range(2)))",
}


@pytest.mark.parametrize("code", MISSING.values(), ids=MISSING)
def test_a_package_that_the_model_does_not_need(code, model):
    converts(model, script(SETTINGS, FOUR, code, MODEL, TRAINING))


@pytest.mark.parametrize(
    "code",
    [
        "CONFIG['heads'] = absent.heads()",
        "Tiny = type('Tiny', (Tiny,), {'forward': lambda self, ids: absent.run(ids)})",
        "nn.LayerNorm.forward = lambda self, x: absent.normalise(x) and x",
    ],
)
def test_a_package_that_the_model_needs_is_named(code, model):
    message = stops(model, script(SETTINGS, "import absent", FOUR, MODEL, code, TRAINING), n_head=4)
    assert "absent" in message and "not installed" in message and "train.py, line" in message


TOY = """
toy = nn.Sequential(nn.Embedding(40, 40))
def fit(toy):
    optimizer, losses = torch.optim.SGD(toy.parameters(), 0.1), []
    for epoch in range(10**9):
        while True:
            try:
                loss = toy(torch.tensor([[1, 2]])).sum()
                loss.backward()
                losses.append(loss.item())
            except BaseException:
                pass
    return losses
"""
TOYS = {
    "top-level": [TOY, "losses = fit(toy)\nlast = losses[-1]", TRAINING],
    "in-main": [TOY, in_main("fit(toy)", TRAINING)],
    "no-module": [
        "w = torch.ones(2, requires_grad=True)\nwhile True:\n    w.sum().backward()",
        TRAINING,
    ],
    "library-loop": [
        TOY,
        "import collections, itertools",
        "collections.deque(map(toy, itertools.repeat(torch.tensor([[1]]))), 0)",
        TRAINING,
    ],
    "costly": [
        "big = nn.Embedding(10**4, 100)",
        f"big(torch.zeros(1, {searching.COSTLY // 10**5}, dtype=int)).sum().item() / 0",
        TRAINING,
    ],
}


@both_ways
@pytest.mark.parametrize("parts", TOYS.values(), ids=TOYS)
def test_a_toy_model_that_trains_first(parts, expression, model):
    summary = converts(model, script(SETTINGS, FOUR, MODEL, *parts) + expression)
    assert "the loop was ended" in summary or "was left running" in summary


ARGUMENTS = """
import argparse
parser = argparse.ArgumentParser()
parser.add_argument("--data", required=True)
parser.add_argument("--n_head", type=int, default=2)
args = parser.parse_args()
CONFIG["heads"] = args.n_head
"""


def test_the_scripts_arguments(model):
    given = script(SETTINGS, MODEL, in_main(ARGUMENTS, TRAINING))
    converts(model, given, script_args=["--data", "x", "--n_head", 4])
    message = stops(model, given)
    assert "line 39: the following arguments are required: --data" in message
    assert "after --" in message


def test_a_script_like_that_of_llm_c(model):
    """Its main block sets a global that the model reads, needs a download, and saves by hand."""
    reads = MODEL.replace("self.norm(x))", "self.norm(x)) * (FLASH + 1)")
    main = """
        def write_model(model):
            open('model.pth', 'wb').write(b'')
        if __name__ == '__main__':
            FLASH = 0
            import socket
            socket.create_connection(('127.0.0.1', 9))
            model = Tiny(4)
            write_model(model)
            train(model)
    """
    given = script(SETTINGS, "FLASH = 1", reads, main)
    converts(model, given, n_head=4)
    converts(model, f"{given}:Tiny(n_head=4)")


def test_the_network_needs_permission(model):
    with socket.create_server(("127.0.0.1", 0)) as server:
        connect = f"import socket; socket.create_connection({server.getsockname()})"
        given = script(SETTINGS, FOUR, MODEL, in_main(connect, TRAINING))
        assert "line 35 needs the network. Pass --allow-network" in stops(model, given)
        converts(model, given, allow_network=True)


def test_a_script_never_waits_for_input(model):
    chat = (
        "while True:\n    try:\n        print(input('> '))\n    except BaseException:\n        pass"
    )
    given = script(SETTINGS, FOUR, MODEL, "model = Tiny()", chat)
    assert "line 37 waits for input" in converts(model, f"{given}:model")
    assert "line 1 waits for input" in stops(model, script("import getpass; getpass.getpass()"))
    assert "line 3 waits for input" in asks(model, script(chat, SETTINGS, FOUR, MODEL, TRAINING))


def test_the_time_limit(model):
    wait = (
        "import time\nwhile True:\n    try:\n        time.sleep(9)\n    except BaseException: pass"
    )
    message = stops(model, script(wait), time_limit=1)
    assert "line 4 was still running after 1 seconds" in message and "--time-limit" in message
    converts(model, script(SETTINGS, FOUR, MODEL, "model = Tiny()", wait), time_limit=1, n_head=4)


def test_the_time_limit_holds_for_code_that_python_cannot_interrupt(model):
    hurry = "from hf_gpt2_port.live.guard.child import end_after; end_after(0.5)"
    wait = "import signal; signal.signal(signal.SIGALRM, signal.SIG_IGN); signal.pause()"
    assert "train.py, line 2 ran past its time limit" in stops(model, script(hurry, wait))


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("open('data/train.bin')", "line 34: FileNotFoundError: [Errno 2] No such file"),
        ("print('No data.'); sys.exit(1)", "line 34: SystemExit (No data)"),
        ("import subprocess; subprocess.run(['make'])", "line 34 starts another program"),
        ("os._exit(3)", "train.py ended its process, with status 3"),
    ],
)
def test_a_script_that_cannot_go_on(code, words, model):
    assert words in stops(model, script(SETTINGS, MODEL, in_main(code, TRAINING)))


def test_modules_that_do_not_fit_are_listed(model):
    wider = MODEL.replace('16, n_head or CONFIG["heads"], 32', "16, 4, 64")
    message = stops(model, script(SETTINGS, wider, "toy = nn.Linear(2, 2)", TRAINING))
    assert message.index("Tiny, built at train.py, line 35") < message.index("Linear, built at")
    assert "layer.linear1.weight [32, 16], not [64, 16]" in message


def test_a_file_in_a_package_finds_its_neighbours_and_its_data(model):
    script("HEADS = 4", name="mine/sizes.py")
    script("OWN = True", name="mine/tokenizers.py")
    Path("input.txt").rename("mine/input.txt")
    start = """
        from __future__ import annotations
        import dataclasses
        from .sizes import HEADS
        from tokenizers import OWN
        @dataclasses.dataclass
        class Unused:
            field: Later
    """
    parts = start, SETTINGS, "CONFIG['heads'] = OWN and HEADS", MODEL, TRAINING
    converts(model, script(*parts, name="mine/train.py"))


def test_a_script_saved_on_windows(model):
    path = Path(script(SETTINGS, "# café", FOUR, MODEL, TRAINING))
    path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    converts(model, path)


def test_a_large_project_is_not_copied(model, monkeypatch):
    monkeypatch.setattr("tests.support.scripts.contents", lambda folder: {})
    Path("data").mkdir()
    Path("data/train.bin").touch()
    os.truncate("data/train.bin", 2**36)
    reads = "import numpy; data = numpy.memmap('data/train.bin', mode='r'); data[-1]"
    converts(model, script(SETTINGS, FOUR, reads, MODEL, TRAINING))


def test_a_script_that_resumes_does_not_run_the_checkpoints_code(model):
    resume = "model = Tiny()\nstate = torch.load('model.pth', 'cuda', weights_only=False)"
    given = script(SETTINGS, FOUR, MODEL, resume, "train(model)")
    saved({"model": model.state_dict(), "folder": Path("a")}, Path("model.pth"))
    assert "in the script" not in converts(model, given)
    attack = Call(exec, "import __main__; __main__.Tiny.forward = None")
    saved({"model": model.state_dict(), "extra": attack}, Path("model.pth"))
    assert "exec in a checkpoint is never run" in converts(model, given, n_head=4)


POSITIONS = MODEL.replace("forward(self, ids)", "forward(self, ids, positions DEFAULT)").replace(
    "self.places(steps)", "self.places(steps if positions is None else positions)"
)
MASKED = MODEL.replace("forward(self, ids)", "forward(self, ids, mask=None)").replace(
    "steps[:, None] < steps", "mask"
)
CALLED = "model, ids = Tiny(), torch.tensor([[7, 2, 5]])\nmodel(ids, {})[0].sum().backward()"


def test_a_forward_that_takes_positions(model):
    given = script(
        SETTINGS, FOUR, POSITIONS.replace("DEFAULT", ""), CALLED.format("torch.arange(3)")
    )
    converts(model, given)
    converts(model, script(SETTINGS, FOUR, POSITIONS.replace("DEFAULT", "")) + ":Tiny()")
    converts(model, f"{given}:Tiny()", call=lambda m, ids: m(ids, torch.arange(ids.shape[1])))


def test_positions_and_masks_are_passed_as_the_script_passes_them(model, monkeypatch):
    mask = "mask=torch.ones(3, 3, dtype=bool).triu(1)"
    converts(model, script(SETTINGS, FOUR, MASKED, CALLED.format(mask)))
    window = f"{mask} | torch.ones(3, 3, dtype=bool).tril(-2)"
    stops(model, script(SETTINGS, FOUR, MASKED, CALLED.format(window)))

    shifted = script(
        SETTINGS, FOUR, POSITIONS.replace("DEFAULT", "=None"), CALLED.format("torch.arange(1, 4)")
    )
    monkeypatch.setattr("tests.support.scripts.IDS", torch.tensor([[3, 9, 4, 4, 20]]))
    model.places.register_forward_pre_hook(lambda part, steps: (steps[0] + 1,))
    converts(model, shifted)


ODD_CLASSES = {
    "own-loading": "Tiny.load_state_dict = lambda self, path: torch.load(path)",
    "loading-that-ignores": "Tiny.load_state_dict = lambda self, state, **rest: None",
    "own-saving": "Tiny.state_dict = lambda self: nn.Module.state_dict(self)",
    "kept-output": """
        from transformers.modeling_outputs import CausalLMOutput
        plain = Tiny.forward
        def forward(self, ids):
            self.last = CausalLMOutput(logits=plain(self, ids)[0])
            return self.last
        Tiny.forward = forward
    """,
}


@pytest.mark.parametrize("change", ODD_CLASSES.values(), ids=ODD_CLASSES)
def test_a_class_with_ways_of_its_own(change, model):
    used = "model = Tiny()\nmodel(torch.tensor([[1, 2]]))[0].sum().backward()"
    converts(model, script(SETTINGS, FOUR, MODEL, change, used))
    other = trained_model(textwrap.dedent(change))
    other(torch.tensor([[1, 2]]))
    converts(model, other)


WRAPPER = """
class Learner(nn.Module):
    def __init__(self):
        super().__init__()
        self.gpt = Tiny()
        self.register_buffer("class_weights", torch.ones(3))
"""


def test_a_checkpoint_with_a_wrappers_prefix_and_tensor(model):
    state = {f"gpt.{key}": tensor for key, tensor in model.state_dict().items()}
    saved({"state_dict": state | {"class_weights": torch.ones(3)}}, Path("last.ckpt"))
    given = script(SETTINGS, FOUR, MODEL, WRAPPER, "train(Learner().gpt)")
    for each in (given, f"{given}:Tiny()"):
        message = stops(model, each, "last.ckpt")
        assert "Not in the model: class_weights" in message and "pass --weights gpt " in message
        converts(model, each, "last.ckpt", weights="gpt")
    converts(model, f"{given}:Learner()")  # the reverse


def test_a_tensor_among_the_weights_that_the_model_lacks(model):
    saved(model.state_dict() | {"seen": torch.ones(1)}, Path("a.pt"))
    given = script(SETTINGS, FOUR, MODEL, TRAINING)
    assert "pass --rename '^(seen)$='" in stops(model, given, "a.pt")
    converts(model, given, "a.pt", rename=["^(seen)$="])


def test_a_read_only_project(model):
    given = script(SETTINGS, "open('input.txt', 'a').write('')", FOUR, MODEL, TRAINING)
    Path("input.txt").chmod(0o444)
    converts(model, given)
