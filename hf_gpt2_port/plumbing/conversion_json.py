"""conversion.json: what a folder was made from, and which files in it are still ours."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from zlib_ng.zlib_ng import crc32

from hf_gpt2_port.errors import PortError
from hf_gpt2_port.plumbing import limits
from hf_gpt2_port.plumbing.version import __version__

NAME = "conversion.json"
TOOL = "hf-gpt2-port"
VERSION = 2
CHUNK = 2**18


def write_record(folder: Path, entries: Mapping[str, Any]) -> list[str]:
    """Write the record of a folder that is otherwise complete, and return its files' names."""
    digests = {path.name: _digest(path) for path in sorted(folder.iterdir())}
    files = sorted({NAME, *digests})
    stamp = {"format_version": VERSION, "tool": TOOL, "tool_version": __version__}
    listing = {"files": files, "digests": digests}
    text = json.dumps({**stamp, **entries, **listing}, indent=2, allow_nan=False)
    (folder / NAME).write_text(text + "\n", encoding="utf-8", newline="\n")
    return files


def read_record(folder: Path) -> dict[str, Any] | None:
    """Return the folder's record, if it has a readable one that this tool wrote."""
    path = folder / NAME
    try:
        small = path.is_file() and path.stat().st_size < limits.INDEX_BYTES
        record = json.loads(path.read_bytes()) if small else None
    except (ValueError, RecursionError):
        return None
    if not isinstance(record, dict) or record.get("tool") != TOOL:
        return None
    if record.get("format_version") not in range(1, VERSION + 1):
        raise PortError(f"{path} was written by a later version of {TOOL}. Upgrade to use it.")
    files = record.get("files")
    is_valid = isinstance(files, list) and all(isinstance(name, str) for name in files)
    return record if is_valid and isinstance(record.get("digests", {}), dict) else None


def has_changed(folder: Path, record: Mapping[str, Any], name: str) -> bool:
    """Tell whether a file in the folder is other than the one that we wrote under its name."""
    if name == NAME or name not in record["files"]:
        return name != NAME
    if record["format_version"] == 1:  # it has no digests, but was written last
        return (folder / name).stat().st_mtime_ns > (folder / NAME).stat().st_mtime_ns
    return bool(_digest(folder / name) != record.get("digests", {}).get(name))


def _digest(path: Path) -> dict[str, Any]:
    """Return the file's size and CRC-32, which shows any accident at a tenth of SHA-256's cost."""
    checksum, chunk = 0, memoryview(bytearray(CHUNK))  # reused: fresh pages cost more than the sum
    with path.open("rb") as file:
        while size := file.readinto(chunk):
            checksum = crc32(chunk[:size], checksum)
        return {"bytes": file.tell(), "crc32": f"{checksum:08x}"}
