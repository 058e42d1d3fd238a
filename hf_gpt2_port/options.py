"""Every option, declared once: the parser, the Python signatures and the checks all come from here.

In Python an option is a keyword. On the command line it is a flag of the same name.
"""

import ast
import math
import os
import re
from collections.abc import Callable, Mapping, MappingView, Sequence
from numbers import Real
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypedDict, TypeGuard

from hf_gpt2_port.errors import UsageError
from hf_gpt2_port.plumbing.arguments import Flag, NoFlag, ValueKind

if TYPE_CHECKING:
    import torch

PathLike = str | os.PathLike[str]
DTYPES = ("float32", "float16", "bfloat16")
# What conversion.json keeps, so that `verify` reads the source in the same way.
ANSWERS = (
    "ignore_setting",
    "extra_tokens",
    "weights",
    "adapter",
    "tokenizer",
    "context",
    "split_pattern",
    "end_token",
    "n_head",
)
# No more than this is in memory at once.
DEFAULT_SHARD_SIZE = "500MB"
DEFAULT_TIME_LIMIT = 90
CODE = re.compile(r"(?!hf:)(.+?\.(?:py|ipynb))(?::(.+))?", re.DOTALL | re.IGNORECASE)


def texts(value: str | Sequence[str] | None) -> list[str]:
    """Return the values of an option that takes one text or several."""
    return [value] if isinstance(value, str) else list(value or ())


def parse_size(size: int | str | None) -> int:
    """Return the bytes that --max-shard-size means."""
    size = DEFAULT_SHARD_SIZE if size is None else size
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *([KMGT]?)(I?)B?", str(size).strip().upper())
    if match is None or not float(match[1]):
        raise UsageError(f"--max-shard-size must be a size such as 500MB, not {size!r}.")
    power = "KMGT".index(match[2]) + 1 if match[2] else 0
    return math.ceil(float(match[1]) * math.pow(1024 if match[3] else 1000, power))


def parse_renames(rules: Sequence[str] | None) -> list[tuple[re.Pattern[str], str]]:
    """Return the regex and the replacement of each --rename rule."""
    parsed = []
    for rule in texts(rules):
        pattern, equals, replacement = rule.rpartition("=")  # a lookahead has its own "="
        if not equals:
            raise UsageError(f"--rename {rule!r} must have the form 'REGEX=REPLACEMENT'.")
        try:
            re.sub(pattern, replacement, "")
        except (re.error, IndexError) as error:
            raise UsageError(f"--rename {rule!r} is not a valid rule: {error}.") from error
        parsed.append((re.compile(pattern), replacement))
    return parsed


def names_code(given: object) -> TypeGuard[PathLike]:
    """Tell whether an option's value is a script or a notebook, perhaps with an expression."""
    return isinstance(given, str | os.PathLike) and bool(CODE.fullmatch(os.fspath(given).strip()))


def parse_code(given: PathLike, flag: str) -> tuple[str, str | None]:
    """Return the file of FILE:EXPRESSION, and its expression if any. Either may have colons."""
    text = os.fspath(given).strip()
    match = CODE.fullmatch(text)
    if match is None:
        raise UsageError(
            f"{flag} must be a .py or .ipynb file, such as train.py, not {text!r}.",
            "The script's own arguments go at the end of the command, after --.",
        )
    expression = match[2] and match[2].strip()
    try:
        ast.parse(expression or "None", mode="eval")
    except (SyntaxError, ValueError) as error:
        raise UsageError(
            f"In {flag}, {expression!r} is not valid Python: {error.args[0]}."
        ) from None
    return match[1], expression


def _is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike)


def _is_module(value: object) -> bool:
    from torch import nn

    return isinstance(value, nn.Module)


def _is_device(value: object) -> bool:
    from torch import device

    return isinstance(value, str | device)


def _is_source(value: object) -> bool:
    from torch import Tensor

    if isinstance(value, Mapping):
        return any(isinstance(v, Tensor | Mapping) or _is_module(v) for v in value.values())
    return _is_module(value) or bool(ADDRESS.accepts(value))


def _is_tokenizer(value: object) -> bool:
    if names_code(value):
        return bool(parse_code(value, "--tokenizer"))
    is_object = hasattr(value, "encode") or isinstance(value, Mapping | list | tuple)
    return is_object or value is False or _is_path(value)


def _are_texts(value: Any) -> bool:
    is_list = isinstance(value, str | list | tuple | set)
    return is_list and all(isinstance(text, str) and text for text in texts(value))


