"""A model in memory, spread over devices by accelerate."""

from typing import Any

import torch
from accelerate import dispatch_model, infer_auto_device_map
from accelerate.utils import get_balanced_memory

from hf_gpt2_port.errors import UsageError, first_line
from hf_gpt2_port.hf_folder.stock_model import Model

STRATEGIES = ("auto", "balanced", "balanced_low_0", "sequential")
WHOLE = ["GPT2Block"]  # a residual connection cannot span devices


def placed(model: Model, device_map: str | int | torch.device | dict[str, Any]) -> Model:
    """Place a model by a strategy, on one device, or by a dict from its modules to devices."""
    try:
        if device_map in STRATEGIES:
            device_map = _planned(model, str(device_map))
        places = device_map if isinstance(device_map, dict) else {"": device_map}
        if "disk" in places.values():
            raise UsageError(
                "device_map= puts part of the model on the disk, which needs a folder. Convert "
                "it, and pass that to from_pretrained with offload_folder=."
            )
        dispatch_model(model, places)
    except UsageError:
        raise
    except (ValueError, TypeError, RuntimeError, AssertionError) as error:
        cause = first_line(error, 200)
        raise UsageError(f"device_map= cannot be used ({cause}). Try 'auto' or 'cpu'.") from error
    return model


def _planned(model: Model, strategy: str) -> dict[str, Any]:
    memory = None
    if strategy != "sequential":
        is_low = strategy == "balanced_low_0"
        memory = get_balanced_memory(model, no_split_module_classes=WHOLE, low_zero=is_low)
    return dict(infer_auto_device_map(model, memory, no_split_module_classes=WHOLE))
