"""Read a pickle as data. Nothing that it names is imported or called.

The standard library decodes the opcodes, and this module plays them on plain values. Whatever
would have been a class, a function or an instance becomes an `Opaque` record of it.
"""

import pickletools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import IO, Any, cast

from hf_gpt2_port.containers.contents import Buffer, Opaque, expect
from hf_gpt2_port.errors import parsing
from hf_gpt2_port.plumbing import limits

CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
LITERALS = {
    *("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT"),
    *("STRING", "BINSTRING", "SHORT_BINSTRING", "BINBYTES", "SHORT_BINBYTES", "BINBYTES8"),
    *("UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8", "BYTEARRAY8", "BLOB"),
}
MAPPINGS = {"collections.OrderedDict", "collections.defaultdict"}
# The opcodes of bytes and of text that may be long, with the size of their length.
LONG_VALUES = {b"B": 4, b"\x8e": 8, b"\x96": 8, b"X": 4}
SHORTEST_BLOB = 2**16


@dataclass(frozen=True, eq=False)
class Blob:
    """Long bytes or text, left in the file. A plain pickle keeps its tensors in these."""

    data: memoryview


class Unordered(list[Any]):
    """The members of a set, which need not be hashable here."""


class Stream:
    """Pickles in a buffer. A declared length is refused before anything is allocated for it."""

    def __init__(self, file: object, buffer: Buffer | bytes) -> None:
        self.file, self.buffer = file, memoryview(buffer)
        self.position = self._in_blobs = 0

    def read(self, size: int) -> bytes:
        """Return the next bytes."""
        end = self.position + size
        limits.enforce(self.file, "bytes of pickle", end - self._in_blobs, limits.PICKLE_BYTES)
        data = bytes(self.buffer[self.position : end])
        self.position += len(data)
        return data

    def readline(self) -> bytes:
        """Return the next line, or as much of it as a name may have."""
        start = self.position
        line, newline, _ = self.read(limits.NAME_LENGTH).partition(b"\n")
        self.position = start + len(line + newline)
        return line + newline

    def instructions(self) -> Iterator[tuple[str, Any]]:
        """Yield the opcodes of the next pickle, by name, with their arguments."""
        for opcode, argument, _ in pickletools.genops(cast(IO[bytes], self)):
            yield opcode.name, argument
            while opcode.name != "STOP" and (blob := self._blob()):
                yield "BLOB", blob

    def _blob(self) -> Blob | None:
        at = self.position
        if not (width := LONG_VALUES.get(bytes(self.buffer[at : at + 1]))):
            return None
        start = at + 1 + width
        size = int.from_bytes(self.buffer[at + 1 : start], "little")
        if size < SHORTEST_BLOB or start + size > len(self.buffer):
            return None
        self.position, self._in_blobs = start + size, self._in_blobs + size
        return Blob(self.buffer[start : self.position])


def read_pickle(
    stream: Stream,
    *,
    interpret: Callable[[Opaque], Any] = lambda call: call,
    persistent: Callable[[Any], Any] = lambda reference: Opaque("a persistent id"),
) -> Any:
    """Read the next pickle in `stream`. `interpret` may put a value in place of a call."""
    machine = _Machine(interpret, persistent)
    with parsing(stream.file, "a valid pickle"):
        for step, (opcode, argument) in enumerate(stream.instructions(), 1):
            limits.enforce(stream.file, "pickle instructions", step, limits.PICKLE_STEPS)
            machine.play(opcode, argument)
        limits.enforce(stream.file, "levels of nesting", _depth(machine.stack[-1]), limits.NESTING)
        return machine.stack.pop()


def fields(value: Any) -> dict[Any, Any]:
    """Return the entries of a mapping, the attributes of an object, or else nothing."""
    if not isinstance(value, Opaque):
        return value if isinstance(value, dict) else {}
    # An object with slots is pickled as (attributes, slots).
    states = value.state if isinstance(value.state, tuple) else (value.state,)
    return next(
        (state for state in (value.items, *states) if isinstance(state, dict) and state), {}
    )


def _depth(tree: Any) -> int:
    """Count the levels of containers, by the shortest way to each, since there may be cycles."""
    level, seen, depth = [tree], {id(tree)}, 0
    while inner := [child for value in level for child in _inside(value)]:
        containers = (child for child in inner if isinstance(child, dict | list | tuple | Opaque))
        level = list({id(child): child for child in containers if id(child) not in seen}.values())
        seen |= set(map(id, level))
        depth += 1
    return depth


def _inside(value: Any) -> Iterable[Any]:
    if isinstance(value, dict):
        return value.values()
    if not isinstance(value, Opaque):
        return value if isinstance(value, list | tuple) else ()
    # An object is one level with its attributes, and a module with its submodules.
    state = value.state if isinstance(value.state, dict) else {"": value.state}
    parts = (value.args, value.elements, value.items.values(), state.values())
    return chain(*parts, fields(state.get("_modules")).values())


