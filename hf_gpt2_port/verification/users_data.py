"""The loss on the text or the tokens that the user names. Only numbers leave this file."""

import math
import os
from pathlib import Path

from hf_gpt2_port.containers.token_files import open_tokens
from hf_gpt2_port.errors import CheckpointError, UsageError
from hf_gpt2_port.model.checkpoint import Checkpoint
from hf_gpt2_port.options import DataOptions
from hf_gpt2_port.plumbing.paths import user_path
from hf_gpt2_port.tokenization.windows import Windows, windows_of_ids, windows_of_text
from hf_gpt2_port.verification.arrangements import require_best_arrangement
from hf_gpt2_port.verification.loss import chosen_device, measure

# The tokens that are sampled from a large file. Size is judged without the vocabulary, so that a
# checkpoint and its padded folder get the same windows.
BUDGET, BUDGET_IF_SMALL, SMALL_LAYERS_BY_WIDTH_SQUARED = 2**15, 2**17, 2**20
GUESSING = "the loss is no better than guessing: check that the data and the tokenizer are its own"


def with_loss_on_data(checkpoint: Checkpoint, options: DataOptions, scratch: Path) -> Checkpoint:
    """Measure the loss on the user's data, if there is any, and let it refute what --rename did."""
    if (path := data_path(options)) is None:
        return checkpoint
    windows = _windows(checkpoint, path, options, scratch)
    device = chosen_device(options.get("device"))
    if checkpoint.is_renamed:
        checkpoint = require_best_arrangement(checkpoint, windows, device)
    losses = measure(checkpoint, windows, device)
    checkpoint = checkpoint.with_losses(**losses.summary())
    return checkpoint.noting("notices", GUESSING) if _is_guessing(checkpoint) else checkpoint


def require_better_than_guessing(checkpoint: Checkpoint, options: DataOptions) -> None:
    """Refuse a model that cannot predict --text at all, which is how a wrong tokenizer shows."""
    if options.get("text") is not None and checkpoint.vocabulary and _is_guessing(checkpoint):
        raise CheckpointError(
            f"On {options['text']}, {checkpoint.origin} does no better than guessing: its loss is "
            f"{checkpoint.losses['loss']:.2f}, and guessing gives "
            f"{math.log(checkpoint.token_count):.2f}. That is what a wrong tokenizer looks like.",
            f"Check that the model was trained with this one ({checkpoint.vocabulary.origin}), "
            "and on text of this kind. If the model is untrained, leave out --text.",
        )


def _is_guessing(checkpoint: Checkpoint) -> bool:
    return checkpoint.losses["loss"] >= math.log(checkpoint.token_count)


def data_path(options: DataOptions) -> Path | None:
    """Return the file of --text or --tokens, and refuse options that do not go together."""
    text, tokens = options.get("text"), options.get("tokens")
    if text is not None and tokens is not None:
        raise UsageError("--text and --tokens each name the data. Leave one out.")
    if (given := tokens if text is None else text) is None:
        if options.get("max_tokens") or options.get("device"):
            raise UsageError("--max-tokens and --device need --text or --tokens.")
        return None
    if not os.path.isfile(path := user_path(given)):  # noqa: PTH113  (Path's raises on a long name)
        flag = "--tokens" if text is None else "--text"
        raise UsageError(f"{str(given)[:200]!r} is not a file. Give {flag} the path of one.")
    return path


def _windows(checkpoint: Checkpoint, path: Path, options: DataOptions, scratch: Path) -> Windows:
    sizes = checkpoint.sizes
    if checkpoint.is_classifier:
        raise UsageError(
            f"{checkpoint.origin} is a classifier, which predicts no tokens and so has no loss on "
            "them. Use --text and --tokens with a language model."
        )
    is_small = sizes.n_layer * sizes.n_embd**2 <= SMALL_LAYERS_BY_WIDTH_SQUARED
    budget = options.get("max_tokens") or (BUDGET_IF_SMALL if is_small else BUDGET)
    length, count = sizes.n_positions, max(1, budget // sizes.n_positions)
    if options.get("text") is None:
        return windows_of_ids(open_tokens(path, sizes.vocab_size), length, count)
    if checkpoint.vocabulary is None:
        raise UsageError(
            f"{checkpoint.origin} has no tokenizer to encode {path} with. Name one with "
            "--tokenizer, or pass its ids to --tokens."
        )
    return windows_of_text(path, checkpoint.vocabulary, length, count, scratch)
