"""Long loops: their progress bars, which are off unless a caller asks, and stopping them."""

import sys
from collections.abc import Collection, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from contextvars import ContextVar
from threading import Event
from typing import NoReturn, TypeVar

from tqdm import tqdm

Item = TypeVar("Item")
_wanted = ContextVar("progress", default=False)
_stop: ContextVar[Event | None] = ContextVar("stop", default=None)


@contextmanager
def showing(wanted: bool) -> Iterator[None]:
    token = _wanted.set(wanted)
    try:
        yield
    finally:
        _wanted.reset(token)


@contextmanager
def stopping_at(event: Event) -> Iterator[None]:
    token = _stop.set(event)
    try:
        yield
    finally:
        _stop.reset(token)


def is_shown() -> bool:
    return _wanted.get() and sys.stderr.isatty()


class _Bar(tqdm):  # type: ignore[type-arg]
    monitor_interval = 0  # or even a hidden bar starts a thread that never ends


def bar(label: str, total: int | None, *, unit: str = "B", done: int = 0) -> "tqdm[NoReturn]":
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
    stop = _stop.get()
    with bar(label, len(items), unit=unit) as shown:
        for item in items:
            if stop and stop.is_set():
                raise CancelledError
            yield item
            shown.update()
