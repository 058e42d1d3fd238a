"""The examples in the docs run, on tiny models that stand in for the real ones."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

import hf_gpt2_port
from hf_gpt2_port.cli.parser import build_parser, split_arguments
from hf_gpt2_port.formats.registry import format_names
from tests.support.cases import CASES, ROOT
from tests.support.models import gpt2, gpt2_sized_tokenizer
from tests.support.pages import examples

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# The examples of the other page run in test_plugins.py.
EXAMPLE_PAGES = [page for page in PAGES if page.name != "adding-a-format.md"]


@pytest.mark.parametrize(
    "page", [p for p in EXAMPLE_PAGES if examples(p, "python")], ids=lambda p: p.name
)
def test_python_examples_run(page, hub, mirror, tmp_path, monkeypatch, capsys):
    gpt2(vocab_size=50257, n_embd=8, eos_token_id=50256).save_pretrained(tmp_path / "stock")
    files = {path.name: path.read_bytes() for path in (tmp_path / "stock").iterdir()}
    hub.put("openai-community/gpt2", files | gpt2_sized_tokenizer())
    monkeypatch.chdir(tmp_path)
    shutil.copytree(CASES["transformer-lm"].folder, "run")
    Path("valid.txt").write_text("To be, or not to be, that is the question.")
    if page.name != "README.md":
        hf_gpt2_port.convert("run", "out")
    names = {}
    for example in examples(page, "python"):
        exec(example, names)
    assert capsys.readouterr().out


def test_commands_in_the_docs_parse():
    lines = [
        line.removeprefix("$ ")
        for p in EXAMPLE_PAGES
        for kind in ("sh", "console")
        for text in examples(p, kind)
        for line in text.splitlines()
    ]
    commands = [
        shlex.split(line, comments=True)[1:] for line in lines if line.startswith("gpt2-port ")
    ]
    assert {build_parser().parse_args(split_arguments(words)[0]).command for words in commands} == {
        "convert",
        "inspect",
        "verify",
        "score",
        "download",
        "export",
        "push",
    }


def test_links_lead_somewhere():
    for page in PAGES:
        for target, _, anchor in re.findall(
            r"\]\((?!http)([^)#]*)(#([^)]*))?\)", page.read_text(encoding="utf-8")
        ):
            path = page.parent / target if target else page
            assert path.exists(), (page.name, target)
            assert (
                not anchor
                or f"# {anchor.replace('-', ' ')}\n" in path.read_text(encoding="utf-8").lower()
            )


def test_every_format_and_option_is_documented():
    text = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    commands = build_parser()._subparsers._group_actions[0].choices.values()
    flags = {
        flag for command in commands for flag in re.findall(r"--[a-z-]+", command.format_usage())
    }
    assert not [
        name for name in (*flags, *(f"| `{name}` |" for name in format_names())) if name not in text
    ]
