"""minbpe's .model file: a pattern, the special tokens, and the two ids of each merge."""

from dataclasses import replace
from pathlib import Path

from hf_gpt2_port.containers.source_files import SourceFiles
from hf_gpt2_port.errors import damaged, parsing
from hf_gpt2_port.model.vocabulary import Vocabulary
from hf_gpt2_port.tokenization.byte_tables import byte_bpe, with_recorded_pattern
from hf_gpt2_port.tokenization.merges import Merge, table_of_merges
from hf_gpt2_port.tokenization.split_patterns import NO_SPLIT
from hf_gpt2_port.tokenization.tables import Table

HEADER = "minbpe v1"


def looks_like_minbpe(path: Path) -> bool:
    """Tell whether a file starts as minbpe's do."""
    with path.open("rb") as file:
        return file.readline(32).decode("utf-8-sig", "replace").strip() == HEADER


def read_minbpe(path: Path, files: SourceFiles, split_pattern: str | None) -> Vocabulary:
    """Read the file of a BasicTokenizer, which has no pattern, or of a RegexTokenizer."""
    with parsing(path, "a model of minbpe"):
        _, pattern, count, *rest = (line.strip() for line in files.text(path).split("\n"))
        lines = [line.rsplit(maxsplit=1) for line in rest if line]
        special = {int(number): token.encode() for token, number in lines[: int(count)]}
        merges: list[Merge] = [(int(left), int(right)) for left, right in lines[int(count) :]]
    table = table_of_merges(merges)
    if table is None or table.tokens.keys() & special.keys():
        raise damaged(path, "it has an impossible id, or a merge that makes too long a token")
    vocabulary = byte_bpe(Table({**table.tokens, **special}, path.name), merges)
    vocabulary = with_recorded_pattern(vocabulary, path, pattern or NO_SPLIT, split_pattern)
    return replace(vocabulary, origin=path.name)
