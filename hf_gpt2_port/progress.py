"""Progress bars: off unless a caller asks, and then only on a terminal."""

import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NoReturn, TypeVar

from tqdm import tqdm

Item = TypeVar("Item")
_wanted = ContextVar("progress", default=False)


@contextmanager
def showing(wanted: bool) -> Iterator[None]:
    token = _wanted.set(wanted)
    try:
        yield
    finally:
        _wanted.reset(token)


def is_shown() -> bool:
    return _wanted.get() and sys.stderr.isatty()


def bar(label: str, total: int | None, *, unit: str = "B", done: int = 0) -> "tqdm[NoReturn]":
    return tqdm(
        desc=label,
        total=total,
        initial=done,
        unit=unit,
        unit_scale=unit == "B",
        leave=False,
        disable=not is_shown(),
    )


def track(items: Collection[Item], label: str, unit: str = "tensor") -> Iterator[Item]:
    with bar(label, len(items), unit=unit) as shown:
        for item in items:
            yield item
            shown.update()
