"""Formats from other packages. One that is broken is reported, and stops no other."""

import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import TYPE_CHECKING

from hf_gpt2_port.errors import PortError

if TYPE_CHECKING:
    from hf_gpt2_port.formats.toolkit import Format

GROUP = "hf_gpt2_port.formats"


@cache
def installed() -> list[EntryPoint]:
    """List the plugins' entry points, without loading them."""
    return sorted(entry_points(group=GROUP), key=lambda point: (point.name, point.value))


def added_to(formats: Mapping[str, "Format"]) -> tuple[dict[str, "Format"], dict[str, str]]:
    """Return these formats and the plugins' by name, and what is wrong with each other plugin."""
    working, broken = dict(formats), {}
    for point in installed():
        package = point.dist.name if point.dist else point.module
        try:
            working[point.name] = replace(_load(point, working), package=package)
        except (Exception, SystemExit) as error:
            broken[point.name] = failure(point.name, package, "could not be loaded", error)
    return working, broken


@contextmanager
def blaming(format: "Format") -> Iterator[None]:
    """Turn a plugin's crash into an error that names its package."""
    try:
        yield
    except (PortError, OSError):
        raise
    except Exception as error:
        if format.package is None:
            raise
        raise PortError(failure(format.name, format.package, "failed", error)) from error


def failure(name: str, package: str, what: str, error: BaseException) -> str:
    """Say which plugin did what, and what to do about it."""
    cause = " ".join(f"{type(error).__name__}: {error}".split())[:200]
    return f"The plugin for the format {name} {what} ({cause}). Upgrade or uninstall {package}."


def _load(point: EntryPoint, taken: Collection[str]) -> "Format":
    from hf_gpt2_port.formats.toolkit import Format

    if point.name in taken:
        raise ValueError("another format has that name")
    format = point.load()
    if not isinstance(format, Format) or format.name != point.name:
        raise TypeError(f"{point.value} is not a Format of that name")
    # These regexes run on every source, so a bad one must show now.
    for layout in format.layouts:
        layout.fit(["a key"])
    for pattern in format.run_files.patterns if format.run_files else ():
        re.compile(pattern)
    return format
