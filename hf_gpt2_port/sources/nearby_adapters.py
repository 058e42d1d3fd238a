"""A PEFT adapter near the weights, which may hold the whole of the user's fine-tuning."""

import json
import os
import re
from contextlib import suppress
from pathlib import Path, PureWindowsPath

from hf_gpt2_port.formats.toolkit.source import Source
from hf_gpt2_port.hf_folder.names import ADAPTER_CONFIG
from hf_gpt2_port.model.checkpoint import Draft
from hf_gpt2_port.plumbing import limits
from hf_gpt2_port.plumbing.paths import homes
from hf_gpt2_port.sources.locating import Located

FILES = (ADAPTER_CONFIG, "adapter_model.safetensors", "adapter_model.bin")
PLAIN_NAME = re.compile(r"((lora|peft)[_-]?)?(adapters?|lora|peft)", re.IGNORECASE)


def asking_about_adapters(draft: Draft, found: Located, source: Source) -> Draft:
    """Ask what to do about an adapter, since nothing shows whether the weights include it."""
    adapter = _nearby_adapter(found)
    if adapter is None:
        return draft
    if source.options.get("adapter") is False:
        return draft.noting("dropped", "by --no-adapter: a PEFT adapter near the weights")
    return draft.asking(
        "--no-adapter",
        f"{adapter} is a PEFT adapter, and {draft.origin} does not show whether it has been "
        f"merged in. To apply it, pass --adapter {source.files.as_typed(adapter.parent)}. Pass "
        "--no-adapter if it has been merged, or if you want the base without the fine-tuning.",
    )


def _nearby_adapter(found: Located) -> Path | None:
    """Look in the folder that was passed, beside and below the weights, and beside their folder."""
    places = [path for path in found.seen if path.name in FILES]
    for folder in homes(found.path):
        places += (place / name for place in (folder, folder.parent) for name in FILES)
        # These may belong to other models, as in a folder of downloads.
        for parent in (folder, folder.parent):
            with suppress(OSError):
                configs = sorted(parent.glob(f"*/{ADAPTER_CONFIG}"))
                places += (config for config in configs if _is_for(config, folder))
    return next(filter(os.path.isfile, places), None)


def _is_for(config: Path, folder: Path) -> bool:
    if PLAIN_NAME.fullmatch(config.parent.name):
        return True
    with suppress(OSError, ValueError, RecursionError, AttributeError, TypeError):
        if config.stat().st_size < limits.INDEX_BYTES:
            base = json.loads(config.read_bytes()).get("base_model_name_or_path")
            return PureWindowsPath(base).name == folder.name
    return False
