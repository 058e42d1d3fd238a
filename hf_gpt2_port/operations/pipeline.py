"""The order of the steps from a source to a finished Checkpoint, for every operation."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from hf_gpt2_port.containers.contents import torch_dtype
from hf_gpt2_port.errors import ask
from hf_gpt2_port.model.checkpoint import Checkpoint, Draft
from hf_gpt2_port.operations.session import Session
from hf_gpt2_port.options import CastOptions, texts
from hf_gpt2_port.sources.reading import noting_assumptions
from hf_gpt2_port.sources.tokenizer_choice import require_tokenizer_to_extend, with_gpt2_tokenizer
from hf_gpt2_port.tokenization.end_token import with_end_token, with_room_for_end_token
from hf_gpt2_port.transforms.classifiers import with_classifier_options
from hf_gpt2_port.transforms.folds import fold
from hf_gpt2_port.transforms.head_count import with_measured_head_count
from hf_gpt2_port.transforms.padding import with_padding
from hf_gpt2_port.transforms.values import require_finite, with_dtype
from hf_gpt2_port.verification.trainers_loss import with_trainers_loss_checked


@dataclass(frozen=True)
class Prepared:
    """A Checkpoint as it is to be used, and what it can be checked against."""

    checkpoint: Checkpoint
    exact: Checkpoint  # before any cast and padding
    as_read: Draft


def prepare(
    session: Session,
    *,
    for_transformers: bool = False,
    needs_tokenizer: bool = True,
    may_be_refuted: bool = False,
    amend: Callable[[Draft], Draft] = lambda draft: draft,
) -> Prepared:
    """Read, resolve, attach the tokenizer, cast and, `for_transformers`, pad.

    Without `needs_tokenizer`, GPT-2's is not downloaded unless the model's config depends on it.
    If the model `may_be_refuted` by its trainer's loss, that is only noted, for a diagnosis.
    `amend` may answer the draft's questions from elsewhere.
    """
    options = session.options
    draft = as_read = amend(session.read())  # the format's layout renames and transposes
    ask(draft.questions)
    draft = resolve(draft, session)
    if may_be_refuted and (refusal := draft.questions.get("--ignore-setting")):
        draft = draft.answered("--ignore-setting").noting("notices", " ".join(refusal.split()))
    checkpoint = exact = draft.finished()
    if needs_tokenizer or (for_transformers and exact.is_classifier):
        checkpoint = with_gpt2_tokenizer(checkpoint, session.files, options)
    if session.stage:
        require_tokenizer_to_extend(checkpoint, options)
    if options.get("end_token"):
        checkpoint = with_room_for_end_token(checkpoint)
    # The cast comes first, so that the padding is inert for the weights as they are stored.
    checkpoint = with_dtype(checkpoint, _dtype(options))
    if for_transformers:
        checkpoint = with_padding(checkpoint, options.get("pad_vocab"), draft.default_padding)
        checkpoint = with_end_token(checkpoint, options)
        checkpoint = with_classifier_options(checkpoint, options)
    return Prepared(checkpoint, exact, as_read)


def resolve(draft: Draft, session: Session) -> Draft:
    """Settle all that measuring can, and fold what GPT-2 lacks. The rest is asked."""
    folded = fold(noting_assumptions(draft))
    require_finite(folded, _dtype(session.options))
    if folded.n_head is None:
        folded = with_measured_head_count(folded, draft)
    return with_trainers_loss_checked(folded, texts(session.options.get("ignore_setting")))


def _dtype(options: CastOptions) -> torch.dtype | None:
    dtype = options.get("dtype")
    return torch_dtype(dtype.removeprefix("torch.")) if isinstance(dtype, str) else dtype
