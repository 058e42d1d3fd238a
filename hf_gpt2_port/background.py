"""Work for the core that importing transformers and writing files leave idle."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from threading import Event
from typing import ParamSpec, Self, TypeVar

from hf_gpt2_port import progress

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class Background:
    """Jobs run in order, one at a time, which bounds their memory.

    They must not touch transformers, whose lazy imports are not safe across threads.
    """

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(1)
        self._closed = Event()

    def start(
        self, job: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Future[Result]:
        def run() -> Result:
            with progress.showing(False), progress.stopping_at(self._closed):
                return job(*args, **kwargs)

        return self._threads.submit(copy_context().run, run)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """A job that is still running stops at its next step of `progress.track`."""
        self._closed.set()
        self._threads.shutdown(cancel_futures=True)
