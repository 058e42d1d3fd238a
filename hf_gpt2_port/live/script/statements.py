"""The top-level statements of a Python file or a notebook."""

import ast
import platform
import re
import textwrap
from dataclasses import dataclass
from importlib.util import decode_source
from itertools import pairwise
from pathlib import Path

from hf_gpt2_port.containers.contents import expect
from hf_gpt2_port.containers.source_files import SourceFiles
from hf_gpt2_port.errors import UsageError, parsing
from hf_gpt2_port.live.script.journal import Journal
from hf_gpt2_port.live.script.names import is_head_count

# These magics only measure or silence the Python that follows them.
AROUND_PYTHON = re.compile(r"^([ \t]*)(%%(time|timeit|capture|prun)\b.*|%time[ \t]+)", re.MULTILINE)
MAGIC = re.compile(r"(\s*(?:[\w, ]+=\s*)?)(?:!+(?P<shell>.*)|%(?P<name>\w+)(?P<rest>.*))")
WITHOUT_PERCENT = re.compile(r"(\s*)((pip|conda|cd|ls|pwd|cat|mkdir|run|env) .*)")
HELP = re.compile(r"(\s*)(\?.*|[\w.]+\?+)")
MAIN_GUARDS = ("__name__ == '__main__'", "'__main__' == __name__")


@dataclass(frozen=True)
class Part:
    """A Python file, or one cell of a notebook."""

    name: str  # the file's path, with the cell's number among all the cells
    tree: ast.Module
    count: int | None = None  # when the cell was last run

    @property
    def statements(self) -> list[ast.stmt]:
        """Its top-level statements. Those under `if __name__ == "__main__"` count as such."""
        return [s for n in self.tree.body for s in (n.body if is_main_guard(n) else [n])]  # type: ignore[attr-defined]


def file_of(name: str) -> str:
    """Return the file in a part's name, without the number of its cell."""
    return name.partition(", cell ")[0]


def is_main_guard(node: ast.AST) -> bool:
    """Tell whether a statement is `if __name__ == "__main__"`."""
    return isinstance(node, ast.If) and ast.unparse(node.test) in MAIN_GUARDS


def read_parts(path: Path, journal: Journal) -> list[Part]:
    """Parse a .py or .ipynb file. A cell that is not Python is skipped."""
    files = SourceFiles(path.parent)
    if path.suffix.lower() == ".ipynb":
        return _cells(path, files, journal)
    try:
        return [Part(str(path), _parsed(str(path), decode_source(files.bytes(path))))]
    except (SyntaxError, ValueError) as error:
        place = f"{path}, line {line}" if (line := getattr(error, "lineno", None)) else path
        cause = error.msg if isinstance(error, SyntaxError) else error
        raise UsageError(
            f"{place} is not valid Python {platform.python_version()}: {cause}.",
            "Correct it, or install this tool in the Python that the file was written for.",
        ) from error


def disorder(parts: list[Part]) -> str | None:
    """Say how a notebook's execution counts show that it was not run from top to bottom."""
    counted = [part for part in parts if part.count is not None]
    for above, below in pairwise(counted):
        if (above.count or 0) >= (below.count or 0):
            return f"{below.name} was last run before a cell above it, by the execution counts"
    return None


def by_counts(parts: list[Part]) -> list[Part]:
    """Order a notebook's cells as they were last run, with the imports first."""
    counted = sorted((part for part in parts if part.count is not None), key=lambda p: p.count or 0)
    imports = [
        Part(part.name, ast.Module([node], []), part.count)
        for part in counted
        for node in part.tree.body
        if isinstance(node, ast.Import | ast.ImportFrom)
    ]
    return [*imports, *counted]


def _text_of(source: object) -> str:
    lines = source if isinstance(source, list) else [source]
    return "".join(expect(line, str) for line in lines)


def _cells(path: Path, files: SourceFiles, journal: Journal) -> list[Part]:
    notebook, parts = files.json(path), []
    with parsing(path, "a Jupyter notebook"):
        cells = [
            (f"{path}, cell {number}", _text_of(cell["source"]), cell.get("execution_count"))
            for number, cell in enumerate(expect(notebook["cells"], list), 1)
            if expect(cell, dict)["cell_type"] == "code"
        ]
    for name, code, count in cells:
        try:
            parts.append(Part(name, _parsed(name, _as_python(code)), count or None))
        except (SyntaxError, ValueError):
            # Jupyter could not have run it either, unless it has been edited since.
            sets_heads = any(map(is_head_count, re.findall(r"(\w+)['\"\]]*\s*[=:]", code)))
            journal.skip(f"{name} is not valid Python", could_change_settings=sets_heads)
    return parts


def _as_python(cell: str) -> str:
    """Spell a cell magic as the call that IPython makes of it, and unindent any other cell."""
    code = AROUND_PYTHON.sub(r"\1", cell.replace("\r\n", "\n"))
    if magic := re.fullmatch(r"\s*%%(\w+)([^\n]*)\n?(.*)", code, re.DOTALL):
        return f"get_ipython().run_cell_magic{magic[1], magic[2].strip(), magic[3]!r}"
    indent = re.match(r"(?:[ \t]*\n)*([ \t]*)", code)
    return textwrap.dedent(re.sub(f"(?m)^{indent[1] if indent else ''}", "", code))


def _parsed(name: str, code: str) -> ast.Module:
    """Parse code. A line counts as a magic only where it is not Python, unlike `% 2` or `!= 3`."""
    while True:
        try:
            return ast.parse(code, name)
        except SyntaxError as error:
            lines = code.split("\n")
            first = last = min(error.lineno or 1, len(lines)) - 1
            while lines[last].endswith("\\") and last + 1 < len(lines):
                last += 1
            line = " ".join(each.removesuffix("\\") for each in lines[first : last + 1])
            if (call := _as_call(line.rstrip())) is None:
                raise
        code = "\n".join([*lines[:first], call, *[""] * (last - first), *lines[last + 1 :]])


def _as_call(line: str) -> str | None:
    """Spell a magic or a shell line as the call that IPython makes of it."""
    if asking := HELP.fullmatch(line):
        return f"{asking[1]}pass"
    bare = WITHOUT_PERCENT.fullmatch(line)
    magic = MAGIC.fullmatch(f"{bare[1]}%{bare[2]}" if bare else line)
    if magic is None:
        return None
    if magic["shell"] is not None:
        return f"{magic[1]}get_ipython().system({magic['shell']!r})"
    return f"{magic[1]}get_ipython().run_line_magic{magic['name'], magic['rest'].strip()!r}"
