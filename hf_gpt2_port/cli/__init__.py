"""The gpt2-port command. Results go to standard output; progress and errors to standard error."""

import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NoReturn

import hf_gpt2_port
from hf_gpt2_port.cli.parser import MalformedError, build_parser, split_arguments
from hf_gpt2_port.cli.printing import show, show_json, warn
from hf_gpt2_port.cli.process import take_over_process
from hf_gpt2_port.errors import IncompleteRunError, PortError, VerificationError, explaining_memory
from hf_gpt2_port.plumbing import conversion_json
from hf_gpt2_port.plumbing.paths import stamp, user_path
from hf_gpt2_port.plumbing.spelling import keeping_flags

MALFORMED, INTERRUPTED = 2, 130


def run(command: str | None = None) -> NoReturn:
    """Run the command and exit, without the interpreter's teardown, which torch makes slow."""
    arguments = [command, *sys.argv[1:]] if command else sys.argv[1:]
    take_over_process()
    os._exit(main(arguments))


def main(arguments: Sequence[str]) -> int:
    """Run a command line, and return its exit status."""
    arguments, for_script = split_arguments(arguments)
    as_json, output, before = "--json" in arguments, None, None
    try:
        options = vars(build_parser().parse_args(arguments or ["--help"])) | for_script
        command, as_json = options.pop("command"), options.pop("json", False)
        output = options["output"] if command in ("convert", "export") else None
        before = _identity(output)
        return _answer(command, options, as_json)
    except MalformedError as error:
        warn(f"{error.usage}{error.program}: error: {error}")
        return _failure(MALFORMED, str(error), as_json)
    except KeyboardInterrupt:
        # The disk is asked, since an interrupt can come between any two steps.
        if output is None:
            message = "Interrupted."
        elif _identity(output) == before:
            message = "Interrupted. Any earlier output is intact."
        else:
            message = f"Interrupted, but the new output is in place: {output}"
        warn(message)
        return _failure(INTERRUPTED, message, as_json)


def _failure(status: int, message: str, as_json: bool, **details: Any) -> int:
    if as_json:
        show_json(**{"ok": False, "error": message, "problems": []} | details)
    return status


def _identity(output: str | None) -> object:
    """Return what differs for each output that has stood at this path."""
    with suppress(OSError, ValueError):
        if output:
            path = user_path(output)
            return stamp(path / conversion_json.NAME if path.is_dir() else path)
    return None


def _answer(command: str, options: dict[str, Any], as_json: bool) -> int:
    try:
        with keeping_flags(), explaining_memory():
            result = _call(command, options)
    except PortError as error:
        is_mismatch = isinstance(error, VerificationError)
        if not (is_mismatch and command == "verify"):
            warn(f"error: {error}")
        elif not as_json:  # it is the answer
            show(str(error))
        details: dict[str, Any] = {"problems": getattr(error, "problems", [])}
        if isinstance(error, IncompleteRunError):
            details |= error.run.to_dict()
            if not as_json:
                show(str(error.run))
        return _failure(1, str(error), as_json, **details)
    text = f"{result}\n\n{options['folder']} matches." if command == "verify" else str(result)
    return 0 if (show_json(ok=True, **result.to_dict()) if as_json else show(text)) else 1


def _call(command: str, options: dict[str, Any]) -> Any:
    if len(options.get("labels", ())) == 1:  # one word may hold several, between commas
        (options["labels"],) = options["labels"]
    if command == "download":
        from hf_gpt2_port.operations.download import download

        return download(**options, progress=True)
    return getattr(hf_gpt2_port, command)(**options, progress=True)
