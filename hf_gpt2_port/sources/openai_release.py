"""Download OpenAI's own GPT-2 files. A file gets its name only once it has been checked."""

import os
from collections.abc import Callable
from pathlib import Path

from hf_gpt2_port.containers.sniffing import refuse_placeholder
from hf_gpt2_port.containers.source_files import SourceFiles
from hf_gpt2_port.containers.tf_index import current_prefix, read_index
from hf_gpt2_port.errors import CheckpointError, NetworkError, UsageError, damaged
from hf_gpt2_port.model.vocabulary import require_token_ids
from hf_gpt2_port.plumbing import progress
from hf_gpt2_port.plumbing.locking import locked
from hf_gpt2_port.plumbing.paths import map_file
from hf_gpt2_port.tokenization.byte_level import read_byte_level

BASE_URL = "https://openaipublic.blob.core.windows.net/gpt-2/models"
HUB_COPIES = {"124M": "gpt2", "355M": "gpt2-medium", "774M": "gpt2-large", "1558M": "gpt2-xl"}
OLD_NAMES = {"117M": "124M", "345M": "355M"}
INDEX = "model.ckpt.index"


def download_release(size: str, models_dir: Path, base_url: str | None = None) -> Path:
    """Fetch what the size's folder lacks, and return it. A complete one costs no request."""
    name = str(size).upper()
    released = OLD_NAMES.get(name, name)
    if released not in HUB_COPIES:
        raise UsageError(f"OpenAI released no size {size}. Choose from {', '.join(HUB_COPIES)}.")
    base = (base_url or os.environ.get("GPT2_PORT_BASE_URL") or BASE_URL).rstrip("/")
    folder = models_dir / name
    # In this order, because later checks read earlier files.
    checks: dict[str, Callable[[Path], object]] = {
        "hparams.json": _check_settings,
        "checkpoint": _check_state,
        "encoder.json": lambda path: require_token_ids(path, SourceFiles(folder).json(path)),
        "vocab.bpe": lambda path: read_byte_level(
            folder / "encoder.json", path, SourceFiles(folder)
        ),
        INDEX: read_index,
        "model.ckpt.data-00000-of-00001": _check_data,
    }
    for file, check in checks.items():
        if _is_sound(folder / file, check):
            continue
        from hf_gpt2_port.sources.transfer import fetch  # HTTP clients are slow to import

        try:
            with locked(folder / ".download.lock", wait=True):
                if not _is_sound(folder / file, check):  # another run may have got it meanwhile
                    fetch(f"{base}/{released}/{file}", folder / file, check)
        except NetworkError as error:
            raise NetworkError(
                f"{error} hf:openai-community/{HUB_COPIES[released]} has the same weights, and "
                "can be given wherever a checkpoint can. --base-url names a mirror."
            ) from None
    return folder


def _is_sound(path: Path, check: Callable[[Path], object]) -> bool:
    if not path.is_file():
        return False
    try:
        refuse_placeholder(path)
        check(path)
    except CheckpointError:
        return False
    return True


def _check_settings(path: Path) -> None:
    settings = SourceFiles(path.parent).json(path)
    if not all(type(settings.get(key)) is int for key in ("n_ctx", "n_embd", "n_head", "n_layer")):
        raise damaged(path, "it does not give the model's sizes")


def _check_state(path: Path) -> None:
    if current_prefix(path) is None:
        raise damaged(path, "it names no checkpoint")


def _check_data(path: Path) -> None:
    entries = read_index(path.with_name(INDEX)).entries
    expected = max((entry.offset + entry.size for entry in entries.values()), default=0)
    if (size := path.stat().st_size) != expected:
        raise damaged(path, f"it has {size:,} bytes, where its index calls for {expected:,}")
    data = map_file(path)
    for name, entry in progress.track(entries.items(), "Checking"):
        if entry.dtype and not entry.slices and not entry.is_intact(data):
            raise damaged(path, f"{name.decode(errors='replace')} fails its checksum")
