"""For all calls to the Hub: quiet output, and errors that say what to do."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from huggingface_hub import errors
from huggingface_hub.utils.tqdm import (
    are_progress_bars_disabled,
    disable_progress_bars,
    progress_bar_states,
)

from hf_gpt2_port.errors import DISK_TROUBLE, NetworkError, PortError, UsageError, causes
from hf_gpt2_port.plumbing import host, progress
from hf_gpt2_port.plumbing.network import local_cause

LOG_IN = "Log in with `hf auth login`, or set HF_TOKEN."
ADVICE = {
    401: f"it does not accept the credentials, or has no such repository. {LOG_IN}",
    403: "this token has no permission. Use one with {access} access to that repository.",
    404: "there is no such repository, revision or file, or it is private. Check the name.",
    412: "the repository changed in the meantime. Look at it, then try again.",
    429: "it is limiting requests. Wait a few minutes and try again.",
}
GATED = (
    "the repository is gated. Accept its conditions on its page, and use a token of that account "
    f"that may read gated repositories. {LOG_IN}"
)
UNREACHABLE = (
    "the Hub cannot be reached, or the connection dropped. Check the network and try again."
)
# The client has been built on each of these in turn.
HTTP_LIBRARIES = ("requests", "httpx", "httpx2")


@contextmanager
def talking_to_hub(goal: str, access: str = "read") -> Iterator[None]:
    """Turn the client's errors into ours. Its own can quote headers and signed URLs."""
    try:
        with _without_logs(), nullcontext() if progress.is_shown() else _without_bars():
            yield
    except errors.HFValidationError as error:
        raise UsageError(f"Cannot {goal}: {error}") from None
    except PortError:
        raise
    except Exception as error:
        is_http = type(error).__module__.partition(".")[0] in HTTP_LIBRARIES
        is_clients = is_http or isinstance(error, ImportError | OSError | RuntimeError | ValueError)
        if not is_clients or (isinstance(error, OSError) and error.errno in DISK_TROUBLE):
            raise
        raise NetworkError(f"Could not {goal}: {_explain(error, access)}") from None


def status_of(error: BaseException) -> int | None:
    """Return what the Hub answered, or None if it was not reached."""
    responses = (getattr(cause, "response", None) for cause in causes(error))
    return next((response.status_code for response in responses if response is not None), None)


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


def _explain(error: BaseException, access: str) -> str:
    for cause in causes(error):
        if isinstance(cause, errors.LocalTokenNotFoundError):
            return f"no token was found. {LOG_IN}"
        if isinstance(cause, errors.OfflineModeIsEnabled):
            return "HF_HUB_OFFLINE is set. Unset it and try again."
        if isinstance(cause, errors.GatedRepoError):
            return GATED
        if (response := getattr(cause, "response", None)) is not None:
            status = response.status_code
            said = getattr(cause, "server_message", None) if status in (400, 422) else None
            if status in ADVICE:
                return f"the Hub answered {status}: {ADVICE[status].format(access=access)}"
            return f"the Hub answered {status}: {said or 'the request failed'}. Try again later."
    return local_cause(error) or UNREACHABLE
