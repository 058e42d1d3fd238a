"""An end and a pad token for a character model, without which many programs crash on it.

They take inert rows, so no probability changes, and names that its characters cannot spell, so no
id does.
"""

from dataclasses import replace

import torch

from hf_gpt2_port.errors import UsageError
from hf_gpt2_port.model.checkpoint import Checkpoint
from hf_gpt2_port.model.vocabulary import CHARACTERS
from hf_gpt2_port.options import ModelOptions
from hf_gpt2_port.tokenization.characters import NAMES_BY_ROLE
from hf_gpt2_port.tokenization.extra_rows import with_special_tokens
from hf_gpt2_port.transforms.folds import with_constant_norm
from hf_gpt2_port.transforms.padding import inert_tail, with_padding

LACKING = (
    "there is no end token, which TRL and lm-evaluation-harness need; --end-token adds one, with "
    "the same logits for every character"
)


def with_room_for_end_token(checkpoint: Checkpoint) -> Checkpoint:
    """Make sure that rows for the tokens are there, or can be inert, for --end-token."""
    vocabulary = checkpoint.vocabulary
    if not _missing_tokens(checkpoint):
        if not (vocabulary and vocabulary.special_id("eos_token") is not None):
            raise UsageError(
                f"--end-token is for a language model with a character tokenizer and no end id of "
                f"its own, which {checkpoint.origin} is not. Leave it out."
            )
        return checkpoint
    is_ready = _spare_rows(checkpoint) or _are_inert(_with_spare_rows(checkpoint))
    return checkpoint if is_ready else with_constant_norm(checkpoint)


def with_end_token(checkpoint: Checkpoint, options: ModelOptions) -> Checkpoint:
    """Add the tokens if that changes nothing else or is asked for, and otherwise say how to."""
    wanted, missing = options.get("end_token"), _missing_tokens(checkpoint)
    if wanted is False or not missing:
        return checkpoint
    may_grow = wanted or options.get("pad_vocab") is None
    roomy = _with_spare_rows(checkpoint) if may_grow else checkpoint
    if not (wanted or _are_inert(roomy)):
        return checkpoint.noting("limits", LACKING)
    rows = range(roomy.token_count, roomy.sizes.vocab_size)
    ids = dict(zip(dict.fromkeys(missing.values()), rows, strict=False))
    roles = {role: ids[name] for role, name in missing.items() if name in ids}
    step = "added " + " and ".join(f"{name} as id {row}" for name, row in ids.items())
    return with_special_tokens(roomy, ids, roles).noting("steps", step)


def _missing_tokens(checkpoint: Checkpoint) -> dict[str, str]:
    """Name the tokens to add, by their role. A model with an end token of its own gets none."""
    vocabulary = checkpoint.vocabulary
    if not vocabulary or vocabulary.kind != CHARACTERS or checkpoint.is_classifier:
        return {}
    known = vocabulary.ids.keys()
    missing = {
        role: rare if usual in known or set(usual) <= known else usual
        for role, (usual, rare) in NAMES_BY_ROLE.items()
        if vocabulary.special_id(role) is None and checkpoint.own_id(role, generating=True) is None
    }
    return missing if "eos_token" in missing else {}


def _spare_rows(checkpoint: Checkpoint) -> int:
    return checkpoint.sizes.vocab_size - checkpoint.token_count


def _with_spare_rows(checkpoint: Checkpoint) -> Checkpoint:
    if _spare_rows(checkpoint):
        return checkpoint
    rows = checkpoint.token_count + len(set(_missing_tokens(checkpoint).values()))
    return replace(with_padding(checkpoint, rows, 0), notes=checkpoint.notes)


def _are_inert(checkpoint: Checkpoint) -> bool:
    """Tell whether there are spare rows, and none can be likely even in TRL's usual bfloat16."""
    return 0 < _spare_rows(checkpoint) <= inert_tail(checkpoint, torch.bfloat16)
