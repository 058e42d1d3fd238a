"""Say what a tokenizer's file is, where it is healthy and we cannot read it."""

import re
from pathlib import Path

from hf_gpt2_port.errors import NAME_ITS_CODE, CheckpointError

# By how the file starts.
KINDS = {
    r"\d+ \d+\n(\d+ \d+\n){3}": "a YouTokenToMe model",
    r"#version: 0\.[12]\n(.*\n)*.*</w>": "subword-nmt's list of merges",
    r"(?=(.*\n)*.*@@ \d)(\S+ \d+\n){3}": "subword-nmt's list of tokens and their counts",
    r"([\w+/]+==? \d+\n){3}": "a tiktoken file",
    r"(\S+ \d+( #\S+)?\n){3}": "a list of tokens and numbers, such as fairseq's dictionary",
    r"#version": "a list of merges, without its table of tokens",
}


def described(path: Path) -> str | None:
    """Name the kind of a tokenizer's file that was not read, if we know it."""
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        start = file.read(1000)
    return next((kind for pattern, kind in KINDS.items() if re.match(pattern, start)), None)


def unreadable(path: Path, kind: str) -> CheckpointError:
    """Make the error for such a file."""
    return CheckpointError(
        f"{path} is {kind}, which gpt2-port cannot read.", f"To convert it, {NAME_ITS_CODE}"
    )