SWITCH = ValueKind(
    "True or False", lambda v: isinstance(v, int) and v in (0, 1), action="store_true"
)
TEXT = ValueKind("a string", lambda v: isinstance(v, str))
TEXTS = ValueKind("a string or a list of strings that are not empty", _are_texts)
RULES = ValueKind("a list of rules", lambda v: _are_texts(v) and (not v or parse_renames(v)))
NAMES = ValueKind("a list of names", lambda v: isinstance(v, Sequence | MappingView), nargs="+")
COUNT = ValueKind("a positive whole number", lambda v: type(v) is int and v > 0, type=int)
NUMBER = ValueKind(
    "a finite number", lambda v: isinstance(v, Real) and math.isfinite(v), type=float
)
ROWS = ValueKind("a number of rows, or False", lambda v: isinstance(v, int), type=int)
SIZE = ValueKind("a size", parse_size)
PATH = ValueKind("a path", _is_path)
ADDRESS = ValueKind("a path or hf:org/name", lambda v: _is_path(v) and v != "")
SOURCE = ValueKind("a path, hf:org/name, openai:124M, a module or a state dict", _is_source)
TOKENIZER = ValueKind(
    "a path, 'FILE:EXPRESSION', a tokenizer, (encode, decode), a table of tokens, or False",
    _is_tokenizer,
)
MODEL = ValueKind(
    "a script, 'FILE:EXPRESSION' or a module",
    lambda v: parse_code(v, "--model") if _is_path(v) else _is_module(v),
)
WORDS = ValueKind(
    "a list of arguments",
    lambda v: isinstance(v, list | tuple) and all(_is_path(w) or isinstance(w, Real) for w in v),
)
FUNCTION = ValueKind("a function of the module and the ids", callable)
ADAPTER = ValueKind("a path, hf:org/name or False", lambda v: v is False or ADDRESS.accepts(v))
DTYPE = ValueKind(
    f"one of {', '.join(DTYPES)}", lambda v: str(v).removeprefix("torch.") in DTYPES, choices=DTYPES
)
DEVICE = ValueKind("a device, such as cpu or cuda:1", _is_device)
DEVICE_MAP = ValueKind(
    "auto, a device or a dict of devices", lambda v: isinstance(v, dict | int) or _is_device(v)
)
LocalPath = Annotated[PathLike, PATH]
AnySource = Annotated["PathLike | torch.nn.Module | Mapping[str, Any]", SOURCE]
Switch = Annotated[bool, SWITCH]
Text = Annotated[str | None, TEXT]
Texts = Annotated[Sequence[str] | None, TEXTS]
Count = Annotated[int | None, COUNT]


class ProgressOptions(TypedDict, total=False):
    """What all the functions take. The command always shows progress."""

    progress: Switch


class DownloadOptions(ProgressOptions, total=False):
    """Where OpenAI's files come from."""

    base_url: Annotated[Text, Flag("URL", "a mirror of OpenAI's files")]


class CodeOptions(TypedDict, total=False):
    """The code that a model was trained with, and how to run it."""

    model: Annotated[
        "PathLike | torch.nn.Module | None",
        MODEL,
        Flag(
            "FILE",
            "run this training script or notebook, and take the model that it is about to train; "
            "its own arguments go last, after --. FILE:EXPRESSION builds the model by that call",
        ),
    ]
    script_args: Annotated[Sequence[PathLike | float] | None, WORDS]
    allow_network: Annotated[Switch, Flag(None, "let that file use the network")]
    time_limit: Annotated[
        Count, Flag("SECONDS", f"how long that file may run (default: {DEFAULT_TIME_LIMIT})")
    ]
    context: Annotated[Count, Flag("N", "the context of a model that has no limit of its own")]
    call: Annotated["Callable[[torch.nn.Module, torch.Tensor], Any] | None", FUNCTION]


class ReadOptions(CodeOptions, DownloadOptions, total=False):
    """What a source may fail to say about itself."""

    format: Annotated[Text, Flag("NAME", "%(choices)s")]
    n_head: Annotated[Count, Flag("N", "the number of attention heads")]
    activation: Annotated[Text, Flag("NAME", "gelu_new (tanh), gelu (erf), relu, silu, ...")]
    lora_scale: Annotated[float | None, NUMBER, Flag("S", "the factor on LoRA updates")]
    ignore_setting: Annotated[
        Texts,
        Flag("KEY", "this setting does not change the arithmetic; repeatable", action="append"),
    ]
    weights: Annotated[Text, Flag("KEY", "which model, in a file that holds several")]
    adapter: Annotated[
        PathLike | Literal[False] | None,
        ADAPTER,
        Flag("PATH", "a LoRA adapter to apply: its folder, its file or hf:org/name"),
        NoFlag("leave out a nearby PEFT adapter"),
    ]
    tokenizer: Annotated[
        Any,
        TOKENIZER,
        Flag(
            "PATH",
            "a folder, hf:org/name or a file: tokenizer.json, sp.model, a table of tokens, ... "
            "FILE:EXPRESSION runs your own tokenizer's code",
        ),
        NoFlag("the weights alone"),
    ]
    split_pattern: Annotated[
        Text,
        Flag(
            "REGEX",
            "how a text is split, if the files do not say: a regex, or gpt2, gpt4, none, ...",
        ),
    ]
    characters: Annotated[
        PathLike | None, PATH, Flag("FILE", "a tokenizer of the sorted characters of this text")
    ]
    extra_tokens: Annotated[
        Texts, Flag("TOKEN", "names for rows past the tokenizer's end", nargs="+", action="extend")
    ]
    rename: Annotated[
        Sequence[str] | None,
        RULES,
        Flag("REGEX=REPLACEMENT", "rename keys first; repeatable", action="append"),
    ]


