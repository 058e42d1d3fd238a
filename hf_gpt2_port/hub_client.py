"""For all calls to the Hub: quiet output, and errors that say what to do."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import httpx2
from huggingface_hub import errors
from huggingface_hub.utils.tqdm import (
    are_progress_bars_disabled,
    disable_progress_bars,
    enable_progress_bars,
)

from hf_gpt2_port import progress
from hf_gpt2_port.errors import DISK_TROUBLE, NetworkError, PortError, UsageError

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
    """The library's messages and logs can quote headers and signed URLs, so none is passed on."""
    logger = logging.getLogger("huggingface_hub")
    level, hide_bars = (
        logger.level,
        not progress.is_shown() and not are_progress_bars_disabled(),
    )
    logger.setLevel(logging.CRITICAL)
    if hide_bars:
        disable_progress_bars()
    try:
        yield
    except errors.HFValidationError as error:
        raise UsageError(f"Cannot {goal}: {error}") from None
    except PortError:
        raise
    except (httpx2.HTTPError, OSError, RuntimeError, ValueError) as error:
        if isinstance(error, OSError) and error.errno in DISK_TROUBLE:
            raise
        raise NetworkError(f"Could not {goal}: {_explain(error)}") from None
    finally:
        logger.setLevel(level)
        if hide_bars:
            enable_progress_bars()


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
