"""Give the script its arguments, and notice one for the head count that is left at its default."""

import re
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from types import FrameType
from typing import Any, NoReturn

from hf_gpt2_port.live.script.journal import Journal
from hf_gpt2_port.live.script.names import is_head_count, may_be_head_count
from hf_gpt2_port.live.script.own_code import OwnCode, stack

# Libraries other than argparse that read the command line for a script.
PARSERS = {"tyro", "absl", "docopt", "omegaconf", "sacred"}
# These pass the arguments to a function, whose parameters then show what can be passed.
CALLERS = {"click", "typer", "fire"}


class BadArguments(SystemExit):
    """The script's parser refused its arguments."""


class Arguments:
    """The script's command line. `n_head`, the user's --n-head, answers such an argument."""

    def __init__(
        self, words: list[str], n_head: int | None, code: OwnCode, journal: Journal
    ) -> None:
        self._words, self._n_head, self._code, self._journal = words, n_head, code, journal
        self.parsed: dict[str, Any] = {}
        self.defaults: dict[str, Any] = {}  # the values of those that were not passed, by flag
        self._reader: str | None = None  # where the command line was read without argparse

    def install(self) -> None:
        """Set sys.argv, and watch who reads it."""
        owner, parse = self, ArgumentParser.parse_known_args

        class Watched(list[str]):
            def __getitem__(self, key: Any) -> Any:
                if isinstance(key, slice):
                    owner._note_reader()
                return super().__getitem__(key)

            def __iter__(self) -> Iterator[str]:
                owner._note_reader()
                return super().__iter__()

        def parsing(parser: ArgumentParser, *args: Any, **kwargs: Any) -> Any:
            namespace, rest = parse(parser, *args, **kwargs)
            self._note_defaults(parser, namespace)
            return namespace, rest

        def refusing(parser: ArgumentParser, message: str) -> NoReturn:
            raise BadArguments(message)

        sys.argv = Watched(self._words)
        ArgumentParser.parse_known_args = parsing  # type: ignore[method-assign, assignment]
        ArgumentParser.error = refusing  # type: ignore[method-assign, assignment]

    def doubts(self, n_head: int) -> Iterator[str]:
        """Yield each argument through which another head count could have been passed."""
        if any(is_head_count(word.partition("=")[0]) for word in self._words[1:]):
            return
        for flag, value in self.defaults.items():
            is_count = type(value) is int and value == n_head and may_be_head_count(flag)
            if is_count or is_head_count(flag):
                yield f"the script's argument {flag} was left at its default, {value}"
        for frame in self._code.frames():
            names = frame.f_code.co_varnames[: frame.f_code.co_argcount]
            if frame.f_back and _package(frame.f_back) in CALLERS:
                for name in filter(is_head_count, names):
                    yield f"the script's argument {name} was left at its default"
        if self._reader and not self.parsed:
            yield f"{self._reader} reads the script's arguments, and none of them is a head count"

    def _note_reader(self) -> None:
        names = map(_package, stack())
        is_parser = next((name for name in names if name != "hf_gpt2_port"), "") in PARSERS
        if is_parser or self._code.is_calling():
            self._reader = self._reader or self._code.place()

    def _note_defaults(self, parser: ArgumentParser, namespace: Namespace) -> None:
        flags = {_key(flag): flag for flag in re.findall(r"--?[\w.-]+", parser.format_usage())}
        passed = {_key(word.partition("=")[0]) for word in self._words if word.startswith("-")}
        has_count = any(map(is_head_count, passed))
        for key, value in list(getattr(namespace, "__dict__", {}).items()):
            if _key(key) in passed or str(value) != str(parser.get_default(key)):
                continue
            flag = flags.get(_key(key), key)
            if self._n_head and is_head_count(key) and not has_count:
                setattr(namespace, key, self._n_head)
                self._journal.skip(f"the script's argument {flag} was set to {self._n_head}")
            else:
                self.defaults[flag] = value
        self.parsed |= getattr(namespace, "__dict__", {})


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _key(flag: str) -> str:
    return flag.lstrip("-").replace("-", "_")
