"""One id for each word, where the user gives the rule that finds the words of a text."""

from hf_gpt2_port.errors import UsageError
from hf_gpt2_port.model.vocabulary import (
    NO_SUCH_TOKEN,
    WORDS,
    Vocabulary,
    require_token_ids,
    roles_by_name,
    split_stage,
    tokenizer_spec,
)
from hf_gpt2_port.tokenization.dialects import compiles, in_dialect
from hf_gpt2_port.tokenization.split_patterns import named_pattern
from hf_gpt2_port.tokenization.tables import Table, specials

AT_WHITE_SPACE = "whitespace"
AS_TYPED = "a word is looked up as it is typed, capitals too, and an unknown word {}"


def word_table(table: Table, split_pattern: str) -> Vocabulary:
    """Make a tokenizer that looks up each match of a pattern, as re.findall gives them."""
    require_token_ids(table.origin, table.ids)
    pattern = r"\S+" if split_pattern == AT_WHITE_SPACE else named_pattern(split_pattern)
    regex = in_dialect(pattern, "regex" if r"\p{" in pattern else "re")
    if not compiles(regex):
        raise UsageError(f"--split-pattern is no valid regex: {split_pattern!r}.")
    special = specials(table.ids)
    unknown = next((token for token in special if "unk" in token.lower()), None)
    spec = tokenizer_spec(
        {"type": "WordLevel", "vocab": table.ids, "unk_token": unknown or NO_SUCH_TOKEN},
        pre_tokenizer=split_stage(regex, "Removed", invert=True),
    )
    note = AS_TYPED.format(f"becomes {unknown}" if unknown else "raises an error")
    return Vocabulary(WORDS, table.origin, spec, roles_by_name(special), assumptions=(note,))
