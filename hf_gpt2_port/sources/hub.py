"""Sources and tokenizers on the Hugging Face Hub: list, choose, and fetch exactly those files."""

import glob
import re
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

from hf_gpt2_port import limits
from hf_gpt2_port.checkpoint import GPT2_REPOSITORY
from hf_gpt2_port.errors import MERGE_IT, CheckpointError, NetworkError, UsageError
from hf_gpt2_port.files import SourceFiles
from hf_gpt2_port.folder_names import ADAPTER_CONFIG, CHAT_TEMPLATES
from hf_gpt2_port.formats import hf_folder
from hf_gpt2_port.hub_client import talking_to_hub
from hf_gpt2_port.sources import candidates
from hf_gpt2_port.sources.addresses import Obtained
from hf_gpt2_port.tokenization.finding import TOKENIZER_FILE

ADDRESS = re.compile(r"hf:(?P<repo>[\w.-]+(/[\w.-]+)?)(@(?P<revision>[^/]+))?(/(?P<inner>.+?))?/?")
# What may describe a checkpoint, by its path from the checkpoint's folder or from one above.
SIDE_FILE = re.compile(
    rf"((assets/)?tokenizer/)?({TOKENIZER_FILE.pattern}|(\w+_)?config\.json|special_tokens[\w.]+"
    rf"|added_tokens\.json|chat_template\.jinja|{CHAT_TEMPLATES}/[^/]+\.jinja)"
    r"|([^/]+\.config|h?params|conversion|metadata|model\.weights)\.json|data/[^/]+/meta\.pkl"
    rf"|[^/]+/{ADAPTER_CONFIG}"
)


class _Repository:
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
            if not any(map(candidates.IRRELEVANT.fullmatch, entry.path.split("/")))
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
                and SIDE_FILE.fullmatch(path.relative_to(place).as_posix())
                for place in places
            )
        )


def download_source(address: str, files: SourceFiles, *, weights: bool = True) -> Obtained:
    """Fetch the checkpoint that an address means or, without `weights`, its tokenizer."""
    parts = ADDRESS.fullmatch(address)
    if parts is None or ".." in (parts["inner"] or "").split("/"):
        raise UsageError(f"{address} must have the form hf:org/name[@revision][/file].")
    repository = _Repository(address, parts["repo"], parts["revision"], files)
    top, listing = repository.folder, repository.sizes
    named = top / (parts["inner"] or "").lstrip("/")
    if named.name in candidates.POINTERS and named in listing:
        named = named.parent
    exact = next((p for p in (named, Path(f"{named}.index")) if p in listing), None)
    below = [path for path in listing if path.is_relative_to(named)]
    if not exact and not below:
        raise CheckpointError(f"{address} does not exist in that repository. Check the name.")
    if not weights:
        repository.fetch([exact] if exact else [])
        repository.fetch_side_files(exact.parent if exact else named)
        return Obtained(named)
    repository.fetch(path for path in below if path.name in candidates.POINTERS)
    chosen, others = (_place(exact, top), []) if exact else _choose(address, below, named, top)
    is_rank = "mp_rank_" in chosen.path.parent.name
    own = [
        path
        for path in listing
        if _place(path, top).save == chosen.save and (is_rank or path.parent == chosen.path.parent)
    ]
    repository.fetch((p for p in own if p.suffix != ".meta"), are_weights=True)
    repository.fetch_side_files(chosen.path.parent)
    if not exact:
        repository.fetch(path for path in below if path.name == ADAPTER_CONFIG)
    # A tokenizer at the top serves the whole repository, unless a model of its own lies there.
    is_taken = any(_place(path, top).looks_like_weights for path in listing if path.parent == top)
    return Obtained(chosen.path if exact else named, None if is_taken else top, others)


def is_cached(repo: str) -> bool:
    """Tell whether this machine has loaded a model of that name from the Hub."""
    with suppress(UsageError), talking_to_hub(f"look for {repo}"):
        return isinstance(try_to_load_from_cache(repo, "config.json"), str)
    return False


def gpt2_tokenizer_files(names: Sequence[str]) -> list[Path] | None:
    """From the cache if possible, since they never change. None if the Hub is out of reach."""
    for cached in (True, False):
        with suppress(NetworkError), talking_to_hub("download GPT-2's tokenizer"):
            paths = [hf_hub_download(GPT2_REPOSITORY, n, local_files_only=cached) for n in names]
            return [Path(str(path)) for path in paths]
    return None


def _place(path: Path, top: Path) -> candidates.Candidate:
    return candidates.candidate(path.with_name(candidates.entry_name(path.name)), top)


def _choose(
    address: str, paths: list[Path], folder: Path, top: Path
) -> tuple[candidates.Candidate, list[str]]:
    """Choose as in a local folder, and name the checkpoints that are passed over."""
    placed = {each.path: each for each in (_place(path, top) for path in paths)}
    found = [each for each in placed.values() if each.looks_like_weights]
    latest = candidates.latest_of_each_run([c for c in found if c.path.parent == folder] or found)
    # Repositories often keep the trainer's file beside the one that transformers would load.
    latest = [each for each in latest if each.convention is hf_folder.RUN_FILES] or latest
    if len(latest) > 1:
        raise candidates.several(address, (each.path for each in latest), folder)
    if not latest:
        is_adapter = any(path.name == ADAPTER_CONFIG for path in paths)
        advice = f"It is a PEFT adapter. {MERGE_IT}" if is_adapter else "Pass hf:org/name/FILE."
        raise CheckpointError(f"No file in {address} is named like a checkpoint. {advice}")
    return latest[0], candidates.passed_over(found, latest[0], folder)
