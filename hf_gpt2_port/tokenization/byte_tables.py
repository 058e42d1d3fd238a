"""A byte-level BPE that its author saved as data: a table of byte strings, and perhaps merges."""

from collections.abc import Sequence
from dataclasses import replace

from hf_gpt2_port.errors import NAME_ITS_CODE, MissingSettingError
from hf_gpt2_port.model.vocabulary import Vocabulary, require_token_ids, roles_by_name
from hf_gpt2_port.plumbing import limits
from hf_gpt2_port.tokenization.byte_level import byte_level_bpe
from hf_gpt2_port.tokenization.dialects import compiles, in_dialect
from hf_gpt2_port.tokenization.letters import ALPHABET, spelled
from hf_gpt2_port.tokenization.merges import Merge, merges_by_rank
from hf_gpt2_port.tokenization.split_patterns import (
    NO_SPLIT,
    PATTERNS,
    ask_for_pattern,
    cut_token,
    fitting_patterns,
    named_pattern,
    only_pattern,
    splitting_by,
)
from hf_gpt2_port.tokenization.tables import Table, specials

USUAL_ORDER = "the tokenizer applies its earliest merge first, and adds no token around a text"
RECORDED = "the tokenizer's code split texts by the pattern that {} records"


def byte_bpe(table: Table, merges: Sequence[Merge] | None) -> Vocabulary:
    """Make the BPE of a table, with GPT-2's pattern. Without `merges`, the ids give their order."""
    ids, origin = table.ids, table.origin
    require_token_ids(origin, ids)
    if merges is None:
        limits.enforce(origin, "bytes in one token", max(map(len, ids)), limits.NAME_LENGTH)
        pairs = [parts for parts in merges_by_rank(ids).values() if len(parts) == 2]
    else:
        parts = ([table.tokens.get(p) if isinstance(p, int) else p for p in m] for m in merges)
        pairs = [[spelled(p) if isinstance(p, bytes) else "" for p in pair] for pair in parts]
    merged = set(map("".join, pairs))
    unmerged = [token for token in ids if len(token) > 1 and token not in merged]
    is_closed = all(a in ids and b in ids and a + b in ids for a, b in pairs)
    if not (is_closed and ids.keys() >= ALPHABET and unmerged == specials(unmerged)):
        raise MissingSettingError(
            f"{origin} has a table of bytes, but not the merges that make all its tokens.",
            f"To convert it, {NAME_ITS_CODE}",
        )
    vocabulary = byte_level_bpe(origin, ids, pairs, unmerged)
    options = {**vocabulary.options, **roles_by_name(unmerged)}
    return replace(vocabulary, options=options, assumptions=(USUAL_ORDER,))


def with_recorded_pattern(
    vocabulary: Vocabulary, file: object, recorded: str | None, split_pattern: str | None
) -> Vocabulary:
    """Split by the user's pattern, or else by the file's, or else by one that is beyond doubt."""
    if split_pattern:
        return splitting_by(vocabulary, named_pattern(split_pattern))
    if not vocabulary.spec["model"]["merges"]:
        return splitting_by(vocabulary, NO_SPLIT)
    if recorded is None or not compiles(in_dialect(recorded)):
        return splitting_by(vocabulary, PATTERNS[only_pattern(file, vocabulary, PATTERNS)])
    if token := cut_token(vocabulary, recorded):
        finding = f"The pattern that {file} records cannot have made its token {token[:40]!r}."
        raise ask_for_pattern(finding, fitting_patterns(vocabulary, PATTERNS))
    assumptions = (*vocabulary.assumptions, RECORDED.format(vocabulary.origin))
    return replace(splitting_by(vocabulary, recorded), assumptions=assumptions)
