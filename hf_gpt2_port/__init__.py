"""Convert GPT-2 checkpoints from any trainer to a verified Hugging Face folder, and back."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from hf_gpt2_port.errors import (
    CheckpointError,
    IncompleteRunError,
    MissingSettingError,
    NetworkError,
    OutOfMemoryError,
    OutputError,
    PortError,
    UsageError,
    VerificationError,
)
from hf_gpt2_port.plumbing import host as _host
from hf_gpt2_port.plumbing.version import __version__ as __version__

if TYPE_CHECKING:
    from hf_gpt2_port.operations.convert import convert
    from hf_gpt2_port.operations.export import export
    from hf_gpt2_port.operations.inspect import inspect
    from hf_gpt2_port.operations.load import load
    from hf_gpt2_port.operations.push import push
    from hf_gpt2_port.operations.score import score
    from hf_gpt2_port.operations.verify import verify
    from hf_gpt2_port.report import Report
    from hf_gpt2_port.tutorial.loading import load_weights_into_gpt
    from hf_gpt2_port.tutorial.model import GPTModel
    from hf_gpt2_port.tutorial.params import download_and_load_gpt2

__all__ = [
    "CheckpointError",
    "GPTModel",
    "IncompleteRunError",
    "MissingSettingError",
    "NetworkError",
    "OutOfMemoryError",
    "OutputError",
    "PortError",
    "Report",
    "UsageError",
    "VerificationError",
    "convert",
    "download_and_load_gpt2",
    "export",
    "inspect",
    "load",
    "load_weights_into_gpt",
    "push",
    "score",
    "verify",
]

# Imported on first use, so that --help waits for neither torch nor transformers.
_MODULES = {
    "GPTModel": "tutorial.model",
    "Report": "report",
    "convert": "operations.convert",
    "download_and_load_gpt2": "tutorial.params",
    "export": "operations.export",
    "inspect": "operations.inspect",
    "load": "operations.load",
    "load_weights_into_gpt": "tutorial.loading",
    "push": "operations.push",
    "score": "operations.score",
    "verify": "operations.verify",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with _host.putting_off_full_collections():
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
