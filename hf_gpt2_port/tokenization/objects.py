"""A tokenizer that the user has in Python: any object, two functions, or a table of tokens."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hf_gpt2_port.errors import UsageError
from hf_gpt2_port.model.vocabulary import Vocabulary
from hf_gpt2_port.tokenization.libraries import LIBRARIES, is_librarys, read_librarys
from hf_gpt2_port.tokenization.matching.calls import UsersTokenizer
from hf_gpt2_port.tokenization.matching.search import Matcher
from hf_gpt2_port.tokenization.saved_data import SavedData
from hf_gpt2_port.tokenization.tables import as_table
from hf_gpt2_port.tokenization.wanted import Wanted


def read_object(given: Any, name: str | None, wanted: Wanted, scratch: Path) -> Vocabulary:
    """Return the stock tokenizer for something of the user's, which messages call by `name`."""
    if is_librarys(given) and type(given).__module__.partition(".")[0] in LIBRARIES:
        return read_librarys(given, scratch)
    match given:
        case [encode, decode] if callable(encode):
            name = name or "the functions in tokenizer="
        case str() | Mapping() | list() | tuple():
            return _from_table(given, name or "tokenizer=", wanted)
        case _ if callable(getattr(given, "encode", None)):
            encode, decode = given.encode, getattr(given, "decode", None)
            name = name or f"a {type(given).__name__}"
        case _:
            raise UsageError(
                f"{name} is a {type(given).__name__}, and not a tokenizer.",
                "Name an object with encode and decode, that pair of functions, or a table.",
            )
    matcher = Matcher(UsersTokenizer(name, encode, decode, wanted.rows), wanted.texts, scratch)
    with matcher.running():
        return matcher.match()


def _from_table(given: Any, name: str, wanted: Wanted) -> Vocabulary:
    table = as_table(given, "the table in " + name if name.endswith("=") else name)
    if table is None or len(set(table.tokens.values())) != len(given):
        raise UsageError(f"{name} must list different strings, or give each an id of its own.")
    return SavedData().vocabulary([table], wanted.split_pattern)
