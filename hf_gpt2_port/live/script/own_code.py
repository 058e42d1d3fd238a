"""The user's own code, as opposed to libraries: how it is compiled, and where it is running."""

import __future__

import ast
import os
import sys
import sysconfig
import traceback
from collections.abc import Iterable, Iterator, Sequence
from copy import deepcopy
from importlib.machinery import (
    EXTENSION_SUFFIXES,
    ExtensionFileLoader,
    FileFinder,
    SourceFileLoader,
)
from itertools import takewhile
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

import hf_gpt2_port.errors
from hf_gpt2_port.live.script.statements import file_of

INSTALLED = {"site-packages", "dist-packages"}
NEVER_OWN = (Path(sysconfig.get_path("stdlib")), Path(hf_gpt2_port.errors.__file__).parent)
# Its functions only pass a call on, so they do not count as a caller.
GUARD = str(NEVER_OWN[1] / "live")


class OwnCode:
    """Compiles the code in some folders after `rewriters` have changed it, and keeps its trees."""

    def __init__(self, folders: Sequence[Path]) -> None:
        self._folders = folders
        self.rewriters: list[ast.NodeTransformer] = []
        self.trees: dict[str, ast.Module] = {}  # as the user wrote them, by file name
        self.floor: FrameType | None = None  # below it lies only what has been left behind
        self._flags: dict[str, int] = {}
        self._kept: dict[CodeType, FrameType] = {}

    def install(self) -> None:
        """Have the modules that are imported from these folders compiled here too."""
        code = self

        class Loader(SourceFileLoader):
            def get_code(self, fullname: str) -> CodeType:
                code.trees[self.path] = tree = ast.parse(self.get_data(self.path), self.path)
                return code.compile(tree.body, self.path)

        def finder(folder: str) -> FileFinder:
            if not self._is_own_folder(Path(os.path.abspath(folder))):  # noqa: PTH100
                raise ImportError
            return FileFinder(folder, (ExtensionFileLoader, EXTENSION_SUFFIXES), (Loader, [".py"]))

        sys.path_hooks.insert(0, finder)
        sys.path_importer_cache.clear()

    def compile(self, statements: list[ast.stmt], name: str) -> CodeType:
        """Compile some statements of a file. Its `from __future__` imports hold for later ones."""
        tree = ast.Module(deepcopy(statements), [])
        for rewriter in self.rewriters:
            tree = rewriter.visit(tree)
        file = file_of(name)
        flags = self._flags.get(file, 0)
        code: CodeType = compile(
            ast.fix_missing_locations(tree), name, "exec", flags, dont_inherit=True
        )
        self._flags[file] = code.co_flags & __future__.annotations.compiler_flag
        return code

    def frames(self) -> list[FrameType]:
        """List the running frames of the user's code, the innermost first."""
        running = takewhile(lambda frame: frame is not self.floor, stack())
        return [frame for frame in running if frame.f_code.co_filename in self.trees]

    def keep_variables(self) -> None:
        """Keep the variables of the running functions, such as main(), for after they return."""
        callers = (f for f in self.frames() if f.f_code.co_name not in ("<module>", "__init__"))
        self._kept |= {frame.f_code: frame for frame in callers}

    def kept_variables(self) -> list[dict[str, Any]]:
        """List the variables of each of those functions, the latest first."""
        return [frame.f_locals for frame in reversed(self._kept.values())]

    def place(self) -> str:
        """Name the file and the line of the user's that is running."""
        frame = next(iter(self.frames()), None)
        return f"{frame.f_code.co_filename}, line {frame.f_lineno}" if frame else "the script"

    def places_of(self, error: BaseException) -> list[str]:
        """Name each line of the user's that an error passed through, the innermost last."""
        passed = (
            (f.f_code.co_filename, line) for f, line in traceback.walk_tb(error.__traceback__)
        )
        return [f"{file}, line {line}" for file, line in passed if file in self.trees]

    def is_calling(self, *through: str) -> bool:
        """Tell whether the user's code made this call, itself or `through` these modules."""
        for frame in stack():
            name = str(frame.f_globals.get("__name__"))
            if not frame.f_code.co_filename.startswith(GUARD) and name.split(".")[0] not in through:
                # By its globals, code that the script has passed to exec counts too.
                return frame.f_globals.get("__file__") in self.trees or name == "__main__"
        return False

    def nodes(self, frame: FrameType) -> Iterable[ast.AST]:
        """List all the nodes of the file or cell that a frame is in."""
        tree = self.trees.get(frame.f_code.co_filename)
        return ast.walk(tree) if tree else ()

    def namespaces(self) -> list[dict[str, Any]]:
        """List the globals of the script, and of each module of the user's that it imported."""
        spaces = [getattr(module, "__dict__", {}) for module in list(sys.modules.values())]
        imported = [space for space in spaces if str(space.get("__file__")) in self.trees]
        main = vars(sys.modules["__main__"])
        return [main, *(space for space in imported if space is not main)]

    def defines(self, value: object) -> bool:
        """Tell whether a class or a function is the user's own."""
        name = getattr(value, "__module__", None)
        return (
            name == "__main__" or getattr(sys.modules.get(name or ""), "__file__", 0) in self.trees
        )

    def _is_own_folder(self, folder: Path) -> bool:
        is_installed = INSTALLED & set(folder.parts) or any(map(folder.is_relative_to, NEVER_OWN))
        return (
            not is_installed and folder.is_dir() and any(map(folder.is_relative_to, self._folders))
        )


def stack() -> Iterator[FrameType]:
    """Yield the running frames, the innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


def spans(node: ast.AST, line: int) -> bool:
    """Tell whether a line is one of a statement's."""
    return getattr(node, "lineno", line + 1) <= line <= getattr(node, "end_lineno", 0)
