"""A tokenizer that its author saved as plain data: in the checkpoint, in JSON or in pickles."""

import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any

from hf_gpt2_port.containers.contents import Opaque
from hf_gpt2_port.containers.opening import read_tree
from hf_gpt2_port.containers.pickles import fields
from hf_gpt2_port.containers.sniffing import PICKLED, sniff
from hf_gpt2_port.containers.source_files import SourceFiles
from hf_gpt2_port.containers.wrapped_settings import TRAINING_STATE
from hf_gpt2_port.errors import NAME_ITS_CODE, CheckpointError, MissingSettingError
from hf_gpt2_port.model.tensors import LazyTensor
from hf_gpt2_port.model.vocabulary import Vocabulary, require_token_ids
from hf_gpt2_port.plumbing import conversion_json
from hf_gpt2_port.tokenization.byte_tables import byte_bpe, with_recorded_pattern
from hf_gpt2_port.tokenization.characters import character_table
from hf_gpt2_port.tokenization.dialects import compiles, in_dialect
from hf_gpt2_port.tokenization.merges import Merge, as_merges, table_of_merges
from hf_gpt2_port.tokenization.rank_files import require_ranks
from hf_gpt2_port.tokenization.ranks import checked_by_tiktoken, ranked_bpe
from hf_gpt2_port.tokenization.tables import Table, as_table, specials
from hf_gpt2_port.tokenization.words import AT_WHITE_SPACE, word_table

DATA_SUFFIXES = (".json", ".pkl", ".pickle", ".pt", ".pth")
DEPTH, MOST_VALUES, MOST_CHILDREN, MOST_FILES = 5, 20_000, 256, 64
# No table takes more bytes for each row, in all its copies, or fewer.
MOST_BYTES, FEWEST_BYTES = 400, 0.5
FEWEST_MERGES = 8
SPLIT_PATTERN = re.compile(r"(?=.*\\[ps]).*\|.*", re.DOTALL)
PIECE = re.compile(r"[Ġ▁]\w|##\w| \w|.*\w(</w>|@@)$")
TIKTOKEN = "tiktoken.core.Encoding"


