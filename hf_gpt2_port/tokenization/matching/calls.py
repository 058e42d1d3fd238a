"""Call the user's encode and decode, whatever they return, and see which patterns they run."""

import re
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from operator import index
from types import FrameType
from typing import Any

import torch

from hf_gpt2_port.tokenization.dialects import in_dialect

Ids = list[int]


@dataclass(frozen=True)
class PatternUse:
    """A regular expression that encode ran, respelled for the tokenizers library."""

    regex: str
    method: str  # such as findall or split


class UsersTokenizer:
    """The user's two functions. Where one raises, the result here is None."""

    def __init__(
        self, name: str, encode: Callable[..., Any], decode: Callable[..., Any] | None, rows: int
    ) -> None:
        self.name, self.encode, self.decode, self.rows = name, encode, decode, rows
        self.seconds = 0.0  # spent in their code
        self.first_error: Exception | None = None
        self._encoded: dict[str, Ids | None] = {}

    def ids(self, text: str) -> Ids | None:
        """Encode a text."""
        if text not in self._encoded:
            started, self._encoded[text] = time.perf_counter(), None
            try:
                self._encoded[text] = _flat(self.encode(text))
            except Exception as error:
                self.first_error = self.first_error or error
            self.seconds += time.perf_counter() - started
        return self._encoded[text]

    def usable_ids(self, text: str) -> Ids | None:
        """Encode a text, unless it gets an id that the model has no row for."""
        ids = self.ids(text)
        return ids if ids is None or all(0 <= number < self.rows for number in ids) else None

    def text(self, ids: Sequence[int]) -> str | None:
        """Decode ids. Some decoders take a list, and others only a tensor."""
        started, text = time.perf_counter(), None
        for as_argument in (list, torch.tensor) if self.decode else ():
            with suppress(Exception):
                assert self.decode
                text = self.decode(as_argument(ids))
                break
        self.seconds += time.perf_counter() - started
        return text if isinstance(text, str) else None

    def patterns_run(self, text: str) -> list[PatternUse]:
        """List the regular expressions that encode runs on a text, in their order.

        One that the code merely holds is no evidence: some classes split a text only to train.
        """
        uses: dict[tuple[Any, str], None] = {}

        def watch(frame: FrameType, event: str, function: Any) -> None:
            if event == "c_call" and type(function.__self__).__name__ == "Pattern":
                uses[function.__self__, function.__name__] = None

        earlier = sys.getprofile()
        sys.setprofile(watch)
        try:
            with suppress(Exception):
                self.encode(text)
        finally:
            sys.setprofile(earlier)
        return [
            PatternUse(
                in_dialect(p.pattern, "re" if type(p) is re.Pattern else "regex", p.flags), m
            )
            for p, m in uses
            if isinstance(p.pattern, str)
        ]


def _flat(result: Any) -> Ids:
    """Return ids as one list, from a list, a tensor, a list for each word, or an Encoding."""
    result = result.tolist() if hasattr(result, "tolist") else getattr(result, "ids", result)
    if isinstance(result, str | dict) or not isinstance(result, Iterable):
        raise TypeError(f"its result is of type {type(result).__name__}, and not a list of ids")
    parts = (_flat(each) if isinstance(each, list | tuple) else [index(each)] for each in result)
    return [number for part in parts for number in part]
