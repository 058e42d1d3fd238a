"""OpenAI's weights as the book hands them around: nested dicts of NumPy arrays."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import reduce
from pathlib import Path
from typing import Any, Unpack

import torch

from hf_gpt2_port.containers.opening import open_weights
from hf_gpt2_port.containers.source_files import SourceFiles
from hf_gpt2_port.errors import UsageError
from hf_gpt2_port.formats import openai_tf
from hf_gpt2_port.formats.toolkit.accounting import import_tensors
from hf_gpt2_port.formats.toolkit.layout import Layout
from hf_gpt2_port.formats.toolkit.records import honour
from hf_gpt2_port.formats.toolkit.source import Source
from hf_gpt2_port.model.checkpoint import Draft
from hf_gpt2_port.model.tensors import LazyTensor
from hf_gpt2_port.operations.download import download
from hf_gpt2_port.options import DownloadOptions, LocalPath
from hf_gpt2_port.plumbing.arguments import checked
from hf_gpt2_port.sources.openai_release import INDEX

# OpenAI's names without the leading axis, as paths into the nested dicts.
PARAMS = Layout([*openai_tf.LAYOUT.renames, (r"^model/(ln_f/)?", ""), (r"^h(?=\d)", "blocks/")])


class Params(dict[str, Any]):
    """A plain dict that also remembers the head count, which no array shows."""

    n_head: int | None = None


@checked
def download_and_load_gpt2(
    model_size: str, models_dir: LocalPath, **options: Unpack[DownloadOptions]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return hparams.json and the weights. The files are kept in `models_dir/model_size`."""
    folder = Path(download(model_size, models_dir, **options).output)
    # The download has just compared the checksums, so this need not be a whole conversion.
    files, index = SourceFiles(folder), folder / INDEX
    source = Source(index, open_weights(index, files), files, {})
    draft = reduce(honour, openai_tf.FORMAT.records(source), openai_tf.FORMAT.draft(source))
    params = Params(blocks=[{} for _ in range(draft.sizes.n_layer)])
    params.n_head = draft.n_head
    for name, tensor in PARAMS.to_native(draft.tensors).items():
        *parents, leaf = name.split("/")
        node: Any = params
        for key in parents:
            node = node[int(key)] if key.isdigit() else node.setdefault(key, {})
        node[leaf] = tensor.owned().numpy()
    settings = files.json(folder / "hparams.json")
    files.require_unchanged()
    return settings, params


def read_params(params: Mapping[str, Any]) -> Draft:
    """Read the book's nested dicts of weights."""
    if not isinstance(params, Mapping):
        raise UsageError("params must be the second value that download_and_load_gpt2 returns.")
    draft = import_tensors("params", dict(_flattened("", params)), [PARAMS])
    return replace(draft, n_head=getattr(params, "n_head", None))


def _flattened(path: str, node: Any) -> Iterator[tuple[str, LazyTensor]]:
    if isinstance(node, Mapping | list):
        for key, child in node.items() if isinstance(node, Mapping) else enumerate(node):
            yield from _flattened(f"{path}/{key}" if path else str(key), child)
    else:
        yield path, LazyTensor.of(torch.as_tensor(node))
