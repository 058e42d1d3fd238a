"""Which files belong to a model, in a folder and in a repository."""

import re
from pathlib import Path

from hf_gpt2_port import record
from hf_gpt2_port.errors import CheckpointError, UsageError, some
from hf_gpt2_port.files import SourceFiles
from hf_gpt2_port.folder_names import CARD, SHARD_INDEX, WEIGHTS
from hf_gpt2_port.sniffing import refuse_placeholder

ANY_WEIGHTS = re.compile(
    r"(model|pytorch_model|tf_model|flax_model)(-\d+-of-\d+)?"
    r"\.(safetensors|bin|h5|msgpack)(\.index\.json)?"
)
# transformers reads whichever of these it finds, so a stale one changes the model.
SIDE_FILES = (
    *("config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"),
    *("vocab.json", "merges.txt", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", record.NAME),
)


def belongs_to_model(name: str) -> bool:
    return name in SIDE_FILES or bool(ANY_WEIGHTS.fullmatch(name))


def model_files(folder: Path) -> list[str]:
    """Those that conversion.json lists or, without one, those that transformers would load."""
    if not (folder / "config.json").is_file():
        raise UsageError(f"{folder} has no config.json. Pass a folder that `convert` wrote.")
    weights = _weights(folder)
    written = record.read_record(folder)
    if written is None:
        names = [*weights, *(name for name in (*SIDE_FILES, CARD) if (folder / name).is_file())]
        names = [name for name in names if name != record.NAME]
    else:
        names = [name for name in written["files"] if belongs_to_model(name) or name == CARD]
        if not set(weights) <= set(names):
            raise CheckpointError(
                f"{folder} has weights that its {record.NAME} does not list: {some(weights)}. "
                f"If they are the ones to upload, delete {record.NAME}."
            )
    if missing := [name for name in names if not (folder / name).is_file()]:
        raise CheckpointError(f"{folder} is missing {some(missing)}. Convert the checkpoint again.")
    for name in weights:
        refuse_placeholder(folder / name)
    return sorted(names)


def _weights(folder: Path) -> list[str]:
    if (folder / WEIGHTS).is_file():
        return [WEIGHTS]
    index = folder / SHARD_INDEX
    places = SourceFiles(folder).json(index).get("weight_map") if index.is_file() else None
    shards = sorted(set(map(str, places.values()))) if isinstance(places, dict) else []
    if not shards or not all(map(ANY_WEIGHTS.fullmatch, shards)):
        raise UsageError(f"{folder} has no safetensors weights. Convert it, and push the result.")
    return [SHARD_INDEX, *shards]
