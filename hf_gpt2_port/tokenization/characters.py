"""One id for each character: from nanoGPT's meta.pkl, a table, or the training text."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from hf_gpt2_port.containers.pickles import Stream, fields, read_pickle
from hf_gpt2_port.containers.source_files import SourceFiles
from hf_gpt2_port.errors import CheckpointError, UsageError, not_utf8, unsupported
from hf_gpt2_port.model.vocabulary import (
    CHARACTERS,
    END_OF_TEXT,
    Vocabulary,
    added_token,
    bpe_model,
    require_token_ids,
    tokenizer_spec,
)

BYTE_ORDER_MARK = "\ufeff"
CHARACTERS_AT_ONCE = 2**22
# The tokens that we add. The second name is for a table whose characters can spell the first.
END_NAMES, PAD_NAMES = (END_OF_TEXT, "⦃eos⦄"), ("<|pad|>", "⦃pad⦄")
# As in GPT-2, the end token has three roles. CTranslate2 needs them all.
NAMES_BY_ROLE = {
    **dict.fromkeys(("eos_token", "bos_token", "unk_token"), END_NAMES),
    "pad_token": PAD_NAMES,
}
OUR_TOKENS = {*END_NAMES, *PAD_NAMES}


def read_characters(path: Path, files: SourceFiles) -> Vocabulary | None:
    """Read a table of characters from a pickle, without running it. None if it has only a size."""
    entries = fields(read_pickle(Stream(path, files.map(path))))
    if "vocab_size" in entries and not entries.keys() & {"stoi", "itos"}:
        return None
    table = fields(entries.get("stoi"))
    plain = table.keys() - OUR_TOKENS
    if not plain or not all(isinstance(token, str) and len(token) == 1 for token in plain):
        raise unsupported(
            path,
            "not a table of single characters under 'stoi', but another kind of vocabulary",
            "Pass its tokenizer.json with --tokenizer, or pass --no-tokenizer.",
        )
    roles = {role: n for role, names in NAMES_BY_ROLE.items() for n in names if n in table}
    return replace(character_table(path.name, table, where=path), options=roles)


def characters_of_text(path: Path, files: SourceFiles, count: int) -> Vocabulary:
    """Make the table of `sorted(set(open(path).read()))`, which must have `count` entries."""
    if not path.is_file():
        raise UsageError(f"{path} is not a file. Pass --characters the text of the training run.")
    found: set[str] = set()
    try:
        with files.use(path).open(encoding="utf-8") as text:
            for piece in iter(partial(text.read, CHARACTERS_AT_ONCE), ""):
                found.update(piece)
    except UnicodeDecodeError as error:
        raise not_utf8(path) from error
    if len(found) == count + 1:  # training may have kept the mark as a character, or never had it
        found.discard(BYTE_ORDER_MARK)
    if len(found) != count:
        raise CheckpointError(
            f"{path} has {len(found):,} different characters, but the model has {count:,} tokens.",
            "One more or less shifts the ids, so pass the very text that it was trained on. If "
            "tokens were added after the characters, name them with --extra-tokens.",
        )
    return character_table(path.name, {c: n for n, c in enumerate(sorted(found))}, where=path)


def character_table(origin: str, table: Mapping[str, int], *, where: object) -> Vocabulary:
    """Make a tokenizer of characters. Any longer token is a special one, such as <pad>."""
    require_token_ids(where, table)
    # With an unknown token that is not in the table, a foreign character raises, as it does in
    # nanoGPT. Without one, it would be dropped in silence.
    spec = tokenizer_spec(
        bpe_model(table, [], unk_token="<character not in the table>"),
        decoder={"type": "Fuse"},
        added_tokens=[added_token(t, n, special=True) for t, n in table.items() if len(t) > 1],
    )
    return Vocabulary(CHARACTERS, origin, spec)
