"""conversion.json: what a folder was made from, and which files in it are ours."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hf_gpt2_port import __version__, limits
from hf_gpt2_port.errors import PortError

NAME = "conversion.json"
TOOL = "hf-gpt2-port"
VERSION = 1


def write_record(folder: Path, entries: Mapping[str, Any]) -> list[str]:
    """Last of all, since it lists the folder. Returns that list."""
    files = sorted({NAME, *(path.name for path in folder.iterdir())})
    stamp = {"format_version": VERSION, "tool": TOOL, "tool_version": __version__}
    text = json.dumps({**stamp, **entries, "files": files}, indent=2, allow_nan=False)
    (folder / NAME).write_text(text + "\n", encoding="utf-8", newline="\n")
    return files


def read_record(folder: Path) -> dict[str, Any] | None:
    """None unless the folder has a readable one that this tool wrote."""
    path = folder / NAME
    try:
        small = path.is_file() and path.stat().st_size < limits.INDEX_BYTES
        record = json.loads(path.read_bytes()) if small else None
    except (ValueError, RecursionError):
        return None
    if not isinstance(record, dict) or record.get("tool") != TOOL:
        return None
    if record.get("format_version") != VERSION:
        raise PortError(f"{path} was written by a later version of {TOOL}. Upgrade to use it.")
    files = record.get("files")
    is_valid = isinstance(files, list) and all(isinstance(name, str) for name in files)
    return record if is_valid else None
