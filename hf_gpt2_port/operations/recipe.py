"""A digest of all that shapes a folder, by which `convert --all` knows that it may keep one."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

import torch
from zlib_ng.zlib_ng import crc32

from hf_gpt2_port.model.checkpoint import Draft
from hf_gpt2_port.options import ConvertOptions, DataOptions, UploadOptions
from hf_gpt2_port.plumbing.paths import user_path

# Every declared option is a part of the recipe, unless it is listed here.
LEAVE_THE_MODEL_ALONE = {
    *("overwrite", "progress", "prompt", "push_to_hub", "base_url", "allow_network", "time_limit"),
    *DataOptions.__annotations__,
    *UploadOptions.__annotations__,
}
# What these do shows in the draft. So one that only lets more checkpoints through changes nothing.
SHOWN_BY_THE_DRAFT = {
    *("format", "n_head", "activation", "ignore_setting", "model", "script_args", "call"),
    *("tokenizer", "characters"),
}


def recipe(draft: Draft, options: Mapping[str, Any]) -> str:
    """Digest the options, and what was read apart from the weights' files and the head count."""
    names = ConvertOptions.__annotations__.keys() - LEAVE_THE_MODEL_ALONE - SHOWN_BY_THE_DRAFT
    given = {name: _plain(name, options[name]) for name in names if options.get(name) is not None}
    vocabulary = draft.vocabulary and [draft.vocabulary.spec, draft.vocabulary.options]
    model = [draft.format, draft.architecture | {"n_head": None}, draft.config, draft.generation]
    parts = [sorted(given.items()), model, vocabulary, draft.implies_gpt2_tokenizer]
    digest = hashlib.sha256(json.dumps(parts, default=str).encode())
    # Any file that a script imports or reads can change these.
    for tensor in {**draft.tensors, **draft.unfolded}.values() if draft.proof else ():
        values = tensor.load().cpu().contiguous().view(torch.uint8)
        digest.update(b"%d," % crc32(values.numpy().data))
    return digest.hexdigest()


def _plain(name: str, value: Any) -> Any:
    if name == "card":
        return user_path(value).read_bytes().hex()
    if name == "adapter":  # its files are compared, wherever they lie
        return bool(value)
    # The command line and Python spell the same value in different ways.
    values = value if isinstance(value, list | tuple) else [value]
    return [str(float(v)) if type(v) is int else str(v).removeprefix("torch.") for v in values]
