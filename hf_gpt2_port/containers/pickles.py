"""Read a pickle as data. Nothing that it names is imported or called.

The standard library decodes the opcodes, and this module plays them on plain values. Whatever
would have been a class, a function or an instance becomes an `Opaque` record of it.
"""

import mmap
import pickletools
from collections.abc import Callable
from io import BytesIO
from typing import IO, Any, cast

from hf_gpt2_port import limits
from hf_gpt2_port.containers.contents import Opaque
from hf_gpt2_port.errors import parsing

CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
LITERALS = {
    *("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT"),
    *("STRING", "BINSTRING", "SHORT_BINSTRING", "BINBYTES", "SHORT_BINBYTES", "BINBYTES8"),
    *("UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8", "BYTEARRAY8"),
}
MAPPINGS = {"collections.OrderedDict", "collections.defaultdict"}


def read_pickle(
    file: object,
    stream: mmap.mmap | BytesIO,
    *,
    interpret: Callable[[Opaque], Any] = lambda call: call,
    persistent: Callable[[Any], Any] = lambda reference: Opaque("a persistent id"),
) -> Any:
    """The next pickle in `stream`. `interpret` may put a value in place of a recorded call."""
    machine = _Machine(interpret, persistent)
    with parsing(file, "a valid pickle"):
        opcodes = pickletools.genops(cast(IO[bytes], _Bounded(file, stream)))
        for step, (opcode, argument, _) in enumerate(opcodes):
            limits.enforce(file, "pickle instructions", step, limits.PICKLE_STEPS)
            machine.play(opcode.name, argument)
        return machine.stack.pop()


def fields(value: Any) -> dict[Any, Any]:
    """The entries of a mapping, or the attributes of an object. Empty for anything else."""
    if not isinstance(value, Opaque):
        return value if isinstance(value, dict) else {}
    # An object with slots is pickled as (attributes, slots).
    states = value.state if isinstance(value.state, tuple) else (value.state,)
    return next(
        (state for state in (value.items, *states) if isinstance(state, dict) and state), {}
    )


class _Bounded:
    """Refuses a declared length before anything is allocated for it."""

    def __init__(self, file: object, stream: mmap.mmap | BytesIO) -> None:
        self.file, self.stream, self.start = file, stream, stream.tell()

    def read(self, size: int) -> bytes:
        wanted = self.stream.tell() - self.start + size
        limits.enforce(self.file, "bytes of pickle", wanted, limits.PICKLE_BYTES)
        return self.stream.read(size)

    def readline(self) -> bytes:
        start = self.stream.tell()
        line, newline, _ = self.read(limits.NAME_LENGTH).partition(b"\n")
        self.stream.seek(start + len(line + newline))
        return line + newline


class _Machine:
    def __init__(self, interpret: Callable[[Opaque], Any], persistent: Callable[[Any], Any]):
        self.interpret, self.persistent = interpret, persistent
        self.stack: list[Any] = []
        self.marks: list[int] = []
        self.memo: dict[int, Any] = {}

    def play(self, opcode: str, argument: Any) -> None:
        push, pop = self.stack.append, self.stack.pop
        match opcode:
            case "BINPUT" | "LONG_BINPUT" | "PUT":
                self.memo[argument] = self.stack[-1]
            case "MEMOIZE":
                self.memo[len(self.memo)] = self.stack[-1]
            case "BINGET" | "LONG_BINGET" | "GET":
                push(self.memo[argument])
            case _ if opcode in LITERALS:
                too_long = isinstance(argument, int) and argument.bit_length() > 128
                push(Opaque("a huge integer") if too_long else argument)
            case _ if opcode in CONSTANTS:
                push(CONSTANTS[opcode])
            case "MARK":
                self.marks.append(len(self.stack))
            case "TUPLE":
                push(tuple(self.marked()))
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                push(tuple(self.last(int(opcode[-1]))))
            case "EMPTY_LIST" | "EMPTY_SET":
                push([])
            case "LIST" | "FROZENSET":
                push(self.marked())
            case "EMPTY_DICT":
                push({})
            case "DICT":
                push(dict(_pairs(self.marked())))
            case "APPEND" | "APPENDS" | "ADDITEMS":
                values = self.last(1) if opcode == "APPEND" else self.marked()
                target = self.stack[-1]
                (target.elements if isinstance(target, Opaque) else target).extend(values)
            case "SETITEM" | "SETITEMS":
                pairs = _pairs(self.last(2) if opcode == "SETITEM" else self.marked())
                target = self.stack[-1]
                (target.items if isinstance(target, Opaque) else target).update(pairs)
            case "GLOBAL":
                push(Opaque(argument.replace(" ", ".")))
            case "STACK_GLOBAL":
                push(Opaque(".".join(part[: limits.NAME_LENGTH] for part in self.last(2))))
            case "REDUCE" | "NEWOBJ":
                push(self.call(*self.last(2)))
            case "NEWOBJ_EX":
                push(self.call(*self.last(3)[:2]))
            case "INST":
                push(self.call(Opaque(argument.replace(" ", ".")), tuple(self.marked())))
            case "OBJ":
                callee, *arguments = self.marked()
                push(self.call(callee, tuple(arguments)))
            case "BUILD":
                state = pop()
                if isinstance(self.stack[-1], Opaque):
                    self.stack[-1].state = state
            case "BINPERSID":
                push(self.persistent(pop()))
            case "POP":
                self.marks.pop() if self.marks[-1:] == [len(self.stack)] else pop()
            case "POP_MARK":
                self.marked()
            case "DUP":
                push(self.stack[-1])
            case "PROTO" | "FRAME" | "STOP":
                pass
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


def _pairs(flat: list[Any]) -> list[tuple[Any, Any]]:
    # Hashing a nested tuple can overflow the C stack or take for ever. No weight has such a key.
    keys = [Opaque("a tuple") if isinstance(key, tuple) else key for key in flat[::2]]
    return list(zip(keys, flat[1::2], strict=True))
