"""Every error that the package raises on purpose."""

import errno
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

DISK_TROUBLE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EACCES, errno.EIO, errno.EMFILE)
# The one way to convert a fork that cannot be wrong, so it comes first wherever one is suspected.
RUN_IT = (
    "Build the model with its own code and pass it to convert() in Python, which runs it and "
    "refuses what it cannot match (the command line has no --model yet)."
)
MERGE_IT = (
    "To apply the adapter, merge it with the library that trained it (in peft, "
    "merge_and_unload()) and convert the result."
)


class PortError(Exception):
    """The base of them all. Its message names the file, the cause and the next step."""


class UsageError(PortError, ValueError):
    """An argument is wrong, or does not suit this model."""


class CheckpointError(PortError):
    """The source is damaged, ambiguous, or not a model that stock GPT-2 can compute."""


class MissingSettingError(CheckpointError):
    """The source leaves something open that only the user can settle, with a flag."""


class OutputError(PortError):
    """The destination cannot be written."""


class NetworkError(PortError):
    """A download or an upload failed."""


class VerificationError(PortError):
    """A folder does not match its checkpoint. `problems` has one line for each difference."""

    def __init__(self, headline: str, problems: Sequence[str] = ()) -> None:
        super().__init__("\n  - ".join([headline, *problems]))
        self.problems = list(problems)


def damaged(file: object, cause: str) -> CheckpointError:
    return CheckpointError(f"{file} is damaged: {cause}. Copy or download it again.")


def not_gpt2(file: object, seen: str) -> CheckpointError:
    return CheckpointError(
        f"{file} has {seen}, which stock GPT-2 cannot compute. "
        "Use a converter for that architecture."
    )


def unsupported(file: object, variant: str, next_step: str) -> CheckpointError:
    return CheckpointError(f"{file} is {variant}, which is not supported. {next_step}")


@contextmanager
def parsing(file: object, what: str) -> Iterator[None]:
    """Around a parser of untrusted bytes: whatever it trips over means that the file is damaged."""
    try:
        yield
    except PortError:
        raise
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # a panic in a Rust library is not an Exception
        if isinstance(error, OSError) and error.errno in DISK_TROUBLE:
            raise
        detail = str(error).partition("\n")[0][:160] or type(error).__name__
        raise damaged(file, f"it is truncated or is not {what} ({detail})") from error


def some(names: Sequence[str], limit: int = 8) -> str:
    """A list that is short enough for a message."""
    shown = ", ".join(name[:120] for name in names[:limit])
    return f"{shown} and {len(names) - limit} more" if len(names) > limit else shown
