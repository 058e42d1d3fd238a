"""The top-level statements of a Python file or a notebook."""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from hf_gpt2_port.containers.source_files import SourceFiles
from hf_gpt2_port.errors import UsageError, parsing

# These magics only measure or silence the Python that follows them.
AROUND_PYTHON = re.compile(r"^([ \t]*)(%%(time|capture)\b.*|%time[ \t]+)", re.MULTILINE)
NOT_PYTHON = re.compile(r"(\s*)(([\w, ]+=\s*)?[%!?].*|.*\?|(pip|conda|cd|ls|pwd|cat|mkdir) .*)")
MAIN_GUARDS = ("__name__ == '__main__'", "'__main__' == __name__")


@dataclass(frozen=True)
class Statement:
    """One top-level statement. Those under `if __name__ == "__main__"` count as such."""

    tree: ast.stmt
    file: str  # with the cell, in a notebook
    is_guarded: bool = False

    @property
    def place(self) -> str:
        """Its file and first line."""
        return f"{self.file}, line {self.tree.lineno}"


def read_statements(path: Path, files: SourceFiles) -> list[Statement]:
    """Parse a .py or .ipynb file."""
    if path.suffix.lower() == ".ipynb":
        parts = {f"{path}, cell {n}": code for n, code in _code_cells(path, files)}
        trees = {name: _parsed(name, code, skips_magics=True) for name, code in parts.items()}
    else:
        trees = {str(path): _parsed(str(path), files.bytes(path), skips_magics=False)}
    statements = []
    for name, tree in trees.items():
        for node in tree.body:
            if isinstance(node, ast.If) and ast.unparse(node.test) in MAIN_GUARDS:
                statements += [Statement(inner, name, is_guarded=True) for inner in node.body]
            else:
                statements.append(Statement(node, name))
    return statements


def _code_cells(path: Path, files: SourceFiles) -> Iterator[tuple[int, str]]:
    """Yield the cells that are in Python, each with its number among all the cells."""
    notebook = files.json(path)
    with parsing(path, "a Jupyter notebook"):
        for number, cell in enumerate(notebook["cells"], 1):
            code = AROUND_PYTHON.sub(r"\1", "".join(cell["source"]))
            if cell["cell_type"] == "code" and not code.lstrip().startswith("%%"):
                yield number, code


def _parsed(name: str, code: str | bytes, *, skips_magics: bool) -> ast.Module:
    """Parse code. A line counts as a magic only where it is not Python, unlike `% 2` or `!= 3`."""
    while True:
        try:
            return ast.parse(code, name)
        except (SyntaxError, ValueError) as error:
            number = getattr(error, "lineno", None) or 1
            lines = str(code).split("\n")
            magic = skips_magics and NOT_PYTHON.fullmatch(lines[number - 1].rstrip())
            if not magic:
                raise UsageError(
                    f"{name}, line {number} is not valid Python: {error.args[0]}.",
                    "Correct it, or move the model into a file of its own.",
                ) from error
        while lines[number - 1].endswith("\\") and number < len(lines):
            lines[number - 1], number = "", number + 1
        lines[number - 1] = f"{magic[1]}pass"
        code = "\n".join(lines)
