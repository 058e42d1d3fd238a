"""tiktoken's kind of tokenizer: byte strings with ranks, and a pattern that splits a text."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from hf_gpt2_port.model.vocabulary import BYTE_LEVEL, Vocabulary
from hf_gpt2_port.tokenization.byte_level import byte_level_bpe
from hf_gpt2_port.tokenization.letters import spelled
from hf_gpt2_port.tokenization.merges import merges_by_rank
from hf_gpt2_port.tokenization.split_patterns import splitting_by


def ranked_bpe(ranks: Mapping[bytes, int], special: Mapping[str, int], pattern: str) -> Vocabulary:
    """Make the byte-level BPE that gives the same ids."""
    tokens = {spelled(token): rank for token, rank in ranks.items()}
    parts = merges_by_rank(tokens)
    merges = [pair for pair in parts.values() if len(pair) == 2]
    vocabulary = byte_level_bpe("ranks", {**tokens, **special}, merges, list(special))
    vocabulary = splitting_by(vocabulary, pattern)
    if vocabulary.kind == BYTE_LEVEL and len(merges) == len(parts):
        return vocabulary
    # tiktoken looks a whole piece up before it merges anything.
    model = vocabulary.spec["model"] | {"ignore_merges": True}
    return replace(vocabulary, kind="BPE", spec={**vocabulary.spec, "model": model})


def checked_by_tiktoken(
    vocabulary: Vocabulary, ranks: dict[bytes, int], special: Mapping[str, int], pattern: str
) -> Vocabulary:
    """Have tiktoken itself give the ids to compare with, if it is installed and can."""
    with suppress(ImportError, ValueError):
        from tiktoken import Encoding

        encoding = Encoding("ranks", pat_str=pattern, mergeable_ranks=ranks, special_tokens={})
        return replace(vocabulary, trainer_encode=encoding.encode_ordinary).encoding_around(special)
    return vocabulary
