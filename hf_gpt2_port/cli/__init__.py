"""The gpt2-port command. Results go to standard output; progress and errors to standard error."""

import json
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NoReturn, TextIO

import hf_gpt2_port
from hf_gpt2_port.cli.parser import build_parser
from hf_gpt2_port.cli.process import take_over_process
from hf_gpt2_port.errors import IncompleteRunError, PortError, VerificationError
from hf_gpt2_port.plumbing import conversion_json
from hf_gpt2_port.plumbing.paths import stamp, user_path
from hf_gpt2_port.plumbing.spelling import keeping_flags

INTERRUPTED = 130


def run(command: str | None = None) -> NoReturn:
    """Run the command and exit, without the interpreter's teardown, which torch makes slow."""
    arguments = [command, *sys.argv[1:]] if command else sys.argv[1:]
    take_over_process(holds_shards=arguments[:1] != ["score"])
    os._exit(main(arguments))


def main(arguments: Sequence[str]) -> int:
    """Run a command line, and return its exit status."""
    options = vars(build_parser().parse_args(arguments or ["--help"]))
    command, as_json = options.pop("command"), options.pop("json", False)
    output = options["output"] if command in ("convert", "export") else None
    before = _identity(output)
    try:
        return _answer(command, options, as_json)
    except KeyboardInterrupt:
        # The disk is asked, since an interrupt can come between any two steps.
        if output is None:
            _print("Interrupted.", sys.stderr)
        elif _identity(output) == before:
            _print("Interrupted. Any earlier output is intact.", sys.stderr)
        else:
            _print(f"Interrupted, but the new output is in place: {output}", sys.stderr)
        return INTERRUPTED


def _identity(output: str | None) -> object:
    """Return what differs for each output that has stood at this path."""
    with suppress(OSError, ValueError):
        if output:
            path = user_path(output)
            return stamp(path / conversion_json.NAME if path.is_dir() else path)
    return None


def _answer(command: str, options: dict[str, Any], as_json: bool) -> int:
    try:
        with keeping_flags():
            result = _call(command, options)
    except IncompleteRunError as error:
        failure = {"ok": False, "error": str(error), "problems": [], **error.run.to_dict()}
        _print(f"error: {error}", sys.stderr)
        _print(json.dumps(failure, indent=2) if as_json else str(error.run))
        return 1
    except PortError as error:
        is_answer = command == "verify" and isinstance(error, VerificationError)
        if as_json:
            problems = error.problems if isinstance(error, VerificationError) else []
            _print(json.dumps({"ok": False, "error": str(error), "problems": problems}, indent=2))
        if not is_answer:
            _print(f"error: {error}", sys.stderr)
        elif not as_json:
            _print(str(error))
        return 1
    if as_json:
        _print(json.dumps({"ok": True, **result.to_dict()}, indent=2))
    else:
        _print(f"{result}\n\n{options['folder']} matches." if command == "verify" else str(result))
    return 0


def _call(command: str, options: dict[str, Any]) -> Any:
    if len(options.get("labels", ())) == 1:  # one word may hold several, between commas
        (options["labels"],) = options["labels"]
    if command == "download":
        from hf_gpt2_port.operations.download import download

        return download(**options, progress=True)
    return getattr(hf_gpt2_port, command)(**options, progress=True)


def _print(text: str, stream: TextIO | None = None) -> None:
    """Print text with its control codes escaped, since names come from untrusted files."""
    stream = stream or sys.stdout
    safe = "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text)
    encoding = stream.encoding or "utf-8"
    with suppress(BrokenPipeError):
        print(safe.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)
