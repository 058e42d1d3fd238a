"""The command line's arguments. Each has the name of the Python function's keyword."""

from argparse import SUPPRESS, Action, ArgumentParser, Namespace, RawDescriptionHelpFormatter
from typing import Any

from hf_gpt2_port import __version__
from hf_gpt2_port.options import DTYPES, EXPORT_TARGETS, FORMAT_NAMES

SOURCE_HELP = "a checkpoint file, its folder or an archive of it; hf:org/name; or openai:124M"
EXAMPLES = """examples:
  gpt2-port convert -i run/ -o out/
  gpt2-port convert -i openai:124M -o gpt2/ --prompt "Hello"
  gpt2-port verify -i run/ out/
  gpt2-port export -i hf:openai-community/gpt2 --to nanogpt -o out-gpt2/
  gpt2-port push out/ me/my-gpt2"""


class _Once(Action):
    """Refuses a second value, where argparse would silently keep the last."""

    def __call__(
        self, parser: ArgumentParser, given: Namespace, value: Any, flag: str | None = None
    ) -> None:
        if self.dest in given:
            first = getattr(given, self.dest)
            parser.error(f"{flag} takes one {self.metavar}, but got {first!r} and {value!r}")
        setattr(given, self.dest, value)


def build_parser() -> ArgumentParser:
    parser = ArgumentParser(
        prog="gpt2-port",
        description="Convert GPT-2 checkpoints to a verified Hugging Face folder, and back.",
        epilog=EXAMPLES,
        formatter_class=RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary, add_arguments in (
        ("convert", "any checkpoint to a verified Hugging Face folder", _convert),
        ("inspect", "what a checkpoint is, and what convert would need to be told", _inspect),
        ("verify", "check a folder, made by any tool, against a checkpoint", _verify),
        ("download", "OpenAI's original files", _download),
        ("export", "any checkpoint to a trainer's format", _export),
        ("push", "upload a converted folder to the Hub", _push),
    ):
        # An option that is not given is left out, so that the functions hold the only defaults.
        command = commands.add_parser(
            name, help=summary, description=summary, argument_default=SUPPRESS
        )
        add_arguments(command)
        command.add_argument("--json", action="store_true", help="print the result as JSON")
    return parser


def _convert(parser: ArgumentParser) -> None:
    _input_and_output(parser)
    _reading(parser)
    model = parser.add_argument_group("the result").add_argument
    model("--dtype", choices=DTYPES, help="cast the weights (default: keep them bit for bit)")
    model("--pad-vocab", type=int, metavar="N", help="pad the vocabulary to N rows")
    model(
        "--no-pad-vocab",
        dest="pad_vocab",
        action="store_false",
        help="do not pad transformer-lm's to 50,257",
    )
    model("--max-shard-size", metavar="SIZE", help="it also sets peak memory (default: 500MB)")
    model("--labels", nargs="+", metavar="NAME", help="a classifier's labels in order: ham,spam")
    model("--padded-length", type=int, metavar="N", help="what a classifier's texts were padded to")
    model("--prompt", metavar="TEXT", help="print a sample from the converted model")
    card = parser.add_argument_group("the model card").add_argument
    card("--card", metavar="FILE", help="a card to add the conversion to")
    card("--license", metavar="ID", help="such as mit")
    card("--language", metavar="CODES", help="such as de, or de,en")
    card("--base-model", metavar="REPO", help="the Hub model that it was fine-tuned from")
    parser.add_argument("--push-to-hub", metavar="USER/REPO", help="then upload the folder")
    _uploading(parser)


def _inspect(parser: ArgumentParser) -> None:
    parser.add_argument("source", metavar="CKPT", help=SOURCE_HELP)
    _reading(parser)


def _verify(parser: ArgumentParser) -> None:
    _input(parser)
    parser.add_argument("folder", metavar="FOLDER", help="a Hugging Face folder with safetensors")
    _reading(parser)


def _download(parser: ArgumentParser) -> None:
    parser.add_argument("size", metavar="SIZE", help="124M, 355M, 774M or 1558M")
    parser.add_argument(
        "-o",
        "--output",
        metavar="DIR",
        default="models",
        help="the files go to DIR/SIZE (default: models)",
    )
    _base_url(parser)


def _export(parser: ArgumentParser) -> None:
    _input_and_output(parser)
    parser.add_argument("--to", required=True, choices=EXPORT_TARGETS, help="the trainer's format")
    parser.add_argument("--dtype", choices=DTYPES, help="cast the weights")
    _reading(parser)


def _push(parser: ArgumentParser) -> None:
    parser.add_argument("folder", metavar="FOLDER")
    parser.add_argument("repo_id", metavar="USER/REPO")
    parser.add_argument(
        "--dry-run", action="store_true", help="list what would go, with no network"
    )
    _uploading(parser)


def _input(parser: ArgumentParser) -> None:
    parser.add_argument(
        "-i",
        "--input",
        dest="source",
        action=_Once,
        required=True,
        metavar="CKPT",
        help=SOURCE_HELP,
    )


def _input_and_output(parser: ArgumentParser) -> None:
    _input(parser)
    parser.add_argument(
        "-o", "--output", action=_Once, required=True, metavar="OUT", help="the folder to write"
    )
    parser.add_argument(
        "--overwrite", action="store_true", help="replace an earlier output of this tool"
    )


def _reading(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("what the checkpoint may not say")
    add = group.add_argument
    add("--format", choices=FORMAT_NAMES, metavar="NAME", help=", ".join(FORMAT_NAMES))
    add("--n-head", type=int, metavar="N", help="the number of attention heads")
    add("--activation", metavar="NAME", help="gelu_new (tanh), gelu (erf), relu, silu, ...")
    add("--lora-scale", type=float, metavar="S", help="the factor on LoRA updates")
    add(
        "--ignore-setting",
        action="append",
        metavar="KEY",
        help="this recorded setting does not change the arithmetic; repeatable",
    )
    add("--weights", metavar="KEY", help="which model, in a file that holds several")
    add(
        "--no-adapter",
        dest="adapter",
        action="store_false",
        help="leave out the PEFT adapter that lies beside the weights",
    )
    either = group.add_mutually_exclusive_group().add_argument
    either(
        "--tokenizer",
        metavar="PATH",
        help="a folder, sp.model, meta.pkl, tokenizer.json or hf:org/name",
    )
    either("--no-tokenizer", dest="tokenizer", action="store_false", help="the weights alone")
    add(
        "--extra-tokens",
        nargs="+",
        action="extend",
        metavar="TOKEN",
        help="the names of trained rows past the tokenizer's end, in order",
    )
    add(
        "--rename",
        action="append",
        metavar="REGEX=REPLACEMENT",
        help="rename keys first; repeatable",
    )
    _base_url(parser)


def _base_url(parser: ArgumentParser) -> None:
    parser.add_argument("--base-url", metavar="URL", help="a mirror of OpenAI's files")


def _uploading(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("uploading").add_argument
    add("--public", action="store_true", help="make a new repository public (default: private)")
    add("--replace", action="store_true", help="replace a model that is already there")
    add("--revision", metavar="BRANCH", help="the branch to commit to (default: main)")
    add("--create-pr", action="store_true", help="open a pull request")