class DataOptions(TypedDict, total=False):
    """The data to measure a loss on."""

    text: Annotated[PathLike | None, PATH, Flag("FILE", "measure the loss on this UTF-8 text")]
    tokens: Annotated[PathLike | None, PATH, Flag("FILE", "or on these ids: a .bin or .npy file")]
    max_tokens: Annotated[Count, Flag("N", "how much of a large file to sample")]
    device: Annotated["str | torch.device | None", DEVICE, Flag("NAME", "default: a GPU, if any")]


class ScoreOptions(ReadOptions, DataOptions, total=False):
    """The options of `score`."""


class CastOptions(ReadOptions, total=False):
    """How the weights are stored."""

    dtype: Annotated[
        "str | torch.dtype | None", DTYPE, Flag(None, "cast the weights (default: keep their bits)")
    ]


class ModelOptions(CastOptions, total=False):
    """What the resulting Hugging Face model should be like."""

    pad_vocab: Annotated[
        int | bool | None,
        ROWS,
        Flag("N", "pad the vocabulary to N rows"),
        NoFlag("do not pad transformer-lm's to 50,257"),
    ]
    end_token: Annotated[
        bool | None,
        SWITCH,
        Flag(None, "give a character model an end token, even if that unties its head"),
        NoFlag("give it none"),
    ]
    labels: Annotated[
        Sequence[str] | None, NAMES, Flag("NAME", "a classifier's labels in order: ham,spam")
    ]
    padded_length: Annotated[Count, Flag("N", "what a classifier's texts were padded to")]


class LoadOptions(ModelOptions, total=False):
    """The options of `load`."""

    device_map: Annotated["str | int | torch.device | dict[str, Any] | None", DEVICE_MAP]


class CardOptions(TypedDict, total=False):
    """What the model card says, beyond what was found and measured."""

    card: Annotated[PathLike | None, PATH, Flag("FILE", "a card to add the conversion to")]
    license: Annotated[Text, Flag("ID", "such as mit")]
    language: Annotated[Texts, Flag("CODES", "such as de, or de,en")]
    base_model: Annotated[Text, Flag("REPO", "the Hub model that it was fine-tuned from")]


class UploadOptions(TypedDict, total=False):
    """How a folder gets into its repository."""

    public: Annotated[Switch, Flag(None, "make a new repository public (default: private)")]
    replace: Annotated[Switch, Flag(None, "replace a model that is already there")]
    revision: Annotated[Text, Flag("BRANCH", "the branch to commit to (default: main)")]
    create_pr: Annotated[Switch, Flag(None, "open a pull request")]


class PushOptions(ProgressOptions, UploadOptions, total=False):
    """The options of `push`."""

    dry_run: Annotated[Switch, Flag(None, "list what would go, with no network")]


class ExportOptions(CastOptions, total=False):
    """The options of `export`."""

    overwrite: Annotated[Switch, Flag(None, "replace an earlier output of this tool")]


class ConvertOptions(
    ModelOptions, ExportOptions, DataOptions, CardOptions, UploadOptions, total=False
):
    """The options of `convert`."""

    max_shard_size: Annotated[
        int | str, SIZE, Flag("SIZE", f"it also sets peak memory (default: {DEFAULT_SHARD_SIZE})")
    ]
    prompt: Annotated[Text, Flag("TEXT", "print a sample from the converted model")]
    push_to_hub: Annotated[Text, Flag("USER/REPO", "then upload the folder")]


def answers(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options that conversion.json keeps. None of them holds a path."""
    given = {name: options.get(name) for name in ANSWERS}
    given |= {name: texts(given[name]) for name in ("ignore_setting", "extra_tokens")}
    if options.get("model") is None:  # `verify` then takes it from the record of the model
        del given["n_head"]
    paths = ("tokenizer", "adapter")
    return {n: value for n, value in given.items() if value is False or (n not in paths and value)}
