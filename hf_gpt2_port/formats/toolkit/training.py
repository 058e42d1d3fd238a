"""The step and the losses that trainers record, with the weights or in a log beside them."""

import json
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from hf_gpt2_port.containers.pickles import fields
from hf_gpt2_port.formats.toolkit.source import Source
from hf_gpt2_port.model.tensors import LazyTensor
from hf_gpt2_port.model.training import Training
from hf_gpt2_port.plumbing import limits

STEPS = ("step", "iter_num", "global_step", "global_steps", "iteration", "num_updates")
OTHER_NUMBERS = re.compile(r"seen_tokens|epoch|([a-z]{1,12}_){0,2}loss")
NO_LOSS_YET = 1e9  # nanoGPT's first best_val_loss


def saved_training(source: Source) -> Training:
    """Return the numbers among the weights' entries, or in transformers' trainer_state.json."""
    return Training(training_numbers(_trainer_state(source) | source.state.beside))


def training_numbers(entries: Mapping[Any, Any]) -> dict[str, float]:
    """Pick the step, other counts and the losses. Names and values that are not plain stay out."""
    step = next((entries[key] for key in STEPS if key in entries), None)
    others = {key: value for key, value in entries.items() if OTHER_NUMBERS.fullmatch(str(key))}
    numbers = {key: _number(value) for key, value in {"step": step, **others}.items()}
    return {k: n for k, n in numbers.items() if 0 <= n < (NO_LOSS_YET if "loss" in k else 2**63)}


def log_text(path: Path | None) -> str:
    """Read a log, if there is a readable one. It may still grow, so it is no part of the source."""
    with suppress(OSError):
        if path and path.stat().st_size < limits.SIDE_FILE_BYTES:
            return path.read_text(encoding="utf-8-sig", errors="replace")
    return ""


def logged(text: str) -> dict[Any, Any]:
    """Parse a JSON object from a log. A damaged one has nothing to say."""
    with suppress(ValueError, RecursionError):
        return fields(json.loads(text))
    return {}


def _trainer_state(source: Source) -> dict[Any, Any]:
    """Return the step of a Trainer's checkpoint, and the losses that were logged at that step."""
    state = logged(log_text(source.beside("trainer_state.json")))
    step, history = state.get("global_step"), state.get("log_history")
    # With load_best_model_at_end, the run's final weights are an earlier step's than its state.
    if not any(f.name == f"checkpoint-{step}" for f in (*source.folders, *source.above)):
        return {}
    events = map(fields, history if isinstance(history, list) else ())
    found = (item for event in events if event.get("step") == step for item in event.items())
    return {"step": step, **dict(found)}


def _number(value: Any) -> float:
    if isinstance(value, LazyTensor) and not value.shape:
        value = value.load().item()
    return value if type(value) in (int, float) else math.nan
