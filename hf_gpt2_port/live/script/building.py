"""Run the user's file as far as needed, and evaluate their expression in it."""

import __future__

import ast
import io
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, chdir, contextmanager, redirect_stdout
from itertools import takewhile
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn
from unittest.mock import patch

import torch
from torch import Tensor, nn

from hf_gpt2_port.containers.source_files import SourceFiles
from hf_gpt2_port.errors import UsageError
from hf_gpt2_port.live.blame import described, last_place
from hf_gpt2_port.live.precision import OnCpu
from hf_gpt2_port.live.script.effects import imports_in
from hf_gpt2_port.live.script.needs import MOVE_IT, needed_statements
from hf_gpt2_port.live.script.statements import Statement, read_statements
from hf_gpt2_port.options import parse_model
from hf_gpt2_port.plumbing import host
from hf_gpt2_port.plumbing.paths import user_path

TRAINING = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)
SCRIPT = "__model__"  # the name under which it runs


class _Stopped(BaseException):
    """Their code was about to do what its text did not show. They cannot catch this."""


class _NoTraining(OnCpu):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in TRAINING:
            raise _Stopped("train")
        return super().__torch_function__(func, types, args, kwargs)


@contextmanager
def built_module(given: str, files: SourceFiles) -> Iterator[tuple[nn.Module, str]]:
    """Build the module of FILE:EXPRESSION, and say how far the file was run.

    Its folder stays importable for the block, since a forward pass may import too.
    """
    name, expression = parse_model(given)
    path = user_path(name)
    if not path.is_file():
        raise UsageError(f"{path} is not a file. Pass --model the file that defines your model.")
    statements = read_statements(path, files)
    folders = _import_folders(path, statements)
    needed = needed_statements(statements, expression, lambda top: _is_own(top, folders))
    with host.patching, _as_a_script(path, folders):
        module = _evaluated(path, needed, expression)
        if not isinstance(module, nn.Module):
            raise UsageError(
                f"In --model, {ast.unparse(expression)} is no module: {type(module).__name__}.",
                f"Write the call that builds your model, as in '{name}:GPT(config)'.",
            )
        yield module, _how_far(path, needed, statements)


def _evaluated(path: Path, statements: list[Statement], expression: ast.expr) -> object:
    """Evaluate in the current folder, as Python does, or in the file's, if its data is there."""
    home = path.absolute().parent
    try:
        try:
            with chdir(home if path.suffix.lower() == ".ipynb" else "."):
                return _run(statements, expression)
        except FileNotFoundError as error:
            if not (home / str(error.filename)).exists():
                raise
        with chdir(home):
            return _run(statements, expression)
    except _Stopped as stop:
        place = last_place(stop) or path
        raise UsageError(f"{place} would {stop} before the model is built.", MOVE_IT) from None
    except (Exception, SystemExit) as error:
        raise UsageError(
            f"--model could not build {ast.unparse(expression)}: {described(error)}.",
            f"Correct the expression, or {path}.",
        ) from error


def _run(statements: list[Statement], expression: ast.expr) -> object:
    script = sys.modules[SCRIPT]
    flags = 0
    with (
        _NoTraining(),
        patch.object(torch, "save", _stop_saving),
        torch.random.fork_rng(devices=[]),
    ):
        for statement in statements:
            tree = ast.Module([statement.tree], [])
            code = compile(tree, statement.file, "exec", flags, dont_inherit=True)
            flags |= code.co_flags & __future__.annotations.compiler_flag
            exec(code, vars(script))
        return eval(compile(ast.Expression(expression), "<--model>", "eval"), vars(script))


def _stop_saving(*args: Any, **kwargs: Any) -> NoReturn:
    raise _Stopped("save a file")


@contextmanager
def _as_a_script(path: Path, folders: list[Path]) -> Iterator[None]:
    """Give a file what `python FILE` would, with no arguments, input or output, and undo it all."""
    script = ModuleType(SCRIPT)
    script.__file__ = str(path.absolute())
    script.__package__ = ".".join(folders[0].relative_to(folders[-1]).parts)
    before = set(sys.modules)
    with ExitStack() as stack, open(os.devnull, "w", encoding="utf-8") as nowhere:  # noqa: PTH123
        for name, value in {
            "path": [str(folders[0]), *sys.path, *map(str, folders[1:])],
            "argv": [str(path)],
            "stdin": io.StringIO(),
            "dont_write_bytecode": True,
        }.items():
            stack.enter_context(patch.object(sys, name, value))
        stack.enter_context(redirect_stdout(nowhere))
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        sys.modules[SCRIPT] = script  # where dataclasses look for it
        try:
            yield
        finally:  # or the next file's `import config` would get this one's
            new = set(sys.modules) - before
            own = {name for name in new if "." not in name and _is_own(name, folders)}
            for name in new:
                if name == SCRIPT or name.partition(".")[0] in own:
                    del sys.modules[name]


def _import_folders(path: Path, statements: list[Statement]) -> list[Path]:
    """Return the file's folder, the current one, and last the one above its package.

    That is the folder above it which it imports by name, or the highest with an __init__.py.
    """
    home = path.resolve().parent
    imported = {module for each in statements for module, _, _ in imports_in(each.tree)}
    named = [folder for folder in (home, *home.parents) if folder.name in imported - {""}]
    packages = takewhile(lambda folder: (folder / "__init__.py").is_file(), home.parents)
    return [home, Path.cwd(), [home, *packages, *named[:1]][-1].parent]


def _is_own(module: str, folders: list[Path]) -> bool:
    """Tell whether a top-level module is one of the user's. A relative import's name is empty."""
    loaded = getattr(sys.modules.get(module), "__file__", None)
    places = [folder / f"{module}{suffix}" for folder in folders for suffix in ("", ".py")]
    if loaded:  # a library may have the name of one of their folders
        return any(Path(loaded).is_relative_to(place) for place in places)
    return module not in sys.stdlib_module_names and any(map(Path.exists, places))


def _how_far(path: Path, needed: list[Statement], statements: list[Statement]) -> str:
    if len(needed) == len(statements):
        return f"ran all of {path.name} to build the model"
    if not needed:
        return f"ran none of {path.name}, since the expression uses nothing from it"
    where = f"{needed[-1].file}, line {needed[-1].tree.end_lineno}".removeprefix(f"{path}, ")
    return f"ran {path.name} as far as {where} to build the model, and no further"