@dataclass
class SavedData:
    """All that has the shape of a tokenizer's part, in some trees of plain values."""

    tables: list[Table] = field(default_factory=list)
    merges: list[list[Merge]] = field(default_factory=list)
    patterns: set[str] = field(default_factory=set)
    encodings: dict[str, Opaque] = field(default_factory=dict)  # pickled tiktoken ones, by origin
    # The files that hold any of them, by name.
    paths: dict[str, Path] = field(default_factory=dict)

    def search(self, tree: Any, name: str) -> bool:
        """Add what a tree holds, and tell whether it is free of tensors."""
        pending, seen, has_tensors = [("", tree, 0, False)], set[int](), False
        for key, value, depth, is_in_object in islice(pending, MOST_VALUES):
            has_tensors |= isinstance(value, LazyTensor)
            if id(value) in seen or not isinstance(value, Mapping | list | tuple | str | Opaque):
                continue
            seen.add(id(value))
            origin = f"{key[:60]} in {name}" if key else name
            # An object may hold a pattern that its code uses only to train.
            if not self._add(value, origin, trusts_pattern=not is_in_object) and depth < DEPTH:
                inside = is_in_object or isinstance(value, Opaque)
                pending += [
                    (f"{key}.{k}" if key else str(k), child, depth + 1, inside)
                    for k, child in _children(value)
                    if not TRAINING_STATE.search(str(k))
                ]
        return not has_tensors

    def fitting(self, rows: int) -> list[Table]:
        """List the largest tables that could be those of a model with so many rows."""
        made = (table_of_merges(m) for m in self.merges if 0 <= rows - len(m) - 256 <= rows // 2)
        tables = [table for table in self.tables if table.fits(rows)] or [
            replace(table, origin=" and ".join(self.paths) or "the merges in the checkpoint")
            for table in made
            if table and table.fits(rows)
        ]
        largest = max((table.size for table in tables), default=0)
        return [table for table in tables if table.size == largest]

    def largest(self) -> list[Table]:
        """List the largest tables, whatever the model's size."""
        likely = [t for t in self.tables if t.is_sizeable or (t.is_characters and not t.is_list)]
        size = max((table.size for table in likely if table.fits(table.size)), default=0)
        return [table for table in likely if table.size == size]

    def vocabulary(self, tables: Sequence[Table], split_pattern: str | None) -> Vocabulary:
        """Make the tokenizer of some tables. Ask if they disagree, or leave anything open."""
        table = next((table for table in tables if table.is_bytes), tables[0])
        for other in tables:
            require_agreement(other, table)
        if encoding := self.encodings.get(table.origin):
            return replace(_tiktoken_encoding(encoding, table.origin), origin=table.origin)
        if table.is_characters:
            return character_table(table.origin, table.ids, where=table.origin)
        if table.is_bytes:
            return self._byte_level(table, split_pattern)
        is_pieces = self.merges or sum(map(bool, map(PIECE.match, table.ids))) > table.size // 20
        is_pieces = is_pieces or all(
            len(token) == 1 for token in table.ids.keys() - specials(table.ids)
        )
        if split_pattern and not is_pieces:
            return word_table(table, split_pattern)
        raise ask_how_to_split(table.origin, is_pieces=bool(is_pieces))

    def _add(self, value: Any, origin: str, *, trusts_pattern: bool) -> bool:
        """Keep a value if it is a part of a tokenizer, and tell whether it is."""
        if isinstance(value, Opaque) and value.name == TIKTOKEN:
            if table := _table_of_encoding(value, origin):
                self.tables.append(table)
                self.encodings[origin] = value
        elif isinstance(value, str) and SPLIT_PATTERN.fullmatch(value[:1000]):
            self.patterns |= {value} if trusts_pattern else set()
        elif (merges := as_merges(value)) and len(merges) >= FEWEST_MERGES:
            self.merges.append(merges)
            # A list of words with a space in them has that shape too.
            self.tables += filter(None, [as_table(value, origin)])
        elif table := as_table(value.items if isinstance(value, Opaque) else value, origin):
            self.tables.append(table)
            # Settings such as {"chars": "abc"} may look like a table, and hold one.
            return len(table.tokens) > MOST_CHILDREN or isinstance(value, str)
        else:
            return False
        return True

    def _byte_level(self, table: Table, split_pattern: str | None) -> Vocabulary:
        apart = (t for t in self.tables if not t.is_list and list(t.ids) == specials(t.ids))
        named = {n: token.encode() for each in apart for token, n in each.ids.items()}
        whole = Table({**named, **table.tokens}, table.origin)
        vocabulary = byte_bpe(whole, max(self.merges, key=len, default=None))
        recorded = next(iter(self.patterns)) if len(self.patterns) == 1 else None
        return with_recorded_pattern(vocabulary, table.origin, recorded, split_pattern)


def saved_in(trees: Mapping[str, Any]) -> SavedData:
    """Search some trees of values, each under the name that messages call it by."""
    saved = SavedData()
    for name, tree in trees.items():
        saved.search(tree, name)
    return saved


def saved_in_file(path: Path, files: SourceFiles) -> SavedData:
    """Search a JSON file, a pickle or a checkpoint."""
    saved = saved_in({path.name: _tree(path, files)})
    return replace(saved, paths={path.name: path})


def saved_in_folders(folders: Iterable[Path], rows: int, scratch: Path) -> SavedData:
    """Search the files in some folders for the table of a model with so many rows."""
    return saved_in_files((path for each in folders for path in _data_files(each)), rows, scratch)


def saved_in_files(paths: Iterable[Path], rows: int, scratch: Path) -> SavedData:
    """Search the files that have the size to hold such a table. Other checkpoints do not count."""
    saved = SavedData()
    for path in islice((path for path in paths if _could_hold_table(path, rows)), MOST_FILES):
        found = SavedData()
        with suppress(CheckpointError, OSError):  # if it is named like a tokenizer, that is noted
            is_data = found.search(_tree(path, SourceFiles(scratch)), path.name)
            if is_data and (found.merges or found.fitting(rows)):
                saved.tables += found.tables
                saved.merges += found.merges
                saved.patterns |= found.patterns
                saved.encodings |= found.encodings
                saved.paths.setdefault(path.name, path)
    return saved


def require_agreement(table: Table, other: Table | Vocabulary) -> None:
    """Ask which is the model's, if a table and another tokenizer give different ids."""
    if not table.agrees_with(other):
        raise MissingSettingError(
            f"Two tokenizers could be the model's, and they disagree: {table.origin}, and "
            f"{other.origin}. {difference(table, other)}",
            f"Pass --tokenizer with the file that holds only the right one. Or {NAME_ITS_CODE}",
        )


def difference(table: Table, other: Table | Vocabulary) -> str:
    """Name a token to which a table and another tokenizer give different ids."""
    differing = (token for token, n in table.ids.items() if other.ids.get(token) != n)
    token = min(differing, key=lambda token: (not token.isalnum(), token not in other.ids))
    found = other.ids.get(token, "no id")
    return f"The first gives {token[:40]!r} the id {table.ids[token]}, and the second {found}."


def ask_how_to_split(origin: str, *, is_pieces: bool) -> MissingSettingError:
    """Make the question about a table of words, or of pieces of words."""
    finding = (
        f"{origin} is a table of {'pieces of words or of bytes' if is_pieces else 'words'}. A "
        "table does not show how a text is split into its tokens."
    )
    rule = (
        f" If that code only splits, pass --split-pattern {AT_WHITE_SPACE} or, in place of "
        f"{AT_WHITE_SPACE}, the regex that it gives to re.findall."
    )
    return MissingSettingError(
        finding, f"To convert it, {NAME_ITS_CODE}{'' if is_pieces else rule}"
    )


def _children(value: Any) -> list[tuple[Any, Any]]:
    items = enumerate(value) if isinstance(value, list | tuple) else fields(value).items()
    return list(islice(items, MOST_CHILDREN))


def _tree(path: Path, files: SourceFiles) -> Any:
    return read_tree(path, files) if sniff(files.use(path)) in PICKLED else files.json_value(path)


def _data_files(folder: Path) -> list[Path]:
    with suppress(OSError):
        paths = [path for path in folder.iterdir() if path.suffix.lower() in DATA_SUFFIXES]
        # Among thousands of samples, a table has one of the names without a number.
        paths.sort(key=lambda path: (bool(re.search(r"\d\d", path.name)), path.name))
        return paths[: 4 * MOST_FILES]
    return []


def _could_hold_table(path: Path, rows: int) -> bool:
    with suppress(OSError):
        is_data = path.suffix.lower() in DATA_SUFFIXES and path.is_file()
        is_data = is_data and path.name[0] != "." and path.name != conversion_json.NAME
        return is_data and FEWEST_BYTES * rows <= path.stat().st_size <= MOST_BYTES * rows + 2**13
    return False


def _table_of_encoding(encoding: Opaque, origin: str) -> Table | None:
    state = fields(encoding)
    ranks, special = (as_table(state.get(key)) for key in ("mergeable_ranks", "special_tokens"))
    if not (ranks and ranks.is_bytes):  # one of OpenAI's is pickled as its name
        return None
    named = {n: token.encode() for token, n in special.ids.items()} if special else {}
    return Table({**ranks.tokens, **named}, origin)


def _tiktoken_encoding(encoding: Opaque, origin: str) -> Vocabulary:
    state = fields(encoding)
    table, pattern = as_table(state["mergeable_ranks"]), state.get("pat_str")
    assert table
    if not (isinstance(pattern, str) and compiles(in_dialect(pattern))):
        raise CheckpointError(
            f"{origin} is a tiktoken encoding whose pattern the tokenizers library cannot run.",
            "Pass --no-tokenizer to convert the weights alone.",
        )
    ranks = {token: n for n, token in table.tokens.items() if isinstance(token, bytes)}
    special = fields(state.get("special_tokens"))
    require_ranks(origin, ranks)
    vocabulary = ranked_bpe(ranks, special, pattern)
    require_token_ids(origin, vocabulary.ids)
    return checked_by_tiktoken(vocabulary, ranks, special, pattern)
