"""Describe an exception in the user's code by their own file and line."""

import sysconfig
import traceback
from pathlib import Path

import torch

import hf_gpt2_port.errors

NEVER_THEIRS = ("<", *(str(Path(str(m.__file__)).parent) for m in (torch, hf_gpt2_port.errors)))
INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def last_place(error: BaseException) -> str | None:
    """Return the last file and line of their own that an exception passed through."""
    frames = traceback.extract_tb(error.__traceback__)
    outside = [frame for frame in frames if not frame.filename.startswith(NEVER_THEIRS)]
    theirs = [frame for frame in outside if not _is_installed(frame.filename)] or outside
    return f"{theirs[-1].filename}, line {theirs[-1].lineno}" if theirs else None


def described(error: BaseException) -> str:
    """Return an exception's place, type and first line."""
    detail = str(error).strip().partition("\n")[0][:300].rstrip(".")
    return ": ".join(filter(None, [last_place(error), type(error).__name__, detail]))


def _is_installed(file: str) -> bool:
    return file.startswith(INSTALLED) or "site-packages" in Path(file).parts
