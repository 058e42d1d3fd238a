"""What all of transformers' formats have beside their weights, apart from the architecture."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from hf_gpt2_port.checkpoint import SCORE, Checkpoint
from hf_gpt2_port.containers.pickles import fields
from hf_gpt2_port.formats.base import RunFiles, Source
from hf_gpt2_port.formats.hf_config import GENERATION
from hf_gpt2_port.tokenization.pretrained import find_pretrained
from hf_gpt2_port.tokenization.self_padding import PAD_TOKEN
from hf_gpt2_port.tokenization.vocabulary import GPT2_VOCAB_SIZE, Vocabulary

TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
FACTORS = re.compile(r"temperature|\w+_penalty")
UNSET_LENGTH = ("max_length", 20)  # old releases wrote this default into every config
BOOKKEEPING = re.compile(r"_.*|transformers_version")
WEIGHT_FILES = {
    "model": "safetensors",
    "pytorch_model": "bin",
    "tf_model": "h5",
    "flax_model": "msgpack",
}
RUN_FILES = RunFiles(
    "transformers",
    [
        *(
            rf"(checkpoint-(?P<step>\d+)/)?{stem}(-\d+-of-\d+)?\.{suffix}(\.index\.json)?"
            for stem, suffix in WEIGHT_FILES.items()
        ),
        r"epoch=\d+-step=(?P<step>\d+)\.ckpt",
    ],
)


def with_folder_settings(
    checkpoint: Checkpoint, source: Source, config: Mapping[str, Any]
) -> Checkpoint:
    """Carry over the special ids, the labels, and how the model generates."""
    rows = checkpoint.sizes.vocab_size
    ids, generation = _token_ids(config, rows), _generation(source, config)
    carried = _as_json(
        {k: v for k, v in generation.items() if k not in TOKEN_IDS and v is not None}
    )
    # Typed by hand, these may be whole numbers, on which generate() would raise.
    carried |= {k: float(v) for k, v in carried.items() if FACTORS.fullmatch(k) and type(v) is int}
    if lost := [k for k, v in generation.items() if v and k not in (*carried, *TOKEN_IDS)]:
        note = f"generation settings that are objects, which JSON cannot hold: {', '.join(lost)}"
        checkpoint = checkpoint.noting("dropped", note)
    tasks = _as_json({"task_specific_params": fields(config.get("task_specific_params"))})
    ends_like_gpt2 = ids.get("eos_token_id", GPT2_VOCAB_SIZE - 1) == GPT2_VOCAB_SIZE - 1
    is_gpt2 = rows == GPT2_VOCAB_SIZE and ends_like_gpt2
    return replace(
        _as_it_was_padded(checkpoint, source),
        config=ids | _classes(checkpoint, config) | {k: v for k, v in tasks.items() if v},
        generation=carried | _token_ids(generation, rows),
        implies_gpt2_tokenizer=is_gpt2 and not source.beside("tokenizer_config.json"),
    )


def tokenizer(source: Source, checkpoint: Checkpoint) -> Vocabulary | None:
    return find_pretrained(source.path, source.files) if source.path else None


def _classes(checkpoint: Checkpoint, config: Mapping[str, Any]) -> dict[str, Any]:
    carried: dict[str, Any] = {}
    labels = config.get("id2label")
    if checkpoint.is_classifier and isinstance(labels, dict):
        numbers = range(checkpoint.tensors[SCORE].shape[0])
        names = [labels.get(str(n), labels.get(n)) for n in numbers]
        if all(isinstance(name, str) for name in names):
            carried["id2label"] = dict(enumerate(names))
    if config.get("problem_type") in ("regression", "multi_label_classification"):
        carried["problem_type"] = config["problem_type"]
    return carried


def _generation(source: Source, config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that generate() would use: a module's, their file's, or the config's."""
    held = (fields(fields(m).get("generation_config")) for m in source.state.modules.values())
    settings = next(filter(None, held), None) or source.json("generation_config.json")
    if not settings:
        settings = {k: v for k, v in config.items() if re.fullmatch(GENERATION, str(k))}
        return {k: v for k, v in settings.items() if (k, v) != UNSET_LENGTH}
    return {str(k): v for k, v in settings.items() if not BOOKKEEPING.fullmatch(str(k))}


def _as_json(values: Mapping[str, Any]) -> dict[str, Any]:
    plain = {}
    for key, value in values.items():
        with suppress(TypeError, ValueError, RecursionError):
            plain[key] = json.loads(json.dumps(value))
    return plain


def _as_it_was_padded(checkpoint: Checkpoint, source: Source) -> Checkpoint:
    """A classifier with no attention mask is how we write the book's."""
    settings = source.json("tokenizer_config.json") if checkpoint.is_classifier else {}
    pads_itself = settings.get("pad_token") == PAD_TOKEN
    if not pads_itself and settings.get("model_input_names") != ["input_ids"]:
        return checkpoint
    length = settings.get("model_max_length")
    # In a folder of format 1, the whole context stands for a length that was not given.
    is_known = type(length) is int and 0 < length < checkpoint.sizes.n_positions + pads_itself
    return replace(checkpoint, reads_padding=True, padded_length=length if is_known else None)


def _token_ids(values: Mapping[str, Any], rows: int) -> dict[str, Any]:
    """Old configs keep 50256 whatever the vocabulary's size, and that crashes generate."""

    def is_valid(value: Any) -> bool:
        return all(
            type(n) is int and 0 <= n < rows for n in (value if type(value) is list else [value])
        )

    return {key: values[key] for key in TOKEN_IDS if is_valid(values.get(key))}
