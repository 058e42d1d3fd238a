"""What may be a tokenizer among a script's variables: objects, pairs of functions, and tables."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import islice
from types import FunctionType
from typing import Any

from torch.utils.data import DataLoader, Dataset

from hf_gpt2_port.live.script.own_code import OwnCode
from hf_gpt2_port.tokenization.libraries import is_librarys
from hf_gpt2_port.tokenization.tables import Table, as_table

DEPTH, MOST_VALUES, MOST_CHILDREN = 3, 20_000, 64
# How the name of a function that encodes differs from that of its inverse.
INVERSES = {"encode": "decode", "tokenize": "detokenize"}
# A name, the function that encodes, and the one that decodes if there is one.
Pair = tuple[str, Callable[..., Any], Callable[..., Any] | None]


class Variables:
    """The script's variables where it now stands, and what its objects hold."""

    def __init__(self, code: OwnCode) -> None:
        self._code = code
        running = [frame.f_locals for frame in code.frames()]
        self._spaces = [*running, *code.namespaces(), *code.kept_variables()]
        self._values = list(self._walk())

    def pairs(self) -> Iterator[Pair]:
        """Yield the plain functions first, since they may wrap an object, and then the objects."""
        seen = set()
        for space in self._spaces:
            own = {k: v for k, v in space.items() if isinstance(v, FunctionType | partial)}
            own = {k: v for k, v in own.items() if isinstance(v, partial) or self._code.defines(v)}
            for name, inverse in _encoding_names(own):
                if id(own[name]) not in seen:
                    seen.add(id(own[name]))
                    decode = self._bound(own[inverse]) if inverse else None
                    yield f"{name}()", self._bound(own[name]), decode
        for name, value in self._values:
            for method, inverse in self._methods(value)[:1]:
                yield name, getattr(value, method), getattr(value, inverse) if inverse else None

    def tables(self, file: str) -> list[Table]:
        """List everything that has the shape of a table of tokens."""
        return [t for name, value in self._values if (t := as_table(value, f"{name} in {file}"))]

    def _walk(self) -> Iterator[tuple[str, Any]]:
        pending = [(k, v, 0) for space in self._spaces for k, v in space.items() if k[:2] != "__"]
        seen = set()
        for name, value, depth in islice(pending, MOST_VALUES):
            if id(value) not in seen:
                seen.add(id(value))
                yield name, value
                if depth < DEPTH and not self._methods(value):
                    held = self._held(value).items()
                    pending += [(f"{name}.{key}"[:80], each, depth + 1) for key, each in held]

    def _held(self, value: Any) -> Mapping[Any, Any]:
        if isinstance(value, dict):
            return value if len(value) <= MOST_CHILDREN else {}
        is_holder = self._code.defines(type(value)) or isinstance(value, DataLoader | Dataset)
        return getattr(value, "__dict__", {}) if is_holder else {}

    def _methods(self, value: Any) -> list[tuple[str, str | None]]:
        """Name an object's methods that may encode, each with its inverse."""
        kind = type(value)
        if is_librarys(value):
            return [("encode", "decode")]
        if isinstance(value, type | str | bytes) or hasattr(kind, "forward"):
            return []
        if not (self._code.defines(kind) or (hasattr(kind, "encode") and hasattr(kind, "decode"))):
            return []
        held = {name: getattr(kind, name, None) for name in dir(kind)} | dict(self._held(value))
        return _encoding_names({name: each for name, each in held.items() if callable(each)})

    def _bound(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Give a function such as encode(text, stoi) the variables of its arguments' names."""
        with suppress(TypeError, ValueError):
            _, *others = inspect.signature(function).parameters
            spaces = reversed(self._spaces)
            if values := {
                name: space[name] for space in spaces for name in others if name in space
            }:
                return partial(function, **values)
        return function


def _encoding_names(functions: Mapping[str, Any]) -> list[tuple[str, str | None]]:
    """List the names that encode, the plainest first. Only `encode` itself needs no inverse."""
    inverses = {
        name: name.replace(forward, backward)
        for name in sorted(functions, key=len)
        for forward, backward in INVERSES.items()
        if forward in name and backward not in name and name[0] != "_"
    }
    found = [(n, inverse if inverse in functions else None) for n, inverse in inverses.items()]
    found.sort(key=lambda pair: (pair[0] != "encode", "text" not in pair[0]))
    return [(name, inverse) for name, inverse in found if inverse or name == "encode"]
