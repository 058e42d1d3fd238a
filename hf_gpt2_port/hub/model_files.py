"""Which files belong to a model, in a folder and in a repository."""

from dataclasses import dataclass
from pathlib import Path

from hf_gpt2_port.containers.sniffing import refuse_placeholder
from hf_gpt2_port.containers.source_files import SourceFiles
from hf_gpt2_port.errors import CheckpointError, UsageError, some
from hf_gpt2_port.hf_folder.card import without_our_claims
from hf_gpt2_port.hf_folder.names import (
    ADAPTER_CONFIG,
    ANY_WEIGHTS,
    CARD,
    SHARD_INDEX,
    SIDE_FILES,
    WEIGHTS,
)
from hf_gpt2_port.plumbing import conversion_json
from hf_gpt2_port.tokenization.hf_files import CHAT_TEMPLATES


@dataclass(frozen=True)
class ModelFiles:
    """What a push sends."""

    # By name: each file, or the text that goes in its place.
    contents: dict[str, Path | bytes]
    # The model's files that are no longer, or never were, those that we verified.
    changed: list[str]


def model_files(folder: Path) -> ModelFiles:
    """Collect what transformers would load, with our record and claims only if they still hold."""
    if not (folder / "config.json").is_file():
        raise UsageError(f"{folder} has no config.json. Pass a folder that `convert` wrote.")
    paths = (*folder.iterdir(), *folder.glob(f"{CHAT_TEMPLATES}/*"))
    present = sorted(path.relative_to(folder).as_posix() for path in paths if path.is_file())
    weights, written = _weights(folder), conversion_json.read_record(folder)
    _require_one_model(folder, present, weights, written["files"] if written else [])
    names = [*weights, *filter(SIDE_FILES.fullmatch, present)]
    contents: dict[str, Path | bytes] = {name: folder / name for name in names}
    changed = []
    if written:
        changed = [name for name in names if conversion_json.has_changed(folder, written, name)]
        changed += [n for n in written["files"] if SIDE_FILES.fullmatch(n) and n not in present]
    is_verified = written and not changed
    if is_verified:
        contents[conversion_json.NAME] = folder / conversion_json.NAME
    if CARD in present:
        card = folder / CARD
        contents[CARD] = card if is_verified else without_our_claims(card.read_bytes(), card)
    return ModelFiles(dict(sorted(contents.items())), sorted(changed))


def _weights(folder: Path) -> list[str]:
    names = [WEIGHTS]
    if not (folder / WEIGHTS).is_file():
        index = folder / SHARD_INDEX
        places = SourceFiles(folder).json(index).get("weight_map") if index.is_file() else None
        shards = sorted(set(map(str, places.values()))) if isinstance(places, dict) else []
        if not shards or not all(map(ANY_WEIGHTS.fullmatch, shards)):
            raise UsageError(
                f"{folder} has no safetensors weights. Convert it, and push the result."
            )
        names = [SHARD_INDEX, *shards]
    if missing := [name for name in names if not (folder / name).is_file()]:
        raise CheckpointError(f"{folder} is missing {some(missing)}. Copy or save it again.")
    for name in names:
        refuse_placeholder(folder / name)
    return names


def _require_one_model(
    folder: Path, present: list[str], loaded: list[str], ours: list[str]
) -> None:
    """Refuse a folder where the user's own training may lie in files that would stay behind."""
    if ADAPTER_CONFIG in present:
        raise UsageError(
            f"{folder} has a PEFT adapter ({ADAPTER_CONFIG}) that a push would leave behind. Save "
            "the result of peft's merge_and_unload() to a new folder, and push that."
        )
    # save_pretrained leaves the weights of another layout in place, and they may win at loading.
    rivals = [n for n in present if ANY_WEIGHTS.fullmatch(n) and n not in (*loaded, *ours)]
    if rivals and (loaded[0] in ours or SHARD_INDEX in rivals):
        raise UsageError(
            f"{folder} has two sets of weights: {loaded[0]}, which transformers loads, and "
            f"{some(rivals, 3)}, which may be newer. Move the one that you do not want."
        )
