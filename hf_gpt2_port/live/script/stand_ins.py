"""Stand in for a package that the script imports and that is not installed.

A stand-in accepts any call and does nothing, which is enough for plots, loggers and Colab. Once the
script needs a real value from it, the error names the package.
"""

import ast
import builtins
import inspect
import os
from collections.abc import Iterator
from functools import partial, wraps
from itertools import islice
from typing import Any, NoReturn, get_args

import numpy
from torch import Tensor, nn

from hf_gpt2_port.errors import first_line
from hf_gpt2_port.live.script.journal import Journal
from hf_gpt2_port.live.script.names import SETTINGS_STEM, is_head_count
from hf_gpt2_port.live.script.own_code import OwnCode, spans

# A call cannot change a setting through any of these.
UNCHANGEABLE = (str, bytes, int, float, range, os.PathLike, Tensor, numpy.ndarray, numpy.generic)
NEEDING_A_VALUE = (
    *("bool", "len", "index", "int", "float", "fspath", "contains", "mro_entries", "neg", "next"),
    *("eq", "ne", "lt", "le", "gt", "ge"),
    *(side + name for side in ("", "r") for name in ("add", "sub", "mul", "truediv", "floordiv")),
    *("mod", "pow", "matmul"),
)


class MissingPackageError(ModuleNotFoundError):
    """The script needs more of a package than a stand-in can give."""


class StandIns:
    """Answers the failed imports of the user's own code."""

    def __init__(self, code: OwnCode, journal: Journal) -> None:
        self._code, self._journal = code, journal
        self._named: set[str] = set()  # in the journal
        self.is_strict = False  # set while the model runs for us, when doing nothing would be wrong

    def install(self) -> None:
        """Start answering."""
        real = builtins.__import__

        def importing(
            name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
        ) -> Any:
            try:
                return real(name, globals, locals, fromlist, level)
            except ImportError as error:
                if level or not self._may_stand_in(name, error, is_star="*" in (fromlist or ())):
                    raise
                return self._stand_in(name, error.name or name, is_dotted=not fromlist)

        builtins.__import__ = importing

    def called(self, stand_in: "StandIn", package: str, values: list[Any]) -> Any:
        """Note a call that was not made, and return what it is taken to give."""
        if self.is_strict:
            _need(package)
        what = f"{self._code.place()} calls {package}, which is not installed"
        doubt = partial(self._journal.skip, what, could_change_settings=True)
        decorated = values[0] if len(values) == 1 and self._code.defines(values[0]) else None
        if inspect.isfunction(decorated):  # its missing decorator matters only once it is called
            return wraps(decorated)(lambda *args, **kwargs: doubt() or decorated(*args, **kwargs))
        if not self._are_unchangeable(values):
            doubt()
        return decorated if inspect.isclass(decorated) else stand_in

    def unpacked_length(self) -> int | None:
        """Count the names in a running line such as `figure, axes = plt.subplots()`."""
        for frame in self._code.frames()[:1]:
            lines = (node for node in self._code.nodes(frame) if spans(node, frame.f_lineno))
            targets = [node.targets[0] for node in lines if isinstance(node, ast.Assign)]
            nested = (part for target in targets for part in ast.walk(target))
            lengths = {len(part.elts) for part in nested if isinstance(part, ast.Tuple)}
            if len(lengths) == 1:
                return lengths.pop()
        return None

    def _may_stand_in(self, name: str, error: ImportError, *, is_star: bool) -> bool:
        if not self._code.is_calling() or self._code.places_of(error):
            return False
        frame = next(iter(self._code.frames()), None)
        blocks = (
            [n.body for n in self._code.nodes(frame) if isinstance(n, ast.Try)] if frame else []
        )
        is_expected = frame and any(spans(s, frame.f_lineno) for body in blocks for s in body)
        has_settings = is_star or bool(SETTINGS_STEM.search(name.partition(".")[0]))
        package = error.name or name
        if has_settings or not (is_expected or package in self._named):
            self._named.add(package)
            is_absent = isinstance(error, ModuleNotFoundError)
            state = "is not installed" if is_absent else f"fails ({first_line(error)})"
            what = f"{self._code.place()} imports {package}, which {state}"
            self._journal.skip(what, could_change_settings=has_settings)
        return not is_expected

    def _stand_in(self, name: str, package: str, *, is_dotted: bool) -> Any:
        stand_in, (top, *below) = StandIn(self, package), name.split(".")
        if not (is_dotted and below):
            return stand_in
        # `import torch.absent` binds the name torch, which must stay the real one.
        found = builtins.__import__(top) if package != top else stand_in
        part: Any = found
        for step in below:
            part = vars(part).setdefault(step, stand_in)
        return found

    def _are_unchangeable(self, values: list[Any]) -> bool:
        """Tell whether a call's arguments are literals, or values that hold no settings."""
        tables = [value for value in values if isinstance(value, dict)]
        if tables and len(tables) <= self._literal_tables():
            others = (value for value in values if not isinstance(value, dict))
            values = [*others, *(value for table in tables for value in table.values())]
        return all(map(_is_unchangeable, values))

    def _literal_tables(self) -> int:
        """Count the dicts that are written out in the running call."""
        for frame in self._code.frames()[:1]:
            at = inspect.getframeinfo(frame, context=0).positions
            for node in self._code.nodes(frame):
                if at and isinstance(node, ast.Call):
                    given = [*node.args, *(keyword.value for keyword in node.keywords)]
                    if (node.end_lineno, node.end_col_offset) == (at.end_lineno, at.end_col_offset):
                        return sum(isinstance(each, ast.Dict) for each in given)
        return 0


