"""List a repository on the Hub, and fetch single files from it."""

import json
import shutil
import tempfile
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

from huggingface_hub import HfApi, hf_hub_download, try_to_load_from_cache

from hf_gpt2_port.containers.source_files import SourceFiles
from hf_gpt2_port.errors import NetworkError, UsageError
from hf_gpt2_port.hf_folder.names import DESCRIBES_A_CHECKPOINT
from hf_gpt2_port.hub.client import status_of, talking_to_hub
from hf_gpt2_port.model.checkpoint import GPT2_REPOSITORY
from hf_gpt2_port.plumbing import limits
from hf_gpt2_port.plumbing.paths import IRRELEVANT, cache_folder, write_json

TIMEOUT = 20.0


class Snapshot:
    """One commit's listing, and a folder that holds only what this call has fetched from it.

    The cache's own folder will not do, since it also holds whatever earlier calls fetched.
    """

    def __init__(self, address: str, repo: str, revision: str | None, files: SourceFiles) -> None:
        self.address, self.repo = address, repo
        self.folder = Path(tempfile.mkdtemp(dir=files.scratch))
        files.unpacked[self.folder] = Path(f"hf:{repo}" + (f"@{revision}" if revision else ""))
        self.commit, sizes = _listing(address, repo, revision)
        self.sizes = {
            self.folder / name: size
            for name, size in sorted(sizes.items())
            if not any(map(IRRELEVANT.fullmatch, name.split("/"))) and not Path(name).anchor
        }

    def fetch(self, paths: Iterable[Path], *, are_weights: bool = False) -> None:
        """Link weights, and copy the rest: a link that leads out of a project is not followed."""
        missing = [path for path in dict.fromkeys(paths) if not path.exists()]
        names = [path.relative_to(self.folder).as_posix() for path in missing]
        with talking_to_hub(f"download {self.address}"):
            cached = [str(hf_hub_download(self.repo, n, revision=self.commit)) for n in names]
        for original, path in zip(cached, missing, strict=True):
            path.parent.mkdir(parents=True, exist_ok=True)
            if are_weights:
                with suppress(OSError):  # on Windows, making a link is a privilege
                    path.symlink_to(original)
            if not path.exists():
                shutil.copyfile(original, path)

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


def _listing(address: str, repo: str, revision: str | None) -> tuple[str, dict[str, int]]:
    """Return a revision's commit and its files' sizes: the last ones seen, if the Hub is away."""
    kept = cache_folder() / "listings" / quote(f"{repo}@{revision or 'main'}.json", safe="")
    try:
        with talking_to_hub(f"download {address}"):
            info = HfApi().model_info(repo, revision=revision, files_metadata=True, timeout=TIMEOUT)
    except NetworkError as error:
        if status_of(error) not in range(400, 429):
            with suppress(OSError, ValueError):
                commit, sizes = json.loads(kept.read_bytes())
                return commit, sizes
        raise
    listing = str(info.sha), {file.rfilename: file.size or 0 for file in info.siblings or ()}
    with suppress(OSError):  # it only serves the next call
        kept.parent.mkdir(parents=True, exist_ok=True)
        write_json(kept, listing)
    return listing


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
