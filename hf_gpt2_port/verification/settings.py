"""The settings that stock transformers reloads, against the Checkpoint's."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from transformers import GenerationConfig, GPT2Config

from hf_gpt2_port.activations import canonical
from hf_gpt2_port.checkpoint import EMBEDDING, Checkpoint, as_list
from hf_gpt2_port.output.configs import token_ids

Configs = Mapping[str, GPT2Config | GenerationConfig | None]
MEANINGS = {"n_head": "the head count, n_head,", "activation_function": "the activation"}
# Each would have transformers compute something else, or fetch and run code.
NOT_STOCK = ("add_cross_attention", "auto_map", "quantization_config", "transformers_weights")


def compare_settings(checkpoint: Checkpoint, config: GPT2Config) -> list[str]:
    expected: dict[str, Any] = asdict(checkpoint.sizes) | asdict(checkpoint.settings)
    expected["model_type"] = "gpt2"
    found = {key: getattr(config, key) for key in expected}
    found["n_inner"] = config.n_inner or 4 * config.n_embd
    for values in (expected, found):
        values["activation_function"] = canonical(values["activation_function"])
    problems = [
        f"{MEANINGS.get(key, key)} is {found[key]} in config.json, but {value} in the checkpoint"
        for key, value in expected.items()
        if found[key] != value
    ]
    is_tied = checkpoint.head_name == EMBEDDING
    if config.tie_word_embeddings != is_tied and not checkpoint.is_classifier:
        does, own = ("unties", "tied") if is_tied else ("ties", "untied")
        problems.append(f"config.json {does} the head, but the checkpoint's is {own}")
    if not getattr(config, "is_causal", True):
        problems.append("config.json turns is_causal off")
    return problems + [f"config.json sets {key}" for key in NOT_STOCK if getattr(config, key, None)]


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
