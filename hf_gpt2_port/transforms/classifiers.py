"""A classifier's labels, and the padding that the book's classifier was trained to read."""

from collections.abc import Sequence
from dataclasses import replace

from hf_gpt2_port.errors import UsageError
from hf_gpt2_port.model.checkpoint import SCORE, BaseCheckpoint, Checkpoint
from hf_gpt2_port.model.vocabulary import END_OF_TEXT, IMPOSSIBLE_TOKEN
from hf_gpt2_port.options import ModelOptions


def with_classifier_options(checkpoint: Checkpoint, options: ModelOptions) -> Checkpoint:
    """Name a classifier's labels, and set the length that its texts are padded to."""
    labels, padded_length = options.get("labels"), options.get("padded_length")
    if not checkpoint.is_classifier:
        if labels or padded_length:
            raise UsageError(
                f"{checkpoint.origin} is not a classifier. Leave out --labels and --padded-length."
            )
        return checkpoint
    count = checkpoint.tensors[SCORE].shape[0]
    names = _label_names(checkpoint, labels, count)
    config = {**checkpoint.config, "id2label": dict(enumerate(names))}
    checkpoint = replace(checkpoint, config=config)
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


def padding_questions(checkpoint: BaseCheckpoint) -> dict[str, str]:
    """Return what a tokenizer must be told to feed this classifier as its training did."""
    vocabulary = checkpoint.vocabulary
    if not checkpoint.reads_padding or not (vocabulary or checkpoint.implies_gpt2_tokenizer):
        return {}
    cause = f"{checkpoint.origin} is a classifier that reads the end of its padding"
    if vocabulary and not vocabulary.can_pad_itself:
        return {
            "--no-tokenizer": f"{cause}, and {vocabulary.origin} cannot pad with {END_OF_TEXT} as "
            "the book does. Pass --no-tokenizer, and pad the ids yourself as in training."
        }
    question = (
        f"{cause}, so its labels depend on the length that texts were padded to, which is not "
        "stored. Pass --padded-length with the max_length of its training set."
    )
    return {} if checkpoint.padded_length else {"--padded-length": question}


def _reading_its_padding(checkpoint: Checkpoint, length: int | None) -> Checkpoint:
    """Make transformers read the very last position, by a pad id that never occurs."""
    vocabulary = checkpoint.vocabulary
    never = vocabulary.ids[IMPOSSIBLE_TOKEN] if vocabulary and vocabulary.can_pad_itself else None
    config = {**checkpoint.config, "pad_token_id": never}
    return replace(checkpoint, reads_padding=True, padded_length=length, config=config)
