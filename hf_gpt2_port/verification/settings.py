"""The settings that stock transformers reloads, against the Checkpoint's."""

import re
from collections.abc import Mapping
from typing import Any

from transformers import GenerationConfig, GPT2Config

from hf_gpt2_port.hf_folder.configs import model_entries, token_ids
from hf_gpt2_port.model.activations import canonical
from hf_gpt2_port.model.checkpoint import Checkpoint, as_list

Configs = Mapping[str, GPT2Config | GenerationConfig | None]
MEANINGS = {"n_head": "the head count, n_head,", "activation_function": "the activation"}
# What we write that another tool need not: labels, defaults, a copy of n_positions, and the special
# ids, which have a check of their own.
FREE = re.compile(r"id2label|label2id|problem_type|task_specific_params|n_ctx|\w+_token_id")
# Each would have transformers compute something else, or fetch and run code.
NOT_STOCK = ("add_cross_attention", "auto_map", "quantization_config", "transformers_weights")


def compare_settings(checkpoint: Checkpoint, config: GPT2Config) -> list[str]:
    """List where a config differs from the one that we would write, in all that is not FREE."""
    written: dict[str, Any] = model_entries(checkpoint) | {"model_type": "gpt2"}
    expected = {key: value for key, value in written.items() if not FREE.fullmatch(key)}
    found: dict[str, Any] = {key: getattr(config, key, None) for key in expected}
    for values in (expected, found):
        values["activation_function"] = canonical(values["activation_function"])
        values["n_inner"] = values["n_inner"] or 4 * values["n_embd"]
    is_tied, ties = (values.pop("tie_word_embeddings") for values in (expected, found))
    problems = [
        f"{MEANINGS.get(key, key)} is {found[key]} in config.json, but {value} in the checkpoint"
        for key, value in expected.items()
        if found[key] != value
    ]
    if ties != is_tied and not checkpoint.is_classifier:
        does, own = ("unties", "tied") if is_tied else ("ties", "untied")
        problems.append(f"config.json {does} the head, but the checkpoint's is {own}")
    if not getattr(config, "is_causal", True):
        problems.append("config.json turns is_causal off")
    return problems + [f"config.json sets {key}" for key in NOT_STOCK if getattr(config, key, None)]


def foreign_attention(entries: Mapping[str, Any]) -> list[str]:
    """List any attention but torch's own that config.json names. It could be a kernel to fetch.

    Releases of transformers differ in which of the keys they honour, so all are read here.
    """
    return [
        f"config.json asks for the attention {str(name)[:60]}, which cannot be run here"
        for key, name in entries.items()
        if "attn_implementation" in key and name not in (None, True, False, "eager", "sdpa")
    ]


def compare_special_ids(
    checkpoint: Checkpoint, configs: Configs, tokenizer: Any | None
) -> list[str]:
    """List the ids that are neither the tokenizer's nor the source's own."""
    return [
        f"{key} is {own} in the tokenizer, but {ids[0] if ids else 'not set'} in {file}"
        for file, key, ids in _special_ids(configs)
        if (own := getattr(tokenizer, key, None)) is not None
        and own not in ids
        and not (
            ids and ids == as_list(token_ids(checkpoint, generating=file != "config.json")[key])
        )
    ]


def ids_outside(configs: Configs, rows: int) -> list[str]:
    """List the special ids that have no row."""
    return [
        f"{key} is {number} in {file}, which is outside the vocabulary and crashes generate()"
        for file, key, ids in _special_ids(configs)
        for number in ids
        if number not in range(rows)
    ]


def _special_ids(configs: Configs) -> list[tuple[str, str, list[int]]]:
    return [
        (file, key, as_list(getattr(config, key)))
        for file, config in configs.items()
        if config is not None
        for key in ("bos_token_id", "eos_token_id")
    ]
