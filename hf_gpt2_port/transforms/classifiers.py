"""A classifier's labels, and the padding that the book's classifier was trained to read."""

from collections.abc import Sequence
from dataclasses import replace

from hf_gpt2_port.checkpoint import SCORE, Checkpoint
from hf_gpt2_port.errors import UsageError
from hf_gpt2_port.tokenization.vocabulary import BYTE_LEVEL, END_OF_TEXT

# How byte-level BPE spells the byte 0xFF, which UTF-8 text never contains.
IMPOSSIBLE_TOKEN = "\xff"


def with_classifier_options(
    checkpoint: Checkpoint, labels: Sequence[str] | None, padded_length: int | None
) -> Checkpoint:
    if not checkpoint.is_classifier:
        if labels or padded_length:
            raise UsageError(
                f"{checkpoint.origin} is not a classifier. Leave out --labels and --padded-length."
            )
        return checkpoint
    count = checkpoint.tensors[SCORE].shape[0]
    names = _label_names(checkpoint, labels, count)
    checkpoint = replace(
        checkpoint, config={**checkpoint.config, "id2label": dict(enumerate(names))}
    )
    context = checkpoint.sizes.n_positions
    if padded_length and padded_length > context:
        raise UsageError(f"--padded-length must be at most the model's context, {context}.")
    if padded_length or checkpoint.reads_padding:
        return _reading_its_padding(checkpoint, padded_length or checkpoint.padded_length)
    return checkpoint


def _label_names(checkpoint: Checkpoint, labels: Sequence[str] | None, count: int) -> list[str]:
    if not labels:
        known = checkpoint.config.get("id2label", {})
        return [known.get(number, f"LABEL_{number}") for number in range(count)]
    parts = labels.split(",") if isinstance(labels, str) else labels
    names = [str(name).strip() for name in parts]
    if len(names) != count or len(set(names)) != count or not all(names):
        raise UsageError(
            f"{checkpoint.origin} has {count} classes. Give --labels that many different names, "
            "in order and separated by commas."
        )
    return names


def _reading_its_padding(checkpoint: Checkpoint, length: int | None) -> Checkpoint:
    """transformers reads the last position that is not pad_token_id, so that must never occur."""
    vocabulary = checkpoint.vocabulary
    checkpoint = replace(checkpoint, reads_padding=True, padded_length=length)
    if vocabulary is None:
        return checkpoint
    if (
        vocabulary.kind != BYTE_LEVEL
        or not {END_OF_TEXT, IMPOSSIBLE_TOKEN} <= vocabulary.ids.keys()
    ):
        note = f"the tokenizer has no {END_OF_TEXT} to pad with: pad the ids as in training"
        return checkpoint.noting("limits", note)
    options: dict[str, object] = {
        "pad_token": END_OF_TEXT,
        "padding_side": "right",
        "model_input_names": ["input_ids"],
    }
    if length:
        options["model_max_length"] = length
    else:
        note = "the length that texts were padded to in training is not stored; see --padded-length"
        checkpoint = checkpoint.noting("limits", note)
    return replace(
        checkpoint,
        vocabulary=replace(vocabulary, options={**vocabulary.options, **options}),
        config={**checkpoint.config, "pad_token_id": vocabulary.ids[IMPOSSIBLE_TOKEN]},
    )
