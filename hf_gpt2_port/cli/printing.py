"""The command's two streams, either of which may be closed, full or a pipe that has ended."""

import json
import sys
from contextlib import suppress
from typing import Any, TextIO


def show(text: str) -> bool:
    """Print the result, and tell whether all who wanted it got it."""
    try:
        _print(text, sys.stdout)
    except BrokenPipeError:  # the reader has had enough
        pass
    except OSError as error:
        warn(f"error: The result could not be printed: {error.strerror}. Any output is complete.")
        return False
    return True


def show_json(**answer: Any) -> bool:
    """Print the result as JSON."""
    return show(json.dumps(answer, indent=2))


def warn(text: str) -> None:
    """Print to standard error, if that can be done."""
    with suppress(OSError):
        _print(text, sys.stderr)


def _print(text: str, stream: TextIO | None) -> None:
    """Print text with its control codes escaped, since names come from untrusted files."""
    if stream is not None:
        safe = "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text)
        encoding = stream.encoding or "utf-8"
        print(safe.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)
