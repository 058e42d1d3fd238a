"""The script's time limit, which does not count the time that we take to prove a model."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from hf_gpt2_port.live.guard.child import end_after

PROOF_SECONDS, GRACE_SECONDS = 3600, 15


class Clock:
    """Calls `on_limit` when the time is up. Where that cannot be done, the process ends instead."""

    def __init__(self, seconds: float, on_limit: Callable[[], object]) -> None:
        self._seconds, self._can_call = seconds, hasattr(signal, "setitimer")
        self._on_limit = on_limit
        self._give(seconds)

    def last_round(self) -> None:
        """Start again for what follows the script. At this limit, the process just ends."""
        self._stop()
        self._can_call = False
        self._give(self._seconds)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Stop the clock meanwhile."""
        left = self._stop()
        end_after(PROOF_SECONDS)
        try:
            yield
        finally:
            self._give(left)

    def _stop(self) -> float:
        return (self._can_call and signal.setitimer(signal.ITIMER_REAL, 0)[0]) or self._seconds

    def _give(self, seconds: float) -> None:
        end_after(seconds + GRACE_SECONDS)
        if self._can_call:
            signal.signal(signal.SIGALRM, lambda *details: self._on_limit())
            signal.setitimer(signal.ITIMER_REAL, seconds)


@contextmanager
def limited(seconds: float, on_limit: Callable[[], object]) -> Iterator[None]:
    """Give a block a time limit of its own. The script's clock must be paused, or done with."""
    clock = Clock(seconds, on_limit)
    try:
        yield
    finally:
        clock.last_round()
