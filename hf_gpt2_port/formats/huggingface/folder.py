"""What all of transformers' formats have beside their weights, apart from the architecture."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from hf_gpt2_port.containers import zero
from hf_gpt2_port.containers.pickles import fields
from hf_gpt2_port.formats.huggingface import hf_config
from hf_gpt2_port.formats.toolkit import Format, Layout, Record, RunFiles, Source, if_gpt2_rows
from hf_gpt2_port.formats.toolkit.accounting import import_tensors
from hf_gpt2_port.hf_folder.names import WEIGHT_FILES
from hf_gpt2_port.model.checkpoint import SCORE, Draft, as_list
from hf_gpt2_port.model.vocabulary import Vocabulary
from hf_gpt2_port.tokenization.hf_files import find_pretrained
from hf_gpt2_port.tokenization.self_padding import PAD_TOKEN

TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
FACTORS = re.compile(r"temperature|\w+_penalty")
UNSET_LENGTH = ("max_length", 20)  # old releases wrote this default into every config
BOOKKEEPING = re.compile(r"_.*|transformers_version")
SCALE_WAS_USED = (
    "it was trained with the attention scale in its config, though the release of transformers "
    "that saved it ignores that unless attn_implementation is eager; compare its loss to be sure"
)
RUN_FILES = RunFiles(
    "transformers",
    [
        *(
            rf"(checkpoint-(?P<step>\d+)/)?{stem}(-\d+-of-\d+)?\.{suffix}(\.index\.json)?"
            for stem, suffix in WEIGHT_FILES.items()
        ),
        r"(checkpoint-(?P<step>\d+)/)?adapter_model\.safetensors",
        r"(checkpoint-(?P<step>\d+)/)?adapter_model\.bin",
        # What Trainer leaves of a sharded run.
        r"(checkpoint-(?P<step>\d+)/)?pytorch_model_fsdp(\.bin|_0/\.metadata)",
        rf"checkpoint-(?P<step>\d+)/global_step\d+/{zero.FIRST_FILES}",
        r"epoch=\d+-step=(?P<step>\d+)\.ckpt",
    ],
)


def hf_format(
    name: str,
    layouts: Sequence[Layout],
    *,
    config_of: Callable[[Source], Mapping[str, Any]] = hf_config.read_config,
    can_untie: bool = True,
    records: Callable[[Source], list[Record]] = hf_config.records_without_scales,
    **rest: Any,
) -> Format:
    """Declare one of transformers' formats, which differ in little but their layouts."""

    def read(source: Source) -> Draft:
        config = config_of(source)
        needs_head = can_untie and hf_config.has_own_head(config)
        draft = import_tensors(source.origin, source.tensors, layouts, needs_head)
        return _with_folder_settings(draft, source, config)

    def assumes_gpt2(source: Source, rows: int) -> bool:
        end = _token_ids(config_of(source), rows).get("eos_token_id", rows - 1)
        has_own = end != rows - 1 or source.beside("tokenizer_config.json")
        return if_gpt2_rows(source, rows) and not has_own

    return Format(
        name,
        layouts,
        read=read,
        records=records,
        tokenizer=_tokenizer,
        assumes_gpt2_tokenizer=assumes_gpt2,
        run_files=RUN_FILES,
        **rest,
    )


def _tokenizer(source: Source, draft: Draft) -> Vocabulary | None:
    places = (
        [source.path, *(folder / "config.json" for folder in source.above)] if source.path else []
    )
    return next(
        filter(
            None, (find_pretrained(near, source.files, source.split_pattern) for near in places)
        ),
        None,
    )


def _with_folder_settings(draft: Draft, source: Source, config: Mapping[str, Any]) -> Draft:
    """Carry over the special ids, the labels, and how the model generates."""
    rows = draft.sizes.vocab_size
    ids, generation = _token_ids(config, rows), _generation(source, config)
    carried = _as_json(
        {k: v for k, v in generation.items() if k not in TOKEN_IDS and v is not None}
    )
    # Typed by hand, these may be whole numbers, on which generate() would raise.
    carried |= {k: float(v) for k, v in carried.items() if FACTORS.fullmatch(k) and type(v) is int}
    if lost := [k for k, v in generation.items() if v and k not in (*carried, *TOKEN_IDS)]:
        note = f"generation settings that are objects, which JSON cannot hold: {', '.join(lost)}"
        draft = draft.noting("dropped", note)
    if source.is_torch and not source.is_live and _may_have_ignored_its_scale(config):
        draft = draft.noting("assumptions", SCALE_WAS_USED)
    tasks = _as_json({"task_specific_params": fields(config.get("task_specific_params"))})
    return replace(
        _as_it_was_padded(draft, source),
        config=ids | _classes(draft, config) | {k: v for k, v in tasks.items() if v},
        generation=carried | _token_ids(generation, rows),
    )


def _may_have_ignored_its_scale(config: Mapping[str, Any]) -> bool:
    is_usual = config.get("scale_attn_weights", True) and not config.get(
        "scale_attn_by_inverse_layer_idx"
    )
    is_affected = re.match(r"(4\.(4[2-9]|5\d)|5\.[0-3])\.", str(config.get("transformers_version")))
    return bool(is_affected and not is_usual and config.get("_attn_implementation") != "eager")


def _classes(draft: Draft, config: Mapping[str, Any]) -> dict[str, Any]:
    carried: dict[str, Any] = {}
    labels = config.get("id2label")
    if draft.is_classifier and isinstance(labels, dict):
        numbers = range(draft.tensors[SCORE].shape[0])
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
        settings = {k: v for k, v in config.items() if re.fullmatch(hf_config.GENERATION, str(k))}
        return {k: v for k, v in settings.items() if (k, v) != UNSET_LENGTH}
    return {str(k): v for k, v in settings.items() if not BOOKKEEPING.fullmatch(str(k))}


def _as_json(values: Mapping[str, Any]) -> dict[str, Any]:
    plain = {}
    for key, value in values.items():
        with suppress(TypeError, ValueError, RecursionError):
            plain[key] = json.loads(json.dumps(value))
    return plain


def _as_it_was_padded(draft: Draft, source: Source) -> Draft:
    """Recognise the book's classifier in a folder of ours, by its tokenizer's settings."""
    settings = source.json("tokenizer_config.json") if draft.is_classifier else {}
    pads_itself = settings.get("pad_token") == PAD_TOKEN
    if not pads_itself and settings.get("model_input_names") != ["input_ids"]:
        return draft
    length = settings.get("model_max_length")
    # In a folder of format 1, the whole context stands for a length that was not given.
    is_known = type(length) is int and 0 < length < draft.sizes.n_positions + pads_itself
    return replace(draft, reads_padding=True, padded_length=length if is_known else None)


def _token_ids(values: Mapping[str, Any], rows: int) -> dict[str, Any]:
    """Return the special ids that are in range. Old configs keep 50256 whatever the size."""
    found = {}
    for key in TOKEN_IDS:
        ids = as_list(values.get(key))
        if ids and all(type(n) is int and 0 <= n < rows for n in ids):
            found[key] = values[key] if key == "eos_token_id" else ids[0]  # only it may be a list
    return found
