"""Describe an exception in the user's code by their own file and line."""

import sysconfig
import traceback
from pathlib import Path

import torch

import hf_gpt2_port.errors

NEVER_THEIRS = ("<", *(str(Path(str(m.__file__)).parent) for m in (torch, hf_gpt2_port.errors)))
PACKAGE = hf_gpt2_port.errors.__package__
INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def last_place(error: BaseException) -> str | None:
    """Return the last file and line of their own that an exception passed through."""
    frames = traceback.extract_tb(error.__traceback__)
    outside = [frame for frame in frames if not frame.filename.startswith(NEVER_THEIRS)]
    theirs = [frame for frame in outside if not _is_installed(frame.filename)] or outside
    return f"{theirs[-1].filename}, line {theirs[-1].lineno}" if theirs else None


def is_our_mistake(error: BaseException) -> bool:
    """Tell whether an exception in a forward pass came from the code with which we watch it.

    Of our frames, the innermost decides. If it only passes the user's call on, the call was wrong.
    """
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    names = [(str(frame.f_globals.get("__name__")), frame.f_code.co_name) for frame in frames]
    module, function = [each for each in names if each[0].startswith(f"{PACKAGE}.")][-1]
    is_watching = module.rpartition(".")[2] in ("precision", "recorder", "graph")
    is_mistake = isinstance(error, hf_gpt2_port.errors.MISTAKES)
    return is_mistake and is_watching and function != "passed_on"


def described(error: BaseException) -> str:
    """Return an exception's place, type and first line."""
    detail = str(error).strip().partition("\n")[0][:300].rstrip(".")
    return ": ".join(filter(None, [last_place(error), type(error).__name__, detail]))


def _is_installed(file: str) -> bool:
    return file.startswith(INSTALLED) or "site-packages" in Path(file).parts
