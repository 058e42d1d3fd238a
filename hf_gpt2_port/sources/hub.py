"""Sources and tokenizers on the Hugging Face Hub."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from huggingface_hub import hf_hub_download, snapshot_download

from hf_gpt2_port.checkpoint import GPT2_REPOSITORY
from hf_gpt2_port.errors import NetworkError, UsageError
from hf_gpt2_port.folder_names import SHARD_INDEX, WEIGHTS
from hf_gpt2_port.hub_client import talking_to_hub

ADDRESS = re.compile(r"hf:(?P<repo>[\w.-]+(/[\w.-]+)?)(@(?P<revision>[^/]+))?(/(?P<inner>.+?))?/?")
SIDE_FILES = [
    *("config.json", "generation_config.json", "hparams.json", "params.json", "conversion.json"),
    *("tokenizer*", "special_tokens*", "added_tokens.json", "chat_template.jinja", "vocab.*"),
    *("merges.txt", "encoder.json", "sp.model", "meta.pkl", "assets/tokenizer/*"),
]
# A repository often has the same weights several times over. The first kind that it has is taken.
WEIGHT_KINDS = [
    [WEIGHTS, "model-*-of-*.safetensors", SHARD_INDEX],
    ["pytorch_model*.bin", "pytorch_model.bin.index.json"],
    ["tf_model*.h5", "tf_model.h5.index.json"],
    ["flax_model*.msgpack", "flax_model.msgpack.index.json"],
    ["*.pt", "*.pth", "*.pkl", "*.ckpt", "*.bin", "*.h5", "*.index", "*.data-*", "checkpoint"],
]


def download_source(address: str, *, weights: bool = True) -> Path:
    parts = ADDRESS.fullmatch(address)
    if parts is None or ".." in (parts["inner"] or "").split("/"):
        raise UsageError(f"{address} must have the form hf:org/name[@revision][/file].")
    inner = parts["inner"]

    def download(patterns: Sequence[str]) -> Path:
        with talking_to_hub(f"download {address}"):
            folder = snapshot_download(
                parts["repo"], revision=parts["revision"], allow_patterns=list(patterns)
            )
        return Path(str(folder))

    if inner:
        siblings = [(Path(inner).parent / name).as_posix() for name in SIDE_FILES]
        return download([inner, f"{inner}/*", f"{inner}.*", *siblings]) / inner
    if not weights:
        return download(SIDE_FILES)
    for patterns in WEIGHT_KINDS:
        folder = download([*SIDE_FILES, *patterns])
        if any(any(folder.glob(pattern)) for pattern in patterns):
            break
    return folder


def gpt2_tokenizer_files(names: Sequence[str]) -> list[Path] | None:
    """From the cache if possible, since they never change. None if the Hub is out of reach."""
    for cached in (True, False):
        with suppress(NetworkError), talking_to_hub("download GPT-2's tokenizer"):
            paths = [hf_hub_download(GPT2_REPOSITORY, n, local_files_only=cached) for n in names]
            return [Path(str(path)) for path in paths]
    return None
