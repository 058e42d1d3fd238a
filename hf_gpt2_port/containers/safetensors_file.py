"""safetensors files, which their own library maps."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors import safe_open

from hf_gpt2_port.containers.contents import Contents, with_twins
from hf_gpt2_port.containers.source_files import SourceFiles
from hf_gpt2_port.errors import parsing
from hf_gpt2_port.model.tensors import LazyTensor


def read_safetensors(path: Path, files: SourceFiles) -> Contents:
    """Read a safetensors file, with its tied tensors under both their names."""
    with parsing(path, "a safetensors file"), safe_open(files.use(path), "pt") as file:
        tensors = {key: LazyTensor.of(file.get_tensor(key)) for key in file.offset_keys()}
        metadata = file.metadata() or {}
    tensors, writer = with_twins(tensors, metadata), metadata.pop("format", "")
    notes = {key: _as_value(text) for key, text in sorted(metadata.items()) if key not in tensors}
    return Contents(tensors, writer=writer, metadata=notes)


def _as_value(text: str) -> Any:
    """Undo `str` on a number or a switch, since the format stores only text."""
    with suppress(ValueError, RecursionError):
        return json.loads(text.lower() if text in ("True", "False") else text)
    return text
