"""The options that operations share. Each has a command-line flag of the same name."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypedDict

from hf_gpt2_port.errors import MERGE_IT, UsageError

if TYPE_CHECKING:
    import torch

PathLike = str | os.PathLike[str]
DTYPES = ("float32", "float16", "bfloat16")
# Named here for --help, which must not import the formats themselves.
FORMAT_NAMES = (
    *("transformer-lm", "openai-tf", "scratch", "nanogpt", "build-nanogpt", "mingpt", "llmc"),
    *("transformers", "transformers-tf", "transformers-flax", "keras-hub", "megatron"),
)
EXPORT_TARGETS = ("openai-tf", "scratch", "nanogpt", "llmc")


class ReadOptions(TypedDict, total=False):
    """What a source may fail to say about itself."""

    format: str | None
    n_head: int | None
    activation: str | None
    lora_scale: float | None
    ignore_setting: Sequence[str] | None
    weights: str | None
    adapter: Literal[False] | None
    tokenizer: PathLike | Literal[False] | None
    extra_tokens: Sequence[str] | None
    rename: Sequence[str] | None
    base_url: str | None
    progress: bool


class ExportOptions(ReadOptions, total=False):
    dtype: "str | torch.dtype | None"


class ModelOptions(ExportOptions, total=False):
    """What the resulting Hugging Face model should be like."""

    pad_vocab: int | bool | None
    labels: str | Sequence[str] | None
    padded_length: int | None


class UploadOptions(TypedDict, total=False):
    public: bool
    replace: bool
    revision: str | None
    create_pr: bool


def validate(options: Mapping[str, Any], known: type) -> None:
    if unknown := sorted(options.keys() - known.__optional_keys__):  # type: ignore[attr-defined]
        raise UsageError(f"There is no option {unknown[0]!r} here. See docs/reference.md.")
    for name in ("n_head", "padded_length"):
        value = options.get(name)
        if value is not None and (type(value) is not int or value < 1):
            raise UsageError(f"--{name.replace('_', '-')} must be a positive whole number.")
    if not math.isfinite(options.get("lora_scale") or 0):
        raise UsageError("--lora-scale must be a finite number.")
    if (dtype := options.get("dtype")) and str(dtype).removeprefix("torch.") not in DTYPES:
        raise UsageError(f"--dtype must be one of {', '.join(DTYPES)}, not {dtype}.")
    if options.get("adapter") not in (None, False):
        raise UsageError(f"adapter can only be False, which leaves one out. {MERGE_IT}")
    if not isinstance(options.get("weights"), str | None):
        raise UsageError("--weights must be a key of the checkpoint, such as model or ema.")
    for name in ("ignore_setting", "extra_tokens"):
        texts(options, name)
    parse_renames(options.get("rename"))


def answers(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options that conversion.json keeps. None of them holds a path."""
    kept: dict[str, Any] = {n: texts(options, n) for n in ("ignore_setting", "extra_tokens")}
    kept = {
        name: value for name, value in (kept | {"weights": options.get("weights")}).items() if value
    }
    return kept | {name: False for name in ("adapter", "tokenizer") if options.get(name) is False}


def texts(options: Mapping[str, Any], name: str) -> list[str]:
    """Return the values of an option that takes one text or several."""
    value = options.get(name) or []
    values = list(value) if isinstance(value, list | tuple | set) else [value]
    if not all(isinstance(text, str) and text for text in values):
        raise UsageError(f"--{name.replace('_', '-')} takes texts that are not empty.")
    return values


def parse_size(size: int | str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *([KMGT]?)(I?)B?", str(size).strip().upper())
    if match is None or not float(match[1]):
        raise UsageError(f"--max-shard-size must be a size such as 500MB, not {size!r}.")
    power = "KMGT".index(match[2]) + 1 if match[2] else 0
    return math.ceil(float(match[1]) * math.pow(1024 if match[3] else 1000, power))


def parse_renames(rules: Sequence[str] | None) -> list[tuple[re.Pattern[str], str]]:
    parsed = []
    for rule in [rules] if isinstance(rules, str) else rules or ():
        pattern, equals, replacement = rule.rpartition("=")  # a lookahead has its own "="
        if not equals:
            raise UsageError(f"--rename {rule!r} must have the form 'REGEX=REPLACEMENT'.")
        try:
            re.sub(pattern, replacement, "")
        except (re.error, IndexError) as error:
            raise UsageError(f"--rename {rule!r} is not a valid rule: {error}.") from error
        parsed.append((re.compile(pattern), replacement))
    return parsed
