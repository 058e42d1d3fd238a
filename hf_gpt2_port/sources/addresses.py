"""An address is a path, hf:org/name or openai:SIZE. Only the last two use the network."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from hf_gpt2_port.errors import UsageError
from hf_gpt2_port.files import SourceFiles
from hf_gpt2_port.options import PathLike
from hf_gpt2_port.paths import user_path


@dataclass(frozen=True)
class Obtained:
    path: Path
    # Of a repository: how far up its files are the checkpoint's, and the others that it has.
    top: Path | None = None
    others: list[str] = field(default_factory=list)


def local_path(address: object) -> Path | None:
    """None for anything that is not a path on this machine."""
    is_remote = isinstance(address, str) and address.startswith(("hf:", "openai:"))
    return user_path(address) if isinstance(address, str | os.PathLike) and not is_remote else None


def obtain(
    address: PathLike, files: SourceFiles, base_url: str | None, *, weights: bool = True
) -> Obtained:
    """Download it if need be. The imports are here because HTTP clients are slow to load."""
    if not isinstance(address, str | os.PathLike) or address == "":
        raise UsageError("A source must be a path, hf:org/name, openai:124M or a torch module.")
    if path := local_path(address):
        return Obtained(path)
    if str(address).startswith("hf:"):
        from hf_gpt2_port.sources.hub import download_source

        return download_source(str(address), files, weights=weights)
    from hf_gpt2_port.sources.openai_release import cache_folder, download_release

    size = str(address).removeprefix("openai:")
    return Obtained(download_release(size, cache_folder(), base_url))