class StandIn:
    """A package that is not installed, and anything that the script takes from it."""

    __all__ = ()
    __hash__ = object.__hash__

    def __init__(self, owner: StandIns, package: str) -> None:
        self.__owner, self.__package = owner, package

    def __getattr__(self, name: str) -> "StandIn":
        if name.startswith(("__", "_StandIn")) and name != "__version__":
            raise AttributeError(name)
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Do nothing."""
        return self.__owner.called(self, self.__package, [*args, *kwargs.values()])

    def __getitem__(self, key: object) -> "StandIn":
        return self

    def __setitem__(self, key: object, value: object) -> None:
        pass

    def __or__(self, other: object) -> "StandIn":  # in an annotation
        return self

    def __enter__(self) -> "StandIn":
        return self

    def __exit__(self, *error: object) -> None:
        pass

    def __iter__(self) -> Iterator["StandIn"]:
        return iter([self] * (self.__owner.unpacked_length() or _need(self.__package)))

    def __repr__(self) -> str:
        return f"<{self.__package}, which is not installed>"

    def __format__(self, specification: str) -> str:
        return repr(self)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = [*args, *(kwargs or {}).values()]
        inner = (each for value in given if isinstance(value, list | tuple) for each in value)
        _need(next(each for each in (*given, *inner) if isinstance(each, cls)).__package)

    def _refuse(self, *others: object) -> NoReturn:
        _need(self.__package)


for _name in NEEDING_A_VALUE:
    setattr(StandIn, f"__{_name}__", StandIn._refuse)


def _need(package: str) -> NoReturn:
    raise MissingPackageError(
        f"the package {package} is needed, and is not installed", name=package
    )


def _is_unchangeable(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_unchangeable, islice(value, 100)))
    if isinstance(value, type):  # such as the schema of a web page
        names = [*vars(value), *inspect.get_annotations(value)]
        has_settings = SETTINGS_STEM.search(value.__name__) or any(map(is_head_count, names))
        return not has_settings and not issubclass(value, nn.Module)
    if parts := get_args(value):
        return all(map(_is_unchangeable, parts))
    return value is None or isinstance(value, (*UNCHANGEABLE, StandIn))
