"""For all calls to the Hub: quiet output, and errors that say what to do."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import httpx2
from huggingface_hub import errors
from huggingface_hub.utils.tqdm import (
    are_progress_bars_disabled,
    disable_progress_bars,
    progress_bar_states,
)

from hf_gpt2_port.errors import DISK_TROUBLE, NetworkError, PortError, UsageError
from hf_gpt2_port.plumbing import host, progress

LOG_IN = "Log in with `hf auth login`, or set HF_TOKEN."
ADVICE = {
    401: f"it does not accept the credentials, or has no such repository. {LOG_IN}",
    403: "this token has no permission. Use one with write access to that repository.",
    404: "there is no such repository, revision or file, or it is private. Check the name.",
    412: "the repository changed in the meantime. Look at it, then try again.",
    429: "it is limiting requests. Wait a few minutes and try again.",
}


@contextmanager
def talking_to_hub(goal: str) -> Iterator[None]:
    """Turn the client's errors into ours. Its own can quote headers and signed URLs."""
    try:
        with _without_logs(), nullcontext() if progress.is_shown() else _without_bars():
            yield
    except errors.HFValidationError as error:
        raise UsageError(f"Cannot {goal}: {error}") from None
    except PortError:
        raise
    except (httpx2.HTTPError, OSError, RuntimeError, ValueError) as error:
        if isinstance(error, OSError) and error.errno in DISK_TROUBLE:
            raise
        raise NetworkError(f"Could not {goal}: {_explain(error)}") from None


@host.shared
def _without_logs() -> Iterator[None]:
    logger = logging.getLogger("huggingface_hub")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    yield
    logger.setLevel(level)


@host.shared
def _without_bars() -> Iterator[None]:
    before = dict(progress_bar_states)  # a caller may have switched single groups
    if not are_progress_bars_disabled():
        disable_progress_bars()
    yield
    progress_bar_states.clear()
    progress_bar_states.update(before)


def _explain(error: BaseException) -> str:
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, errors.LocalTokenNotFoundError):
            return f"no token was found. {LOG_IN}"
        if isinstance(cause, errors.OfflineModeIsEnabled):
            return "HF_HUB_OFFLINE is set. Unset it and try again."
        if (response := getattr(cause, "response", None)) is not None:
            status = response.status_code
            said = getattr(cause, "server_message", None) if status in (400, 422) else None
            advice = ADVICE.get(status, f"{said or 'the request failed'}. Try again later.")
            return f"the Hub answered {status}: {advice}"
        cause = cause.__cause__
    return "the Hub cannot be reached, or the connection dropped. Check the network and try again."
