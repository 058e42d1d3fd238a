"""The command line's arguments. The options come from their declarations in options.py."""

from argparse import SUPPRESS, Action, ArgumentParser, Namespace, RawDescriptionHelpFormatter
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from hf_gpt2_port.formats.registry import format_names
from hf_gpt2_port.options import (
    CardOptions,
    CodeOptions,
    ConvertOptions,
    DataOptions,
    DownloadOptions,
    ExportOptions,
    ModelOptions,
    PushOptions,
    ReadOptions,
    ScoreOptions,
    UploadOptions,
)
from hf_gpt2_port.plumbing.arguments import NoFlag, flag_name
from hf_gpt2_port.plumbing.version import __version__

SOURCE_HELP = "a checkpoint file, its folder or an archive of it; hf:org/name; or openai:124M"
EXAMPLES = """examples:
  gpt2-port convert -i run/ -o out/
  gpt2-port convert -i openai:124M -o gpt2/ --prompt "Hello"
  gpt2-port convert -i ckpt.pt -o out/ --model train.py
  gpt2-port convert -i ckpt.pt -o out/ --model train.py -- --n_head 8
  gpt2-port convert -i run/ -o steps/ --all --text valid.txt
  gpt2-port verify -i run/ out/
  gpt2-port score -i run/ --tokens val.bin
  gpt2-port export -i hf:openai-community/gpt2 --to nanogpt -o out-gpt2/
  gpt2-port push out/ me/my-gpt2"""
# In --help, an option is listed with the first of these that has it.
GROUPS = {
    CodeOptions: "your own training script",
    DownloadOptions: "downloading",
    ReadOptions: "what the checkpoint may not say",
    DataOptions: "the loss on your data",
    ModelOptions: "the result",
    CardOptions: "the model card",
    UploadOptions: "uploading",
}


class MalformedError(Exception):
    """A command line that cannot be parsed."""

    def __init__(self, message: str, parser: ArgumentParser) -> None:
        super().__init__(message)
        self.usage, self.program = parser.format_usage(), parser.prog


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise MalformedError(message, self)


class _Once(Action):
    """Refuses a second value, where argparse would silently keep the last."""

    def __call__(
        self, parser: ArgumentParser, given: Namespace, value: Any, flag: str | None = None
    ) -> None:
        if self.dest in given:
            first = getattr(given, self.dest)
            parser.error(f"{flag} takes one {self.metavar}, but got {first!r} and {value!r}")
        setattr(given, self.dest, value)


ONCE: dict[str, Any] = {"action": _Once, "required": True}


def split_arguments(words: Sequence[str]) -> tuple[Sequence[str], dict[str, Any]]:
    """Split a command line into our own words, and the option that holds those after "--".

    Only after --model or --tokenizer are those a script's. Otherwise "--" has its usual meaning.
    """
    end = words.index("--") if "--" in words else 0
    if not any(word.partition("=")[0] in ("--model", "--tokenizer") for word in words[:end]):
        return words, {}
    return words[:end], {"script_args": list(words[end + 1 :])}


def build_parser() -> ArgumentParser:
    """Build the parser of all the commands."""
    parser = _Parser(
        prog="gpt2-port",
        description="Convert GPT-2 checkpoints to a verified Hugging Face folder, and back.",
        epilog=EXAMPLES,
        formatter_class=RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary, add_arguments, options in (
        ("convert", "any checkpoint to a verified Hugging Face folder", _convert, ConvertOptions),
        ("inspect", "what a checkpoint is, and what convert would ask for", _inspect, ReadOptions),
        ("verify", "check a folder, made by any tool, against a checkpoint", _verify, ReadOptions),
        ("score", "a checkpoint's loss on your text or tokens", _input, ScoreOptions),
        ("download", "OpenAI's original files", _download, DownloadOptions),
        ("export", "any checkpoint to a trainer's format", _export, ExportOptions),
        ("push", "upload a converted folder to the Hub", _push, PushOptions),
    ):
        # An option that is not given is left out, so that the functions hold the only defaults.
        command = commands.add_parser(
            name, help=summary, description=summary, argument_default=SUPPRESS
        )
        add_arguments(command)
        _add_options(command, options.__annotations__)
        command.add_argument("--json", action="store_true", help="print the result as JSON")
    return parser


def _add_options(parser: ArgumentParser, declared: Mapping[str, Any]) -> None:
    groups = {kind: parser.add_argument_group(title) for kind, title in GROUPS.items()}
    for name, annotation in declared.items():
        kind, *flags = annotation.__metadata__
        group = next((groups[each] for each in groups if name in each.__annotations__), parser)
        add = (group.add_mutually_exclusive_group() if len(flags) > 1 else group).add_argument
        choices: dict[str, Any] = {"choices": format_names()} if name == "format" else {}
        for flag in flags:
            if isinstance(flag, NoFlag):
                add(flag_name(f"no_{name}"), dest=name, action="store_false", help=flag.help)
            else:
                add(flag_name(name), **kind.parsing, **flag.parsing, **choices)


def _convert(parser: ArgumentParser) -> None:
    _in_out(parser)
    each = "every checkpoint of the run, each to its own subfolder of OUT"
    parser.add_argument("--all", action="store_true", help=each)


def _inspect(parser: ArgumentParser) -> None:
    either = parser.add_mutually_exclusive_group(required=True)
    either.add_argument("source", metavar="CKPT", nargs="?", help=SOURCE_HELP)
    either.add_argument(
        "-i", "--input", dest="source", metavar="CKPT", action=_Once, help="the same"
    )


def _verify(parser: ArgumentParser) -> None:
    _input(parser)
    parser.add_argument("folder", metavar="FOLDER", help="a Hugging Face folder with safetensors")


def _download(parser: ArgumentParser) -> None:
    parser.add_argument("size", metavar="SIZE", help="124M, 355M, 774M or 1558M")
    where = "the files go to DIR/SIZE (default: models)"
    parser.add_argument("-o", "--output", metavar="DIR", default="models", help=where)


def _export(parser: ArgumentParser) -> None:
    _in_out(parser)
    parser.add_argument(
        "--to", required=True, choices=format_names(for_export=True), help="the trainer's format"
    )


def _push(parser: ArgumentParser) -> None:
    parser.add_argument("folder", metavar="FOLDER")
    parser.add_argument("repo_id", metavar="USER/REPO")


def _input(parser: ArgumentParser) -> None:
    parser.add_argument("-i", "--input", dest="source", metavar="CKPT", help=SOURCE_HELP, **ONCE)


def _in_out(parser: ArgumentParser) -> None:
    _input(parser)
    parser.add_argument("-o", "--output", metavar="OUT", help="the folder to write", **ONCE)
