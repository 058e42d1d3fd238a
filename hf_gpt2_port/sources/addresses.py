"""An address is a path, hf:org/name or openai:SIZE. Only the last two use the network."""

import os
from pathlib import Path

from hf_gpt2_port.containers.source_files import SourceFiles
from hf_gpt2_port.options import PathLike
from hf_gpt2_port.plumbing.paths import cache_folder, user_path
from hf_gpt2_port.sources.candidates import Obtained


def local_path(address: object) -> Path | None:
    """Return the path that an address means, or None if it is not one on this machine."""
    is_remote = isinstance(address, str) and address.startswith(("hf:", "openai:"))
    return user_path(address) if isinstance(address, str | os.PathLike) and not is_remote else None


def obtain(
    address: PathLike,
    files: SourceFiles,
    base_url: str | None,
    *,
    weights: bool = True,
    adapter: bool | None = None,
) -> Obtained:
    """Return where an address's files are, and download them if need be."""
    if path := local_path(address):
        return Obtained(path)
    # Imported late, because HTTP clients are slow to load.
    if str(address).startswith("hf:"):
        from hf_gpt2_port.sources.hub_choice import download_source

        return download_source(str(address), files, weights=weights, adapter=adapter)
    from hf_gpt2_port.sources.openai_release import download_release

    size = str(address).removeprefix("openai:")
    return Obtained(download_release(size, cache_folder() / "openai", base_url))
