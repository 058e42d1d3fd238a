"""Walk all that the user's functions can reach, and sort it by shape. No name is relied on."""

import gc
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from hf_gpt2_port.tokenization.libraries import is_librarys
from hf_gpt2_port.tokenization.merges import Merge, as_merges
from hf_gpt2_port.tokenization.tables import SPECIAL, Table, as_table

DEPTH, MOST_VALUES, MOST_CHILDREN = 10, 50_000, 64
# No user's table is in these packages, and walking them would take long.
FOREIGN = {"torch", "numpy", "regex", "tqdm", "pandas", "hf_gpt2_port", "transformers"}
FOREIGN |= sys.stdlib_module_names - {"__main__"}
# But their objects may hold the user's.
HOLDERS = {"builtins", "functools", "types", "argparse", "collections"}


@dataclass
class Reached:
    """What some functions can reach."""

    tables: list[Table] = field(default_factory=list)
    merges: list[list[Merge]] = field(default_factory=list)
    special_names: dict[str, None] = field(default_factory=dict)
    libraries: list[Any] = field(default_factory=list)  # tokenizers of well-known libraries
    containers: list[dict[Any, Any] | list[Any]] = field(default_factory=list)

    @contextmanager
    def restoring(self) -> Iterator[None]:
        """Put the containers back as they were. Some tokenizers add each new word that they see."""
        copies = [
            (each, dict(each) if isinstance(each, dict) else each[:]) for each in self.containers
        ]
        try:
            yield
        finally:
            for container, copy in copies:
                if isinstance(container, dict):
                    for key in container.keys() - copy:
                        del container[key]
                    dict.update(container, copy)
                else:
                    container[:] = copy


def reached_from(*roots: Any) -> Reached:
    """Collect the tables, merges and special names that lie behind some functions or objects."""
    found, seen, pending = Reached(), set[int](), [(root, 0) for root in roots]
    for value, depth in islice(pending, MOST_VALUES):
        if id(value) in seen:
            continue
        seen.add(id(value))
        _sort(value, found)
        pending += [(child, depth + 1) for child in _children(value) if depth < DEPTH]
    return found


def _sort(value: Any, found: Reached) -> None:
    if is_librarys(value):
        found.libraries.append(value)
    if isinstance(value, dict | list):
        found.containers.append(value)
    if isinstance(value, str | bytes):
        name = value if isinstance(value, str) else value.decode(errors="replace")
        if len(name) < 40 and name.isprintable() and SPECIAL.fullmatch(name):
            found.special_names[name] = None
            return
    if table := as_table(value):
        found.tables.append(table)
    if merges := as_merges(value):
        found.merges.append(merges)


def _children(value: Any) -> Iterable[Any]:
    if isinstance(value, Mapping):
        return [*value.values(), *value] if len(value) <= MOST_CHILDREN else ()
    if isinstance(value, list | tuple | set | frozenset):
        return value if len(value) <= MOST_CHILDREN else ()
    if isinstance(value, MethodType):
        return value.__self__, value.__func__
    if isinstance(value, FunctionType):
        return _of_function(value)
    if isinstance(value, type):
        classes = (each for each in value.__mro__ if _package(each) not in FOREIGN)
        return [v for each in classes for k, v in vars(each).items() if k != "__doc__"]
    package = _package(type(value))
    if isinstance(value, ModuleType) or (package in FOREIGN and package not in HOLDERS):
        return ()
    if package in HOLDERS or not hasattr(value, "__dict__"):  # such as a partial, or stoi.get
        return [type(value), *gc.get_referents(value)]
    return [type(value), vars(value), *vars(value).values()]


def _of_function(function: FunctionType) -> list[Any]:
    held = [each for cell in function.__closure__ or () for each in gc.get_referents(cell)]
    if _package(function) in FOREIGN:  # a decorator holds the user's function
        return [each for each in held if callable(each)]
    codes = [function.__code__]
    for code in codes:
        codes += [each for each in code.co_consts if isinstance(each, CodeType)]
    names = list(dict.fromkeys(name for code in codes for name in code.co_names))
    used = [function.__globals__[name] for name in names if name in function.__globals__]
    modules = (m for m in (*used, *held) if isinstance(m, ModuleType))
    spaces = [vars(m) for m in modules if m.__name__.partition(".")[0] not in FOREIGN]
    return [
        *held,
        *used,
        *(space[name] for space in spaces for name in names if name in space),
        *(function.__defaults__ or ()),
        *(function.__kwdefaults__ or {}).values(),
        *(constant for code in codes for constant in code.co_consts),
    ]


def _package(value: Any) -> str:
    return str(getattr(value, "__module__", "")).partition(".")[0]
