"""One file over HTTP, with timeouts, retries and resuming."""

import time
from collections.abc import Callable
from http import HTTPStatus
from pathlib import Path

import httpx2

from hf_gpt2_port.containers.sniffing import refuse_placeholder
from hf_gpt2_port.errors import CheckpointError, NetworkError, UsageError
from hf_gpt2_port.plumbing import progress
from hf_gpt2_port.plumbing.mappings import letting_go
from hf_gpt2_port.plumbing.network import local_cause

TIMEOUT_SECONDS = 20.0
# Before each retry. An attempt that gets further than any before it starts the count again.
PAUSES = (0.5, 1.0, 2.0, 4.0)
WORTH_RETRYING = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)
CONNECTING = (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.ProxyError)
# OpenAI's server ignores a range with no end. An end past the file's means the file's.
LAST_BYTE = 2**40 - 1


class _TransientError(Exception):
    pass


def fetch(url: str, target: Path, check: Callable[[Path], object]) -> None:
    """Download a file, and give it its name once `check` raises no CheckpointError for it."""
    address = _parse(url)
    shown = address.copy_with(userinfo=b"", query=None)  # a mirror's URL may hold a password
    partial = target.with_name(f"{target.name}.part")
    for is_last_try in (False, True):  # what an earlier run left may be the damaged part
        with _client(shown) as client:
            _receive_all(client, address, partial, shown)
        try:
            refuse_placeholder(partial)
            with letting_go(partial):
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


def _client(shown: httpx2.URL) -> httpx2.Client:
    try:
        return httpx2.Client(timeout=TIMEOUT_SECONDS, follow_redirects=True)
    except (ImportError, OSError, ValueError, httpx2.InvalidURL) as error:
        raise NetworkError(f"{shown} cannot be reached: {local_cause(error) or error}") from None


def _receive_all(
    client: httpx2.Client, address: httpx2.URL, partial: Path, shown: httpx2.URL
) -> None:
    failures, furthest = 0, _size(partial)
    while True:
        try:
            return _receive(client, address, partial, shown)
        except (httpx2.HTTPError, _TransientError) as error:
            if _size(partial) > furthest:
                failures, furthest = 0, _size(partial)
            if failures == len(PAUSES):
                cause = "it timed out" if isinstance(error, httpx2.TimeoutException) else error
                own = isinstance(error, CONNECTING) and local_cause(error)
                words = own or f"{str(cause).rstrip('.')}. Running again resumes."
                raise NetworkError(f"{shown} cannot be reached: {words}") from None
            time.sleep(PAUSES[failures])
            failures += 1


def _receive(client: httpx2.Client, address: httpx2.URL, partial: Path, shown: httpx2.URL) -> None:
    have = _size(partial)
    rest = {"Range": f"bytes={have}-{LAST_BYTE}"} if have else {}
    with client.stream("GET", address, headers={"Accept-Encoding": "identity", **rest}) as response:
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
