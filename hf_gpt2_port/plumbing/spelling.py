"""Messages are written with the command's flags. A caller in Python gets them with keywords."""

import re
import shlex
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar

from hf_gpt2_port.errors import PortError

COMMAND = re.compile(r"gpt2-port ([a-z]+) (.+)")
# A value is quoted or a placeholder, or it ends a sentence such as "pass --format this or ...".
FLAG = re.compile(
    r"(?P<verb>\b(?:[Pp]ass|or) )?(?<![\w/.=-])--(?P<no>no-)?(?P<name>[a-z]+(?:-[a-z]+)*)(?![\w/-])"
    r"(?: (?P<value>(?:'[^']*'|\"'\")+|[A-Z]+\b|(?(verb)\S+?(?=\.(?:\s|$)| or )|(?!))))?"
)
_is_command = ContextVar("is command", default=False)


@contextmanager
def keeping_flags() -> Iterator[None]:
    """Leave the flags in errors meanwhile, for the command line."""
    token = _is_command.set(True)
    try:
        yield
    finally:
        _is_command.reset(token)


@contextmanager
def naming_keywords(keywords: Mapping[str, bool]) -> Iterator[None]:
    """Respell an error on its way to a caller. `keywords` tells of each whether it is a switch."""
    try:
        yield
    except PortError as error:
        if not _is_command.get():
            error.args = (in_keywords(str(error), keywords),)
        raise


def in_keywords(message: str, keywords: Mapping[str, bool]) -> str:
    """Spell suggested commands as calls, and flags as keywords. Other programs' flags stay."""

    def keyword(flag: re.Match[str]) -> str:
        name, value = flag["name"].replace("-", "_"), flag["value"]
        if name not in keywords:
            return flag[0]
        if flag["no"] or keywords[name]:
            spelled = f"{not flag['no']}{f' {value}' if value else ''}"
        else:
            spelled = (
                _literal(shlex.split(value)[0]) if value and value[0] == "'" else _literal(value)
            )
        return f"{flag['verb'] or ''}{name}={spelled}"

    return FLAG.sub(keyword, COMMAND.sub(_call, message))


def _call(command: re.Match[str]) -> str:
    with suppress(ValueError):  # a path with a line break in it has cut the command short
        words = shlex.split(command[2])
        positional, named = [], []
        while words:
            word = words.pop(0)
            if word.startswith("--"):
                value = _literal(words.pop(0)) if words and words[0][:1] != "-" else True
                named.append(f"{word[2:].replace('-', '_')}={value}")
            elif word not in ("-i", "-o"):
                positional.append(_literal(word))
        return f"{command[1]}({', '.join([*positional, *named])})"
    return command[0]


def _literal(value: str | None) -> str:
    """Quote a value, unless it is a placeholder such as KEY."""
    return "" if value is None else value if re.fullmatch("[A-Z]+", value) else repr(value)
