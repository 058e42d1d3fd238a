"""Progress bars, which are off unless a caller asks."""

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
    """Turn progress bars on or off, for this thread's calls meanwhile."""
    token = _wanted.set(wanted)
    try:
        yield
    finally:
        _wanted.reset(token)


def is_shown() -> bool:
    """Tell whether bars are wanted and there is a terminal to draw them on."""
    return _wanted.get() and sys.stderr is not None and sys.stderr.isatty()


class _Bar(tqdm):  # type: ignore[type-arg]
    monitor_interval = 0  # or even a hidden bar starts a thread that never ends


def bar(label: str, total: int | None, *, unit: str = "B", done: int = 0) -> "tqdm[NoReturn]":
    """Return a progress bar, which may be a hidden one."""
    return _Bar(
        desc=label,
        total=total,
        initial=done,
        unit=unit,
        unit_scale=unit == "B",
        leave=False,
        disable=not is_shown(),
    )


def track(items: Collection[Item], label: str, unit: str = "tensor") -> Iterator[Item]:
    """Yield the items, with a progress bar."""
    with bar(label, len(items), unit=unit) as shown:
        for item in items:
            yield item
            shown.update()
