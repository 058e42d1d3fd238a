"""The settings that stock transformers reloads, against the Checkpoint's."""

from dataclasses import asdict
from typing import Any

from transformers import GenerationConfig, GPT2Config

from hf_gpt2_port.activations import canonical
from hf_gpt2_port.checkpoint import EMBEDDING, Checkpoint
from hf_gpt2_port.output.configs import as_list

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
    if (
        config.tie_word_embeddings
        and checkpoint.head_name != EMBEDDING
        and not checkpoint.is_classifier
    ):
        problems.append(
            "config.json ties the head to the embedding, but the checkpoint's is untied"
        )
    if not config.tie_word_embeddings and checkpoint.head_name == EMBEDDING:
        problems.append("config.json unties the head, but the checkpoint's is the embedding")
    return problems + [f"config.json sets {key}" for key in NOT_STOCK if getattr(config, key, None)]


def compare_special_ids(
    config: GPT2Config, generation: GenerationConfig | None, tokenizer: Any | None
) -> list[str]:
    problems = []
    places = {"config.json": config} | (
        {"generation_config.json": generation} if generation else {}
    )
    for file, values in places.items():
        for key in ("bos_token_id", "eos_token_id"):
            ids, own = as_list(getattr(values, key)), getattr(tokenizer, key, None)
            if any(not 0 <= number < config.vocab_size for number in ids):
                problems.append(f"{key} is {ids[0]} in {file}, which is outside the vocabulary")
            elif own is not None and own not in ids:
                problems.append(
                    f"{key} is {own} in the tokenizer, but {getattr(values, key)} in {file}"
                )
    return problems
