"""Let a script that was written for a GPU run on the CPU."""

from collections.abc import Callable
from functools import wraps
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from hf_gpt2_port.live.precision import OnCpu
from hf_gpt2_port.live.script.journal import Journal
from hf_gpt2_port.live.script.own_code import OwnCode
from hf_gpt2_port.model.reference import CPU

MEMORY = 16 * 2**30
# What the script's own calls of torch.cuda return. Libraries still learn that there is no GPU.
ANSWERS = {
    **dict.fromkeys(("set_device", "synchronize", "empty_cache", "reset_peak_memory_stats"), None),
    **dict.fromkeys(("memory_allocated", "max_memory_allocated", "current_device"), 0),
    **dict.fromkeys(("memory_reserved", "max_memory_reserved"), 0),
    "get_device_name": "CPU",
    "get_device_capability": (8, 0),
    "get_device_properties": SimpleNamespace(name="CPU", total_memory=MEMORY, major=8, minor=0),
    "mem_get_info": (MEMORY, MEMORY),
    "is_bf16_supported": True,
}


class WithoutGpu(OnCpu):
    """Also ignores the pinning of memory, which needs a GPU."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is Tensor.pin_memory:
            return args[0]
        if func is torch.device and args and isinstance(args[0], int):  # a GPU, by its number
            return CPU
        rest = {key: value for key, value in (kwargs or {}).items() if key != "pin_memory"}
        return super().__torch_function__(func, types, args, rest)


def pretend(device: str, code: OwnCode, journal: Journal) -> None:
    """Tell the script that it has this kind of device, and turn off what only makes it faster."""

    def note_question() -> None:
        journal.asked_for_device = True

    for name, value in ANSWERS.items():
        answer(code, torch.cuda, name, value)
    answer(code, torch.cuda, "is_available", device == "cuda", note_question)
    answer(code, torch.cuda, "device_count", int(device == "cuda"), note_question)
    answer(code, torch.backends.mps, "is_available", device == "mps", note_question)
    answer(code, torch, "set_default_device", None)
    load, move = torch.load, nn.Module.to

    def moved(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        places: list[Any] = [CPU if type(each) is int else each for each in args]
        return move(module, *places, **kwargs)

    @wraps(load)
    def load_on_cpu(f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
        return load(f, "cpu", *args, **kwargs)

    def uncompiled(model: Any = None, **options: Any) -> Any:
        return uncompiled if model is None else model

    torch.load, torch.compile = load_on_cpu, uncompiled
    nn.Module.to = moved  # type: ignore[method-assign, assignment]
    nn.Module.compile = lambda *args, **options: None  # type: ignore[method-assign]


def answer(
    code: OwnCode, owner: object, name: str, value: object, on_call: Callable[[], object] = tuple
) -> None:
    """Make a function return `value`, and do nothing else, when the user's own code calls it."""
    if real := getattr(owner, name, None):

        @wraps(real)
        def asked(*args: Any, **kwargs: Any) -> Any:
            if not code.is_calling():
                return real(*args, **kwargs)
            on_call()
            return value

        setattr(owner, name, asked)
