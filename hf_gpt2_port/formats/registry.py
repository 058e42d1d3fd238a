"""The list of formats. Naming them imports none, so that --help need not wait for torch."""

from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING

from hf_gpt2_port.errors import UsageError
from hf_gpt2_port.formats import plugins

if TYPE_CHECKING:
    from hf_gpt2_port.formats.toolkit import Format

# Each format's name, the module that has its FORMAT, and whether that has an export.
BUILT_IN = [
    ("transformer-lm", "transformer_lm", False),
    ("openai-tf", "openai_tf", True),
    ("scratch", "scratch", True),
    ("nanogpt", "karpathy.nanogpt", True),
    ("build-nanogpt", "karpathy.build_nanogpt", False),
    ("mingpt", "karpathy.mingpt", False),
    ("llmc", "llmc", True),
    ("transformers", "huggingface.hf_torch", False),
    ("transformers-tf", "huggingface.hf_tf", False),
    ("transformers-flax", "huggingface.hf_flax", False),
    ("keras-hub", "keras_hub", False),
    ("megatron", "megatron.megatron_lm", False),
    ("mlx-lm", "huggingface.mlx_lm", False),
    ("transformer-lens", "transformer_lens", False),
    ("fairseq", "fairseq", False),
]


def format_names(*, for_export: bool = False) -> list[str]:
    """List the formats' names. A plugin's is always there, since only loading it shows more."""
    own = [name for name, _, exports in BUILT_IN if exports or not for_export]
    return list(dict.fromkeys([*own, *(point.name for point in plugins.installed())]))


@cache
def loaded() -> tuple[dict[str, "Format"], dict[str, str]]:
    """Return the formats by name, and a message for each plugin that had to be left out."""
    own = {name: import_module(f"{__package__}.{module}").FORMAT for name, module, _ in BUILT_IN}
    return plugins.added_to(own)


def all_formats() -> list["Format"]:
    """List the formats that work, the built-in ones first."""
    return list(loaded()[0].values())


def named(name: str, flag: str = "--format") -> "Format":
    """Return the format of this name, which the user gave with `flag`."""
    formats, broken = loaded()
    usable = [each.name for each in formats.values() if each.export or flag == "--format"]
    if name not in usable:
        unknown = f"There is no format {name!r} for {flag}. Pass one of {', '.join(usable)}."
        raise UsageError(broken.get(name, unknown))
    return formats[name]
