"""List a repository on the Hub, and fetch single files from it."""

import glob
import shutil
import tempfile
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from huggingface_hub import (
    get_cached_repo_tree,
    hf_hub_download,
    snapshot_download,
    try_to_load_from_cache,
)

from hf_gpt2_port.containers.source_files import SourceFiles
from hf_gpt2_port.errors import NetworkError, UsageError
from hf_gpt2_port.hf_folder.names import DESCRIBES_A_CHECKPOINT
from hf_gpt2_port.hub.client import talking_to_hub
from hf_gpt2_port.model.checkpoint import GPT2_REPOSITORY
from hf_gpt2_port.plumbing import limits
from hf_gpt2_port.plumbing.paths import IRRELEVANT


class Snapshot:
    """One commit's listing, and a folder that holds only what this call has fetched from it.

    The cache's own folder will not do, since it also holds whatever earlier calls fetched.
    """

    def __init__(self, address: str, repo: str, revision: str | None, files: SourceFiles) -> None:
        self.address, self.repo = address, repo
        self.folder = Path(tempfile.mkdtemp(dir=files.scratch))
        files.unpacked[self.folder] = Path(f"hf:{repo}" + (f"@{revision}" if revision else ""))
        with talking_to_hub(f"download {address}"):
            # Fetching nothing still caches the listing, which is what works offline.
            cached = snapshot_download(repo, revision=revision, allow_patterns=[])
            self.commit = Path(str(cached)).name
            listing = get_cached_repo_tree(repo, revision=self.commit)
        self.sizes = {
            self.folder / entry.path: entry.size
            for entry in sorted(listing, key=lambda entry: entry.path)
            if not any(map(IRRELEVANT.fullmatch, entry.path.split("/")))
            and not Path(entry.path).anchor
        }

    def fetch(self, paths: Iterable[Path], *, are_weights: bool = False) -> None:
        """Link weights, and copy the rest: a link that leads out of a project is not followed."""
        names = [path.relative_to(self.folder).as_posix() for path in paths if not path.exists()]
        if not names:
            return
        with talking_to_hub(f"download {self.address}"):
            patterns = list(map(glob.escape, names))
            cached = snapshot_download(self.repo, revision=self.commit, allow_patterns=patterns)
        for name in names:
            original, path = Path(str(cached), name), self.folder / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.symlink_to(original) if are_weights else shutil.copyfile(original, path)

    def fetch_side_files(self, folder: Path) -> None:
        """Fetch the settings and tokenizers in this folder and in those above it."""
        places = [place for place in (folder, *folder.parents) if place.is_relative_to(self.folder)]
        self.fetch(
            path
            for path, size in self.sizes.items()
            if size <= limits.SIDE_FILE_BYTES
            and any(
                path.is_relative_to(place)
                and DESCRIBES_A_CHECKPOINT.fullmatch(path.relative_to(place).as_posix())
                for place in places
            )
        )


def is_cached(repo: str) -> bool:
    """Tell whether this machine has loaded a model of that name from the Hub."""
    with suppress(UsageError), talking_to_hub(f"look for {repo}"):
        return isinstance(try_to_load_from_cache(repo, "config.json"), str)
    return False


def gpt2_tokenizer_files(names: Sequence[str]) -> list[Path] | None:
    """Fetch GPT-2's tokenizer files unless cached. None if the Hub is out of reach."""
    for cached in (True, False):
        with suppress(NetworkError), talking_to_hub("download GPT-2's tokenizer"):
            paths = [hf_hub_download(GPT2_REPOSITORY, n, local_files_only=cached) for n in names]
            return [Path(str(path)) for path in paths]
    return None
