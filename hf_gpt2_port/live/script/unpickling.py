"""Keep a checkpoint's code from running when the script itself loads the checkpoint, to resume."""

import os
import pickle
import re
import sys
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import nn

from hf_gpt2_port.live.guard.scratch_copy import ScratchCopy
from hf_gpt2_port.live.script.own_code import OwnCode

# What only rebuilds data, as module.name.
DATA = re.compile(
    r"torch\.(_utils\._rebuild_\w+|_tensor\._rebuild_from_type_v2|storage\._load_from_bytes)"
    r"|torch\.(\w*Storage|Size|device|Tensor|b?float\d+|u?int\d+|bool|torch_version\.TorchVersion)"
    r"|torch\.(nn\.parameter\.Parameter|nn\.functional\.[a-z]\w*lu|_C\._nn\.gelu)"
    r"|numpy\.(_?core\.(multiarray\.(_reconstruct|scalar)|numeric\._frombuffer)|ndarray|dtype)"
    r"|(builtins|__builtin__)\.(set|frozenset|list|dict|tuple|int|float|bytes|bytearray|object)"
    r"|collections\.(OrderedDict|defaultdict|Counter|deque)|copy_?reg\._reconstructor"
    r"|_codecs\.encode|argparse\.Namespace|types\.SimpleNamespace|pathlib\.\w*Path|re\._compile"
)


def refuse_checkpoints_code(files: Collection[Path], copy: ScratchCopy, code: OwnCode) -> None:
    """Once the script has opened one of these files, let pickles hold only data and its classes."""
    names, is_opened = {file.name for file in files}, False
    originals = {file.resolve() for file in files}

    def watch(event: str, arguments: tuple[Any, ...]) -> None:
        nonlocal is_opened
        if event == "pickle.find_class" and is_opened and not _is_harmless(code, *arguments):
            raise pickle.UnpicklingError(f"{'.'.join(arguments)} in a checkpoint is never run")
        if event == "open" and not (is_opened or copy.thread.is_busy):
            with suppress(TypeError, ValueError):  # an open file, or no path at all
                path = Path(copy.as_original(os.path.abspath(os.fsdecode(arguments[0]))))  # noqa: PTH100
                is_opened = path.name in names or path.resolve() in originals

    sys.addaudithook(watch)


def _is_harmless(code: OwnCode, module: str, name: str) -> bool:
    found = getattr(sys.modules.get(module), "__dict__", {}).get(name)
    if isinstance(found, type):
        is_layer = issubclass(found, nn.Module) and module.startswith("torch.nn.modules.")
        if is_layer or code.defines(found):
            return True
    return bool(DATA.fullmatch(f"{module}.{name}"))
