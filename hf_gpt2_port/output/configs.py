"""The entries of config.json and generation_config.json."""

from dataclasses import asdict
from typing import Any

from hf_gpt2_port.checkpoint import EMBEDDING, Checkpoint
from hf_gpt2_port.tokenization.vocabulary import GPT2_VOCAB_SIZE
from hf_gpt2_port.transforms.padding import ids_to_suppress

ROLES = ("bos_token", "eos_token", "pad_token")
PIPELINE_NEW_TOKENS = 256


def model_entries(checkpoint: Checkpoint) -> dict[str, Any]:
    sizes = checkpoint.sizes
    entries = asdict(sizes) | asdict(checkpoint.settings) | dict(checkpoint.config)
    entries |= token_ids(checkpoint)
    if labels := entries.get("id2label"):
        entries["label2id"] = {name: number for number, name in labels.items()}
    if limit := _length_limit(checkpoint):  # where the pipeline of transformers 4 looks for it
        entries["task_specific_params"] = {"text-generation": limit}
    return entries | {
        "n_ctx": sizes.n_positions,  # llama.cpp and mlx-lm still read it
        "n_inner": None if sizes.n_inner == 4 * sizes.n_embd else sizes.n_inner,
        "tie_word_embeddings": checkpoint.head_name == EMBEDDING,
    }


def generation_entries(checkpoint: Checkpoint) -> dict[str, Any]:
    ids = token_ids(checkpoint)
    entries = dict(checkpoint.generation) | ids
    stops = as_list(ids["eos_token_id"]) + as_list(checkpoint.generation.get("eos_token_id"))
    if len(unique := list(dict.fromkeys(stops))) > 1:
        entries["eos_token_id"] = unique
    if entries["pad_token_id"] is None and stops:  # or generate() warns that it had to choose
        entries["pad_token_id"] = stops[0]
    entries = _length_limit(checkpoint) | entries
    return entries | {"suppress_tokens": ids_to_suppress(checkpoint) or None}


def token_ids(checkpoint: Checkpoint) -> dict[str, Any]:
    """The tokenizer's, except that a classifier's pad_token_id decides which position it reads."""
    ids = {f"{role}_id": checkpoint.config.get(f"{role}_id") for role in ROLES}
    if checkpoint.vocabulary:
        roles = ROLES[:2] if checkpoint.is_classifier else ROLES
        return ids | {f"{role}_id": checkpoint.vocabulary.special_id(role) for role in roles}
    if checkpoint.implies_gpt2_tokenizer:
        return ids | dict.fromkeys(("bos_token_id", "eos_token_id"), GPT2_VOCAB_SIZE - 1)
    return ids


def as_list(ids: int | list[int] | None) -> list[int]:
    return [] if ids is None else list(ids) if isinstance(ids, list) else [ids]


def _length_limit(checkpoint: Checkpoint) -> dict[str, int]:
    """A pipeline asks for 256 new tokens unless told otherwise, and crashes past the context.

    Where they fit, nothing is set, since max_new_tokens would override a caller's max_length.
    """
    fitting = max(1, checkpoint.sizes.n_positions // 4)
    if checkpoint.is_classifier or fitting >= PIPELINE_NEW_TOKENS:
        return {}
    return {"max_new_tokens": fitting}
