"""One file over HTTP, with timeouts, retries and resuming."""

import time
from collections.abc import Callable
from http import HTTPStatus
from pathlib import Path

import httpx2

from hf_gpt2_port.containers.sniffing import refuse_placeholder
from hf_gpt2_port.errors import CheckpointError, NetworkError, UsageError
from hf_gpt2_port.plumbing import progress

TIMEOUT_SECONDS = 20.0
# Before each retry. An attempt that gets further than any before it starts the count again.
PAUSES = (0.5, 1.0, 2.0, 4.0)
WORTH_RETRYING = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)


class _TransientError(Exception):
    pass


def fetch(url: str, target: Path, check: Callable[[Path], object]) -> None:
    """Download a file, and give it its name once `check` raises no CheckpointError for it."""
    address = _parse(url)
    shown = address.copy_with(userinfo=b"", query=None)  # a mirror's URL may hold a password
    partial = target.with_name(f"{target.name}.part")
    for is_last_try in (False, True):  # what an earlier run left may be the damaged part
        _receive_all(address, partial, shown)
        try:
            refuse_placeholder(partial)
            check(partial)
        except CheckpointError as error:
            partial.unlink()
            if is_last_try:
                cause = error.finding.replace(str(partial), target.name)
                raise NetworkError(f"{shown} did not deliver the real file: {cause}") from None
        else:
            partial.replace(target)
            return


def _parse(url: str) -> httpx2.URL:
    try:
        address = httpx2.URL(url)
    except httpx2.InvalidURL:
        address = httpx2.URL()
    if address.scheme not in ("http", "https") or not address.host:
        raise UsageError("--base-url must be a URL that starts with http:// or https://.")
    return address


def _receive_all(address: httpx2.URL, partial: Path, shown: httpx2.URL) -> None:
    failures, furthest = 0, _size(partial)
    while True:
        try:
            return _receive(address, partial, shown)
        except (httpx2.HTTPError, _TransientError) as error:
            if _size(partial) > furthest:
                failures, furthest = 0, _size(partial)
            if failures == len(PAUSES):
                cause = "it timed out" if isinstance(error, httpx2.TimeoutException) else error
                raise NetworkError(
                    f"{shown} cannot be reached: {str(cause).rstrip('.')}. Running again resumes."
                ) from None
            time.sleep(PAUSES[failures])
            failures += 1


def _receive(address: httpx2.URL, partial: Path, shown: httpx2.URL) -> None:
    have = _size(partial)
    headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={have}-"} if have else {})
    with httpx2.stream(
        "GET", address, headers=headers, timeout=TIMEOUT_SECONDS, follow_redirects=True
    ) as response:
        status = response.status_code
        if have and status == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            return  # nothing is left to fetch, and the check will tell whether that is true
        if response.is_server_error or status in WORTH_RETRYING:
            raise _TransientError(f"the server answered {status}")
        if not response.is_success:
            raise NetworkError(f"{shown} answered {status} {response.reason_phrase}.")
        if status != HTTPStatus.PARTIAL_CONTENT:
            have = 0  # the server ignored the range
        length = response.headers.get("Content-Length", "")
        total = have + int(length) if length.isdecimal() else None
        with (
            partial.open("ab" if have else "wb") as file,
            progress.bar(partial.stem, total, done=have) as bar,
        ):
            for chunk in response.iter_bytes():
                bar.update(file.write(chunk))


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0
