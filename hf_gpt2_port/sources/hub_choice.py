"""Choose the checkpoint that an hf: address means, and fetch exactly its files."""

import re
from collections.abc import Container
from functools import partial
from pathlib import Path
from urllib.parse import unquote

from hf_gpt2_port.containers import zero
from hf_gpt2_port.containers.opening import shard_names
from hf_gpt2_port.containers.sniffing import Kind, sniff
from hf_gpt2_port.containers.source_files import SourceFiles
from hf_gpt2_port.errors import USE_THE_ORIGINAL, CheckpointError, UsageError, some
from hf_gpt2_port.formats.huggingface.folder import RUN_FILES
from hf_gpt2_port.hf_folder.names import ADAPTER_CONFIG
from hf_gpt2_port.hub.download import Snapshot
from hf_gpt2_port.sources import candidates
from hf_gpt2_port.sources.candidates import Obtained

# As in the Hub's own addresses, any other slash in a revision is written %2F.
ADDRESS = re.compile(
    r"hf:(//)?(?P<repo>[\w.-]+(/[\w.-]+)?)"
    r"(@(?P<revision>refs/(pr/\d+|convert/[\w.-]+)|[^/]+))?(/(?P<inner>.+?))?/?"
)
OTHER_SUFFIXES = (".gguf", ".onnx", ".pb")


def download_source(
    address: str, files: SourceFiles, *, weights: bool = True, adapter: bool | None = None
) -> Obtained:
    """Fetch the checkpoint that an address means or, without `weights`, its tokenizer."""
    parts = ADDRESS.fullmatch(address)
    if parts is None or ".." in (parts["inner"] or "").split("/"):
        raise UsageError(f"{address} must have the form hf:org/name[@revision][/file].")
    repository = Snapshot(
        address, parts["repo"], parts["revision"] and unquote(parts["revision"]), files
    )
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
    place = partial(_place, top=top, listing=listing)
    placed = [place(path) for path in candidates.of_kind(below, adapter=adapter)]
    chosen, others = (place(exact), []) if exact else _choose(address, placed, named)
    is_rank = "mp_rank_" in chosen.path.parent.name
    own = [
        path
        for path in listing
        if place(path).save == chosen.save and (is_rank or path.parent == chosen.path.parent)
    ]
    if chosen.path.name == zero.WHOLE_MODEL:  # the other ranks have only the optimizer's state
        own = [chosen.path]
    repository.fetch((p for p in own if p.suffix != ".meta"), are_weights=True)
    # An index's shards may have any names.
    if chosen.path.exists() and sniff(chosen.path) is Kind.SHARD_INDEX:
        index = SourceFiles(files.scratch).json(chosen.path)
        shards = map(chosen.path.with_name, shard_names(chosen.path, index))
        repository.fetch((path for path in shards if path in listing), are_weights=True)
    repository.fetch_side_files(chosen.path.parent)
    if not exact:
        repository.fetch(path for path in below if path.name == ADAPTER_CONFIG)
    # A tokenizer at the top serves the whole repository, unless a model of its own lies there.
    is_taken = any(place(path).looks_like_weights for path in listing if path.parent == top)
    return Obtained(chosen.path if exact else named, None if is_taken else top, others)


def _place(path: Path, top: Path, listing: Container[Path]) -> candidates.Candidate:
    entry = candidates.entry_name(path.name, lambda name: path.with_name(name) in listing)
    return candidates.candidate(path.with_name(entry), top)


def _choose(
    address: str, placed: list[candidates.Candidate], folder: Path
) -> tuple[candidates.Candidate, list[str]]:
    """Choose as in a local folder, and name the checkpoints that are passed over."""
    found = list({each.path: each for each in placed if each.looks_like_weights}.values())
    latest = candidates.latest_of_each_run([c for c in found if c.path.parent == folder] or found)
    models = candidates.models_first([each.path for each in latest])
    latest = [each for each in latest if each.path in models]
    # Repositories often keep the trainer's file beside the one that transformers would load.
    latest = [each for each in latest if each.convention is RUN_FILES] or latest
    if len(latest) > 1:
        raise candidates.several(address, (each.path for each in latest), folder)
    if not latest:
        others = some([each.path.name for each in placed if each.path.suffix in OTHER_SUFFIXES])
        advice = (
            f"Its {others} cannot be read. {USE_THE_ORIGINAL}"
            if others
            else "Pass hf:org/name/FILE."
        )
        raise CheckpointError(f"No file in {address} is named like a checkpoint. {advice}")
    return latest[0], candidates.passed_over(found, latest[0], folder)
