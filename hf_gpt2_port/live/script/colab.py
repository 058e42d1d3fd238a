"""Lead the paths of a notebook from Colab or Kaggle to the files that now lie beside it."""

import ast
import os
import re
from contextlib import suppress
from pathlib import Path, PurePosixPath

from hf_gpt2_port.live.guard.scratch_copy import ScratchCopy

HOSTED = re.compile(r"(/content|/kaggle)(/[^\n\0]{0,400})?")


class HostedPaths(ast.NodeTransformer):
    """Changes such paths in the code's text, so that every library that reads files gets ours."""

    def __init__(self, folders: list[Path], copy: ScratchCopy) -> None:
        self._home, self._folders, self._copy = folders[0], folders, copy

    def visit_Constant(self, node: ast.Constant) -> ast.AST:
        """Change a text that is such a path."""
        if isinstance(node.value, str):
            node.value = self.local(node.value)
        return node

    def local(self, text: str) -> str:
        """Return the path beside the notebook that is meant, unless this machine has the path."""
        if not HOSTED.fullmatch(text) or os.path.exists(text):  # noqa: PTH110
            return text
        path, slash = PurePosixPath(text), "/" * text.endswith("/")
        names = path.parts[2:]
        tails = (f.joinpath(*names[start:]) for start in range(len(names)) for f in self._folders)
        found = next(filter(os.path.exists, tails), None if names else self._home)
        if found or path.suffix:
            return f"{self._copy.twin(found or self._home / path.name)}{slash}"
        # An unknown folder gets a copy of its own, since the notebook may be about to empty it.
        alias = self._copy.own_parents(text)
        with suppress(OSError):
            alias.parent.mkdir(parents=True, exist_ok=True)
            alias.symlink_to(self._home)
        return f"{alias}{slash}"
