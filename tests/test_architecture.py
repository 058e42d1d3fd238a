"""Imports point one way, as docs/architecture.md says."""

import ast
import re
from graphlib import TopologicalSorter
from importlib import import_module

import hf_gpt2_port
from tests.support.cases import ROOT

PACKAGE = ROOT / "hf_gpt2_port"
DOC = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
# From the top down, as in its table.
LAYERS = ["__main__", *re.findall(r"^\| `(\w+)", DOC.split("\n## ")[1], re.MULTILINE)]
MODULES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts): path
    for path in PACKAGE.rglob("*.py")
}


def imports(module):
    """The package's modules that this one imports anywhere, even inside a function."""
    names = []
    for node in ast.walk(ast.parse(MODULES[module].read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            names += [f"{node.module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
    for first, *rest in (name.split(".") for name in names):
        if first == "hf_gpt2_port":
            places = (rest, [*rest, "__init__"], rest[:-1], [*rest[:-1], "__init__"])
            yield next(filter(MODULES.__contains__, map(".".join, places)))


def layer(module):
    return LAYERS.index(module.partition(".")[0])


def test_the_doc_lists_every_folder_and_only_five_modules_are_loose():
    assert {module.partition(".")[0] for module in MODULES} == set(LAYERS)
    loose = {module for module in MODULES if "." not in module}
    assert loose == {"__init__", "__main__", "errors", "options", "report"}


def test_no_module_imports_from_a_layer_above_its_own():
    assert not [(m, other) for m in MODULES for other in imports(m) if layer(other) < layer(m)]


def test_no_modules_import_each_other_in_a_circle():
    TopologicalSorter({module: set(imports(module)) for module in MODULES}).prepare()


def test_a_format_knows_only_the_toolkit_and_its_own_folder():
    def home(module):
        return module.split(".")[1] if module.startswith("formats.") else "toolkit"

    inside = [module for module in MODULES if module.startswith("formats.")]
    crossing = {(home(m), home(o)) for m in inside for o in imports(m) if home(o) != "toolkit"}
    assert {pair for pair in crossing if pair[0] != pair[1]} == {("registry", "plugins")}


def test_every_public_name_can_be_imported():
    assert all(getattr(hf_gpt2_port, name).__name__ == name for name in hf_gpt2_port.__all__)


def test_the_doc_points_to_code_that_is_there():
    places = re.findall(r"`([\w/]+)\.py`: `(\w+)`", DOC)
    assert len(places) > 5
    for module, name in places:
        assert hasattr(import_module(f"hf_gpt2_port.{module.replace('/', '.')}"), name)
