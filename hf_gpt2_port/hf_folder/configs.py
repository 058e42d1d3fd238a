"""The entries of config.json and generation_config.json."""

from typing import Any

from hf_gpt2_port.model.checkpoint import EMBEDDING, TOKEN_ROLES, Checkpoint, as_list
from hf_gpt2_port.model.vocabulary import GPT2_VOCAB_SIZE
from hf_gpt2_port.transforms.padding import ids_to_suppress

PIPELINE_NEW_TOKENS = 256


def model_entries(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the entries of config.json."""
    sizes = checkpoint.sizes
    entries = checkpoint.architecture | dict(checkpoint.config) | token_ids(checkpoint)
    if labels := entries.get("id2label"):
        entries["label2id"] = {name: number for number, name in labels.items()}
    if limit := _length_limit(checkpoint):  # where the pipeline of transformers 4 looks for it
        entries["task_specific_params"] = {"text-generation": limit} | dict(
            entries.get("task_specific_params", {})
        )
    return entries | {
        "n_ctx": sizes.n_positions,  # llama.cpp and mlx-lm still read it
        "n_inner": None if sizes.n_inner == 4 * sizes.n_embd else sizes.n_inner,
        "tie_word_embeddings": checkpoint.head_name == EMBEDDING,
    }


def generation_entries(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the source's own settings, with what keeps generate() inside the model."""
    entries = _length_limit(checkpoint) | dict(checkpoint.generation)
    entries |= token_ids(checkpoint, generating=True)
    if entries["pad_token_id"] is None:  # or generate() warns that it had to choose
        entries["pad_token_id"] = next(iter(as_list(entries["eos_token_id"])), None)
    own = [number for number in as_list(entries.get("suppress_tokens")) if type(number) is int]
    return entries | {"suppress_tokens": sorted({*own, *ids_to_suppress(checkpoint)}) or None}


def token_ids(checkpoint: Checkpoint, *, generating: bool = False) -> dict[str, Any]:
    """Return the model's own special ids, and the tokenizer's where it records none."""
    vocabulary, ids = checkpoint.vocabulary, {}
    for role in TOKEN_ROLES:
        found = checkpoint.own_id(role, generating=generating)
        if checkpoint.is_classifier and role == "pad_token":  # it decides which position is read
            found = checkpoint.config.get("pad_token_id")
        elif found is None and vocabulary:
            found = vocabulary.special_id(role)
        elif found is None and checkpoint.implies_gpt2_tokenizer and role != "pad_token":
            found = GPT2_VOCAB_SIZE - 1
        ids[f"{role}_id"] = found
    return ids


def _length_limit(checkpoint: Checkpoint) -> dict[str, int]:
    """Limit a pipeline's 256 new tokens where they would run past the context and crash.

    Where they fit, nothing is set, since max_new_tokens would override a caller's max_length.
    """
    fitting = max(1, checkpoint.sizes.n_positions // 4)
    has_own = "max_length" in checkpoint.generation
    if checkpoint.is_classifier or fitting >= PIPELINE_NEW_TOKENS or has_own:
        return {}
    return {"max_new_tokens": fitting}
