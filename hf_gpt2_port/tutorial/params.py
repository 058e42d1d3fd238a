"""OpenAI's weights as the book hands them around: nested dicts of NumPy arrays."""

from collections.abc import Iterator, Mapping
from functools import reduce
from pathlib import Path
from typing import Any

import torch

from hf_gpt2_port.checkpoint import Checkpoint
from hf_gpt2_port.containers.opening import open_weights
from hf_gpt2_port.errors import UsageError
from hf_gpt2_port.files import SourceFiles
from hf_gpt2_port.formats import openai_tf
from hf_gpt2_port.formats.base import Source
from hf_gpt2_port.formats.settings import honour
from hf_gpt2_port.layouts.importing import import_tensors
from hf_gpt2_port.layouts.layout import Layout
from hf_gpt2_port.operations.downloading import download
from hf_gpt2_port.options import PathLike
from hf_gpt2_port.sources.openai_release import INDEX
from hf_gpt2_port.tensors import LazyTensor

# OpenAI's names without the leading axis, as paths into the nested dicts.
PARAMS = Layout([*openai_tf.LAYOUT.renames, (r"^model/(ln_f/)?", ""), (r"^h(?=\d)", "blocks/")])


class Params(dict[str, Any]):
    """A plain dict that also remembers the head count, which no array shows."""

    n_head: int | None = None


def download_and_load_gpt2(
    model_size: str, models_dir: PathLike, *, base_url: str | None = None, progress: bool = False
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns hparams.json and the weights. The files are kept in `models_dir/model_size`."""
    folder = Path(download(model_size, models_dir, base_url=base_url, progress=progress).output)
    # The download has just compared the checksums, so this need not be a whole conversion.
    files, index = SourceFiles(folder), folder / INDEX
    source = Source(index, open_weights(index, files), files, {})
    checkpoint = reduce(honour, openai_tf.records(source), openai_tf.read(source))
    params = Params(blocks=[{} for _ in range(checkpoint.sizes.n_layer)])
    params.n_head = checkpoint.settings.n_head
    for name, tensor in PARAMS.to_native(checkpoint.tensors).items():
        *parents, leaf = name.split("/")
        node: Any = params
        for key in parents:
            node = node[int(key)] if key.isdigit() else node.setdefault(key, {})
        node[leaf] = tensor.owned().numpy()
    settings = files.json(folder / "hparams.json")
    files.require_intact()
    return settings, params


def read_params(params: Mapping[str, Any]) -> Checkpoint:
    if not isinstance(params, Mapping):
        raise UsageError("params must be the second value that download_and_load_gpt2 returns.")
    checkpoint = import_tensors("params", dict(_flattened("", params)), [PARAMS])
    return checkpoint.with_settings(n_head=getattr(params, "n_head", None))


def _flattened(path: str, node: Any) -> Iterator[tuple[str, LazyTensor]]:
    if isinstance(node, Mapping | list):
        for key, child in node.items() if isinstance(node, Mapping) else enumerate(node):
            yield from _flattened(f"{path}/{key}" if path else str(key), child)
    else:
        yield path, LazyTensor.of(torch.as_tensor(node))
