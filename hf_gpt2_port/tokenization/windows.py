"""A text or a file of ids as the windows that a model is scored on, in bounded memory."""

import codecs
import io
import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from hf_gpt2_port.containers.token_files import Ids, TokenFile, raw_tokens
from hf_gpt2_port.errors import CheckpointError, not_utf8
from hf_gpt2_port.model.vocabulary import WORDS, Vocabulary

# More than a token takes in ordinary text, so that this many bytes for each fill a window.
BYTES_PER_TOKEN = 8
# A tokenizer needs some hundred bytes of memory for each character that it is given.
CHARACTERS_AT_ONCE = 2**19
INSIDE_A_CHARACTER = bytes(range(0x80, 0xC0))


@dataclass(frozen=True)
class Windows:
    """Runs of ids from one file. In each, the model predicts all but the first."""

    path: Path
    starts: Sequence[int]
    read: Callable[[int], Ids]
    is_sample: bool

    def thinned(self, count: int) -> "Windows":
        """Keep at most this many, evenly spread."""
        kept = _spread(self.starts, count)
        return Windows(self.path, kept, self.read, self.is_sample or len(kept) < len(self.starts))

    def cut(self, length: int) -> "Windows":
        """Return all their ids in shorter windows, which are held in memory."""
        runs = map(self.read, self.starts)
        parts = [run[n : n + length] for run in runs for n in range(0, len(run) - 1, length)]
        return Windows(self.path, range(len(parts)), parts.__getitem__, self.is_sample)


def windows_of_ids(ids: TokenFile, length: int, count: int) -> Windows:
    """Cut ids into consecutive windows, and keep at most `count`."""
    starts = range(0, ids.count - 1, length)
    return Windows(ids.path, starts, partial(ids.read, length=length), False).thinned(count)


def random_windows(ids: TokenFile, length: int, count: int) -> Windows:
    """Start one window at a seeded random place in each of `count` equal parts of the ids."""
    places = (np.arange(count) + np.random.default_rng(count).random(count)) / count
    starts = (places * (ids.count - length + 1)).astype(np.int64).tolist()
    return Windows(ids.path, starts, partial(ids.read, length=length), True)


def windows_of_text(
    path: Path, vocabulary: Vocabulary, length: int, count: int, scratch: Path
) -> Windows:
    """Encode a text and cut it into windows or, if it is far too long, encode `count` pieces."""
    size, piece = path.stat().st_size, BYTES_PER_TOKEN * length
    if size > max(count * piece, CHARACTERS_AT_ONCE):

        def read(start: int) -> Ids:
            return _encoded(path, vocabulary, _piece(path, start, piece))[:length]

        return Windows(path, range(0, size - piece, piece), read, True).thinned(count)
    encoded = scratch / "text.ids"
    with encoded.open("wb") as file:
        for block in _blocks(path):
            file.write(_encoded(path, vocabulary, block).tobytes())
    return replace(windows_of_ids(raw_tokens(encoded, np.int32), length, count), path=path)


def pieces_of_text(path: Path, count: int, size: int) -> list[str]:
    """Read at most `count` pieces of about `size` bytes, evenly from a text."""
    return [
        _piece(path, start, size) for start in _spread(range(0, path.stat().st_size, size), count)
    ]


def _spread(starts: Sequence[int], count: int) -> Sequence[int]:
    """Take the middle one of each of `count` equal parts."""
    if len(starts) <= count:
        return starts
    return [starts[math.floor((n + 0.5) * len(starts) / count)] for n in range(count)]


def _blocks(path: Path) -> Iterator[str]:
    """Yield a text in blocks of whole lines, unless a line is too long for that."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            while block := file.read(CHARACTERS_AT_ONCE):
                yield block + file.readline(CHARACTERS_AT_ONCE)
    except UnicodeDecodeError as error:
        raise not_utf8(path) from error


def _piece(path: Path, start: int, size: int) -> str:
    """Read text from the middle of a file, less the parts of words at its two ends."""
    with path.open("rb") as file:
        file.seek(start)
        data = file.read(size).lstrip(INSIDE_A_CHARACTER)
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder("utf-8-sig")(), True)
    try:
        text = decoder.decode(data)
    except UnicodeDecodeError as error:
        raise not_utf8(path) from error
    words = re.search(r"\s.*\S(?=\s)", text, re.DOTALL)
    return words[0] if words and 2 * len(words[0]) > len(text) else text  # Chinese has few spaces


def _encoded(path: Path, vocabulary: Vocabulary, text: str) -> Ids:
    if "\0" in text:
        raise CheckpointError(
            not_utf8(path).finding, "Save it again as UTF-8, or pass ids to --tokens."
        )
    try:
        return np.array(vocabulary.encode(text), np.int32)
    except Exception as error:  # tokenizers has no class of its own for an unknown token
        parts = dict.fromkeys(text.split() if vocabulary.kind == WORDS else text)
        foreign = next((part for part in parts if vocabulary.try_encoding(part) is None), "")
        raise CheckpointError(
            f"{path} has {foreign[:40]!r}, for which the tokenizer ({vocabulary.origin}) has no "
            "token.",
            "Take it out, or use a text like the one that the model was trained on.",
        ) from error
