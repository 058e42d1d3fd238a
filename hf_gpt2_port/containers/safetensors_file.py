"""safetensors files, which their own library maps."""

from pathlib import Path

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
        return Contents(with_twins(tensors, metadata), writer=metadata.get("format", ""))