class _Machine:
    def __init__(self, interpret: Callable[[Opaque], Any], persistent: Callable[[Any], Any]):
        self.interpret, self.persistent = interpret, persistent
        self.stack: list[Any] = []
        self.marks: list[int] = []
        self.memo: dict[int, Any] = {}

    def play(self, opcode: str, argument: Any) -> None:
        if opcode in LITERALS:
            too_long = isinstance(argument, int) and argument.bit_length() > 128
            self.stack.append(Opaque("a huge integer") if too_long else argument)
        elif opcode in CONSTANTS:
            self.stack.append(CONSTANTS[opcode])
        elif opcode in VALUES:
            self.stack.append(VALUES[opcode](self, argument))
        elif opcode not in ("PROTO", "FRAME", "STOP"):
            self.change(opcode, argument)

    def change(self, opcode: str, argument: Any) -> None:
        match opcode:
            case "BINPUT" | "LONG_BINPUT" | "PUT" | "MEMOIZE":
                self.memo[len(self.memo) if opcode == "MEMOIZE" else argument] = self.stack[-1]
            case "MARK":
                self.marks.append(len(self.stack))
            case "APPEND" | "APPENDS" | "ADDITEMS":
                values = self.last(1) if opcode == "APPEND" else self.marked()
                target = self.stack[-1]
                (target.elements if isinstance(target, Opaque) else expect(target, list)).extend(
                    values
                )
            case "SETITEM" | "SETITEMS":
                pairs = _pairs(self.last(2) if opcode == "SETITEM" else self.marked())
                target = self.stack[-1]
                (target.items if isinstance(target, Opaque) else expect(target, dict)).update(pairs)
            case "BUILD":
                state = self.stack.pop()
                if isinstance(self.stack[-1], Opaque):
                    self.stack[-1].state = state
            case "POP":
                (self.marks if self.marks[-1:] == [len(self.stack)] else self.stack).pop()
            case "POP_MARK":
                self.marked()
            case _:
                raise ValueError(f"opcode {opcode} has no place in a checkpoint")

    def last(self, count: int) -> list[Any]:
        return [self.stack.pop() for _ in range(count)][::-1]

    def marked(self) -> list[Any]:
        return self.last(len(self.stack) - self.marks.pop())

    def call(self, callee: Any, arguments: Any) -> Any:
        if not isinstance(callee, Opaque) or not isinstance(arguments, tuple):
            raise ValueError("a malformed call")
        if callee.name in MAPPINGS and not (arguments and isinstance(arguments[0], list)):
            return {}
        return self.interpret(Opaque(callee.name, arguments))

    def construct(self, values: list[Any]) -> Any:
        return self.call(values[0], tuple(values[1:]))


# The opcodes that push one value, and how each makes it from the machine and its argument.
VALUES: dict[str, Callable[[_Machine, Any], Any]] = {
    **dict.fromkeys(("BINGET", "LONG_BINGET", "GET"), lambda m, key: m.memo[key]),
    "EMPTY_LIST": lambda m, _: [],
    "LIST": lambda m, _: m.marked(),
    "EMPTY_SET": lambda m, _: Unordered(),
    "FROZENSET": lambda m, _: Unordered(m.marked()),
    **dict.fromkeys(("REDUCE", "NEWOBJ"), lambda m, _: m.call(*m.last(2))),
    "NEWOBJ_EX": lambda m, _: m.call(*m.last(3)[:2]),
    "TUPLE": lambda m, _: tuple(m.marked()),
    "TUPLE1": lambda m, _: tuple(m.last(1)),
    "TUPLE2": lambda m, _: tuple(m.last(2)),
    "TUPLE3": lambda m, _: tuple(m.last(3)),
    "EMPTY_DICT": lambda m, _: {},
    "DICT": lambda m, _: dict(_pairs(m.marked())),
    "GLOBAL": lambda m, name: Opaque(name.replace(" ", ".")),
    "STACK_GLOBAL": lambda m, _: Opaque(".".join(map(_name, m.last(2)))),
    "INST": lambda m, name: m.construct([Opaque(name.replace(" ", ".")), *m.marked()]),
    "OBJ": lambda m, _: m.construct(m.marked()),
    "BINPERSID": lambda m, _: m.persistent(m.stack.pop()),
    "DUP": lambda m, _: m.stack[-1],
}


def _name(part: Any) -> str:
    return expect(part, str)[: limits.NAME_LENGTH]


def _pairs(flat: list[Any]) -> list[tuple[Any, Any]]:
    return list(zip(map(_key, flat[::2]), flat[1::2], strict=True))


def _key(key: Any) -> Any:
    """Keep a tuple only if it is a flat pair, as a merge is. Hashing a nested one may never end."""
    if isinstance(key, list | dict | bytearray):
        raise ValueError("a key cannot be hashed")
    if not isinstance(key, tuple):
        return key
    is_flat_pair = len(key) == 2 and all(isinstance(part, int | str | bytes) for part in key)
    return key if is_flat_pair else Opaque("a tuple")
