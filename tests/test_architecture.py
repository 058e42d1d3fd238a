"""Imports point one way, as docs/architecture.md says."""

import ast

import hf_gpt2_port
from tests.support.cases import ROOT

PACKAGE = ROOT / "hf_gpt2_port"
# From the top down. Modules that are not listed lie below them all.
LAYERS = [
    *("__main__", "__init__", "cli", "tutorial", "operations"),
    *("verification", "targets", "live", "publishing", "output"),
    *("sources", "transforms", "formats", "layouts"),
    *("report", "reference", "checkpoint", "tokenization", "containers"),
]


def depth(name):
    return LAYERS.index(name) if name in LAYERS else len(LAYERS)


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_no_module_imports_from_a_layer_above_its_own():
    upward = [
        (str(path.relative_to(PACKAGE)), name)
        for path in PACKAGE.rglob("*.py")
        for name in imports(path)
        if name.startswith("hf_gpt2_port.")
        and depth(name.split(".")[1])
        < depth(path.relative_to(PACKAGE).parts[0].removesuffix(".py"))
    ]
    assert not upward


def test_every_public_name_can_be_imported():
    assert all(getattr(hf_gpt2_port, name).__name__ == name for name in hf_gpt2_port.__all__)
