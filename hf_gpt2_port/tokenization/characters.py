"""One id for each character: from a table, or from the training text."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path

from hf_gpt2_port.containers.source_files import SourceFiles
from hf_gpt2_port.errors import CheckpointError, UsageError, not_utf8
from hf_gpt2_port.model.vocabulary import (
    CHARACTERS,
    END_OF_TEXT,
    NO_SUCH_TOKEN,
    Vocabulary,
    added_token,
    bpe_model,
    require_token_ids,
    roles_by_name,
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
NO_ENDS = "the tokenizer puts no start or end token around a text; naming its code would show that"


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
    special = [token for token in table if len(token) > 1]
    spec = tokenizer_spec(
        bpe_model(table, [], unk_token=NO_SUCH_TOKEN),
        decoder={"type": "Fuse"},
        added_tokens=[added_token(token, table[token], special=True) for token in special],
    )
    theirs = roles_by_name(token for token in special if token not in OUR_TOKENS)
    ours = {role: n for role, names in NAMES_BY_ROLE.items() for n in names if n in table}
    assumptions = (NO_ENDS,) if theirs.keys() - {"pad_token"} else ()
    return Vocabulary(CHARACTERS, origin, spec, ours | theirs, assumptions=assumptions)
