"""A text file with one token on each line and no settings: WordPiece, or just a list of words."""

from pathlib import Path

from hf_gpt2_port.containers.source_files import SourceFiles
from hf_gpt2_port.model.vocabulary import Vocabulary
from hf_gpt2_port.tokenization.saved_data import SavedData
from hf_gpt2_port.tokenization.tables import as_table
from hf_gpt2_port.tokenization.unreadable import unreadable
from hf_gpt2_port.tokenization.word_piece import is_chinese, read_bare_word_piece


def read_word_list(
    path: Path, files: SourceFiles, rows: int, split_pattern: str | None
) -> Vocabulary:
    """Read the file as WordPiece if its tokens show that it is one, and otherwise as a table."""
    lines = files.text(path).rstrip("\n \t").split("\n")
    tokens = [line.strip(" \t") or line for line in lines]
    has_pieces = any(token.startswith("##") and token.strip("#") for token in tokens)
    if has_pieces or ("[UNK]" in tokens and "[CLS]" in tokens and is_chinese(tokens)):
        return read_bare_word_piece(path, files)
    table = as_table(tokens, path.name)
    # An empty line may be a line break that is a token, and then the lines after it are shifted.
    if table is None or "" in tokens or not (rows <= 2 * table.size and table.fits(table.size)):
        raise unreadable(path, "a text, but not a list of the model's tokens with one on each line")
    return SavedData().vocabulary([table], split_pattern)
