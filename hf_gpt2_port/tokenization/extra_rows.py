"""Rows past the tokenizer's end: a trainer's padding, or tokens whose names were lost."""

from collections.abc import Container
from dataclasses import replace
from typing import cast

from hf_gpt2_port.errors import UsageError
from hf_gpt2_port.model.checkpoint import (
    EMBEDDING,
    TOKEN_ROLES,
    AnyCheckpoint,
    BaseCheckpoint,
    as_list,
)
from hf_gpt2_port.model.tensors import with_rows
from hf_gpt2_port.model.vocabulary import (
    END_OF_TEXT,
    Vocabulary,
    added_token,
    is_rounded_up,
    placeholder,
)
from hf_gpt2_port.tokenization.writing import as_long_as


def with_extra_rows(checkpoint: AnyCheckpoint, names: list[str]) -> AnyCheckpoint:
    """Give `names` to the first rows past the tokenizer, and keep any other trained ones in use."""
    vocabulary, rows = checkpoint.vocabulary, checkpoint.sizes.vocab_size
    if vocabulary is None:
        return checkpoint
    first = vocabulary.size
    _require_free(checkpoint, vocabulary, names)
    special = {role: _special_rows(checkpoint, role, range(first, rows)) for role in TOKEN_ROLES}
    last = max((n for found in special.values() for n in found), default=0)
    end = max(_end_of_trained(checkpoint, first), first + len(names), last + 1)
    roles = {role: found[0] for role, found in special.items() if found}
    if END_OF_TEXT in names and vocabulary.special_id("eos_token") is None:
        roles.setdefault("eos_token", first + names.index(END_OF_TEXT))
    tokens = {n: placeholder(n) for n in roles.values()} | dict(enumerate(names, first))
    if tokens:
        vocabulary = _with_tokens(vocabulary, tokens, roles)
    if names:
        checkpoint = _unsuppressed(checkpoint, range(first, first + len(names)))
        checkpoint = checkpoint.noting("steps", f"named {len(names):,} rows by --extra-tokens")
    if nameless := end - vocabulary.size:
        vocabulary = replace(vocabulary, nameless=nameless)
        checkpoint = checkpoint.noting(
            "limits",
            f"{nameless:,} rows past the tokenizer's end look like trained tokens, so they stay in "
            f"use, from {placeholder(vocabulary.size)} on; --extra-tokens names them",
        )
    return replace(checkpoint, vocabulary=vocabulary)


def with_special_tokens(
    checkpoint: AnyCheckpoint, ids: dict[str, int], roles: dict[str, int]
) -> AnyCheckpoint:
    """Name the first rows that have no token, and give them roles such as eos_token."""
    tokens = {row: name for name, row in ids.items()}
    named = _with_tokens(cast(Vocabulary, checkpoint.vocabulary), tokens, roles)
    return _unsuppressed(replace(checkpoint, vocabulary=replace(named, nameless=0)), tokens)


def _special_rows(checkpoint: BaseCheckpoint, role: str, among: range) -> list[int]:
    recorded = (checkpoint.own_id(role, generating=each) for each in (False, True))
    return [number for ids in recorded for number in as_list(ids) if number in among]


def _end_of_trained(checkpoint: BaseCheckpoint, tokens: int) -> int:
    """Return the first row of padding, at or after the tokenizer's end.

    People add a few tokens. Many rows, a round number or equal rows are padding.
    """
    embedding, end = checkpoint.tensors[EMBEDDING], tokens
    rows = embedding.shape[0]
    if rows == tokens or is_rounded_up(tokens, rows):
        return tokens
    extra = embedding.load()[tokens:]
    for span, slab in with_rows(extra.split(1024)):
        differing = (slab != extra[-1]).any(1).nonzero()
        end = tokens + span.start + int(differing[-1]) + 1 if len(differing) else end
    if end == rows - 1 and extra[-1].any():  # the last row equals only itself
        end = rows
    is_few = end - tokens <= max(8, tokens // 10)
    return end if is_few and not is_rounded_up(tokens, end) else tokens


def _require_free(checkpoint: BaseCheckpoint, vocabulary: Vocabulary, names: list[str]) -> None:
    free = checkpoint.sizes.vocab_size - vocabulary.size
    if len(names) > free:
        raise UsageError(
            f"--extra-tokens has {len(names):,} names, but {checkpoint.origin} has {free:,} rows "
            f"past the end of {vocabulary.origin}. Name only the tokens that were added to it."
        )
    if taken := [name for name in names if name in vocabulary.ids or names.count(name) > 1]:
        raise UsageError(
            f"--extra-tokens would give {taken[0]!r} a second id. Name each added token once."
        )


def _with_tokens(
    vocabulary: Vocabulary, tokens: dict[int, str], roles: dict[str, int]
) -> Vocabulary:
    """Add tokens at their ids, and make those that the model starts, ends and pads with special."""
    added = [token for token in vocabulary.spec["added_tokens"] if token["id"] not in tokens]
    added += [added_token(t, n, special=n in roles.values()) for n, t in sorted(tokens.items())]
    # The library numbers added tokens afresh unless the model has them, and all before them, too.
    renamed = replace(vocabulary, spec={**vocabulary.spec, "added_tokens": added})
    spec = as_long_as(renamed, max(*tokens, *vocabulary.ids.values()) + 1)
    options = {**vocabulary.options, **{role: tokens[n] for role, n in roles.items()}}
    renamed = replace(vocabulary, spec=spec, options=options)
    return renamed.encoding_around({token: n for n, token in tokens.items()})


def _unsuppressed(checkpoint: AnyCheckpoint, rows: Container[int]) -> AnyCheckpoint:
    """Stop suppressing rows that a folder of ours had no token for, now that they have one."""
    suppressed = checkpoint.generation.get("suppress_tokens")
    if not isinstance(suppressed, list):
        return checkpoint
    kept = [number for number in suppressed if number not in rows]
    return replace(checkpoint, generation={**checkpoint.generation, "suppress_tokens": kept})
