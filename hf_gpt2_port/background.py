"""Work for the core that importing transformers and writing files leave idle."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from functools import partial
from threading import Event
from typing import ParamSpec, Self, TypeVar

from hf_gpt2_port import progress

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class Background:
    """Jobs must not touch transformers, whose lazy imports are not safe across threads."""

    def __init__(self) -> None:
        self._in_order, self._aside = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        self._closed = Event()

    def start(
        self, job: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Future[Result]:
        """These run in order, one at a time, which bounds their memory."""
        return self._submit(self._in_order, partial(job, *args, **kwargs))

    def start_aside(self, job: Callable[[], Result]) -> Future[Result]:
        """For a long job that needs no memory, and so need not wait for the others."""
        return self._submit(self._aside, job)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """A job that is still running stops at its next step of `progress.track`."""
        self._closed.set()
        for thread in (self._in_order, self._aside):
            thread.shutdown(cancel_futures=True)

    def _submit(self, thread: ThreadPoolExecutor, job: Callable[[], Result]) -> Future[Result]:
        def run() -> Result:
            with progress.showing(False), progress.stopping_at(self._closed):
                return job()

        return thread.submit(copy_context().run, run)
