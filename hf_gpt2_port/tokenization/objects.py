"""A tokenizer that the user has in Python: a library's object, or a list or dict of tokens."""

import json
import re
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, models, pre_tokenizers

from hf_gpt2_port.containers.source_files import SourceFiles
from hf_gpt2_port.errors import UsageError
from hf_gpt2_port.model.vocabulary import WORDS, Vocabulary, roles_by_name
from hf_gpt2_port.tokenization.characters import character_table
from hf_gpt2_port.tokenization.finding import read_tokenizer
from hf_gpt2_port.tokenization.ranks import ranked_bpe

SPLIT_AT_SPACES = "the tokens are words, and a text is split into them at white space alone"
SPECIAL = re.compile(r"<.+>|\[.+\]")


def read_object(given: Any, scratch: Path) -> Vocabulary:
    """Read a transformers or tokenizers object, a tiktoken encoding, or a table of tokens."""
    if isinstance(given, Mapping | list | tuple):
        return _from_table(_ids(given))
    origin = f"a {type(given).__name__}"
    if hasattr(given, "_mergeable_ranks"):  # tiktoken's own way to get at an encoding's parts
        vocabulary = ranked_bpe(given._mergeable_ranks, given._special_tokens, given._pat_str)
        return replace(
            vocabulary,
            origin="a tiktoken encoding",
            trainer_encode=lambda text: given.encode(text, allowed_special="all"),
        )
    folder = Path(tempfile.mkdtemp(dir=scratch))
    if hasattr(given, "save_pretrained"):
        given.save_pretrained(folder)
        encode = given.encode
    elif hasattr(given, "to_str"):
        (folder / "tokenizer.json").write_text(given.to_str(), encoding="utf-8")
        encode = None
    else:
        raise UsageError(
            f"tokenizer= cannot read {origin}, whose rules are in its own code. If it has an id "
            "for each character or word, pass that table as a dict."
        )
    vocabulary = read_tokenizer(folder, SourceFiles(scratch))
    own = replace(vocabulary, trainer_encode=encode, ends=((), ())) if encode else vocabulary
    return replace(own, origin=origin)


def _ids(given: Mapping[Any, Any] | list[Any] | tuple[Any, ...]) -> dict[str, int]:
    """Return the ids of a list of tokens, or of a dict in either direction."""
    pairs = given.items() if isinstance(given, Mapping) else enumerate(given)
    tokens = [(a, b) if isinstance(a, str) else (b, a) for a, b in pairs]
    is_valid = all(isinstance(t, str) and t and type(n) is int and n >= 0 for t, n in tokens)
    if not (is_valid and 0 < len(tokens) == len(dict(tokens)) == len({n for _, n in tokens})):
        raise UsageError("tokenizer= must list different strings, or give each an id of its own.")
    return dict(tokens)


def _from_table(ids: dict[str, int]) -> Vocabulary:
    origin, special = "a table of tokens", list(filter(SPECIAL.fullmatch, ids))
    roles = roles_by_name(special)
    plain = ids.keys() - set(special)
    if all(len(token) == 1 for token in plain):
        return replace(character_table(origin, ids, where="tokenizer="), options=roles)
    if any(token.split() != [token] or re.match("Ġ.|▁.|##.", token) for token in plain):
        raise UsageError(
            "tokenizer= has pieces of words, and a table does not say how to cut a text into them.",
            "Pass the tokenizer itself, or its tokenizer.json.",
        )
    # As with characters, an unknown word raises: it may only have been split in another way.
    words = Tokenizer(models.WordLevel(ids, unk_token="<word not in the table>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return Vocabulary(
        WORDS, origin, json.loads(words.to_str()), roles, assumptions=(SPLIT_AT_SPACES,)
    )
