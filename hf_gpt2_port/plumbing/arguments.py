"""Arguments that are declared once, as annotations, for checking and for the command line."""

import reprlib
from collections.abc import Callable, Mapping
from functools import wraps
from inspect import Parameter, signature
from typing import Any, NamedTuple, ParamSpec, TypeVar, get_args

from hf_gpt2_port.errors import UsageError, explaining_memory
from hf_gpt2_port.plumbing.spelling import naming_keywords

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class ValueKind:
    """What an argument accepts, as a test and in words, and how argparse reads it."""

    def __init__(self, words: str, accepts: Callable[[Any], object], **parsing: Any) -> None:
        self.words, self.accepts, self.parsing = words, accepts, parsing


class Flag:
    """An option's --name on the command line. The keywords go to argparse."""

    def __init__(self, metavar: str | None, help: str, **parsing: Any) -> None:
        self.parsing = {"help": help, **parsing} | ({"metavar": metavar} if metavar else {})


class NoFlag(NamedTuple):
    """An option's --no-name, which sets it to False."""

    help: str


def flag_name(keyword: str) -> str:
    """Spell a Python keyword as its flag."""
    return f"--{keyword.replace('_', '-')}"


def validate(values: Mapping[str, Any], annotations: Mapping[str, Any]) -> None:
    """Refuse a value that the ValueKind in its annotation does not accept."""
    for name, value in values.items():
        kind, *flags = getattr(annotations.get(name), "__metadata__", [None])
        if kind and not kind.accepts(value):
            takes_value = not _is_switch(annotations[name])
            shown = flag_name(name) if takes_value and Flag in map(type, flags) else name
            raise UsageError(f"{shown} must be {kind.words}, not {reprlib.repr(value)}.")


def checked(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Make a function refuse wrong arguments, and show its `**options: Unpack[...]` by name.

    An option that is None counts as not given.
    """
    own = list(signature(function).parameters.values())
    has_options = own[-1].kind is Parameter.VAR_KEYWORD
    options = get_args(own.pop().annotation)[0].__annotations__ if has_options else {}
    annotations = function.__annotations__ | options
    plain = [each.replace(annotation=Parameter.empty) for each in own]
    named = [Parameter(name, Parameter.KEYWORD_ONLY, default=None) for name in options]
    whole = signature(function).replace(parameters=[*plain, *named])

    optional = {name for name, each in whole.parameters.items() if each.default is None}
    switches = {name: _is_switch(annotations.get(name)) for name in whole.parameters}

    @wraps(function)
    @naming_keywords(switches)
    @explaining_memory()
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        try:
            if unknown := kwargs.keys() - whole.parameters.keys():
                raise TypeError(f"there is no option {min(unknown)!r}")
            given = whole.bind(*args, **kwargs).arguments
        except TypeError as error:
            raise UsageError(f"In {function.__name__}(), {error}. See docs/reference.md.") from None
        validate(
            {n: v for n, v in given.items() if v is not None or n not in optional}, annotations
        )
        return function(*args, **kwargs)

    call.__signature__ = whole  # type: ignore[attr-defined]
    return call


def _is_switch(annotation: object) -> bool:
    kind, *_ = getattr(annotation, "__metadata__", [None])
    return bool(kind and kind.parsing.get("action") == "store_true")
