"""The values of recorded settings: checked against the tensors, then applied."""

import math
import re
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

from hf_gpt2_port.containers.contents import Opaque
from hf_gpt2_port.errors import RUN_IT, CheckpointError
from hf_gpt2_port.model.activations import ACTIVATIONS, activation_called, canonical
from hf_gpt2_port.model.checkpoint import Draft
from hf_gpt2_port.options import ReadOptions, texts

HEAD_COUNT_NAMES = ("n_head", "n_heads", "num_heads", "num_attention_heads")


def apply_recorded(draft: Draft, where: object, values: Mapping[Any, Any], **keys: str) -> Draft:
    """Apply `values`, given the trainer's key for each field of Sizes or Settings in `keys`."""
    sizes = asdict(draft.sizes)
    for name, key in keys.items():
        value = values.get(key)
        if value is None:
            continue
        if name in sizes:
            require_size(draft, where, key, value, sizes[name])
        elif name == "n_head":
            if count := whole_number(where, key, value):
                draft = with_head_count(draft, count, f"{where} says {key}={count}")
        elif name == "activation_function":
            draft = with_activation(draft, where, value)
        elif name.startswith("scale_"):
            if not (isinstance(value, int | float) and value in (0, 1)):
                raise malformed(where, key, value, "true or false")
            draft = draft.with_settings(**{name: bool(value)})
        else:
            draft = draft.with_settings(**{name: _fraction(where, key, value)})
    return draft


def require_size(draft: Draft, where: object, key: str, value: Any, actual: int) -> None:
    """Refuse a recorded size that is not the one that the tensors have."""
    # Zero is a placeholder: OpenAI's code has n_vocab=0 as its default.
    if value is not None and whole_number(where, key, value) not in (0, actual):
        raise CheckpointError(
            f"{where} says {key}={value}, but the tensors in {draft.origin} have {actual}. "
            f"Check that both come from the same training run. If they do, and only {key} is out "
            f"of date, pass --ignore-setting {key}."
        )


def with_head_count(draft: Draft, count: int, claim: str) -> Draft:
    """Set the head count that `claim` describes, unless the width or a record disagrees."""
    width, known = draft.sizes.n_embd, draft.n_head
    if known not in (None, count):
        raise CheckpointError(
            f"{claim}, but {draft.origin} is recorded as having {known} heads. "
            "Leave out, or correct, the one that is wrong."
        )
    if width % count:
        raise CheckpointError(
            f"{claim}, which does not divide the width of {draft.origin}, {width}. "
            "Check the number against the training run."
        )
    return replace(draft, n_head=count)


def with_activation(draft: Draft, where: object, name: object) -> Draft:
    """Set the activation, and close the question of it."""
    if not isinstance(name, str) or canonical(name) not in ACTIVATIONS:
        raise CheckpointError(
            f"{where} has the activation {shown(name)}, which cannot be verified here. "
            f"The supported ones are {', '.join(ACTIVATIONS)}."
        )
    draft = draft.with_settings(activation_function=name).answered("--activation")
    return replace(draft, is_activation_assumed=False)


def asking_for_activation(draft: Draft, reason: str) -> Draft:
    """Open the question of the activation, which `reason` says that the source leaves open."""
    return replace(draft, is_activation_assumed=True).asking(
        "--activation",
        f"{reason} {RUN_IT}\n  Or pass --activation with the one in its code: gelu_new (the tanh "
        "GELU), gelu (the erf GELU of nn.GELU()), relu, relu2, silu, quick_gelu, ...",
    )


def asking_unless_ignored(
    draft: Draft, options: ReadOptions, key: str, finding: str, usual: str
) -> Draft:
    """Ask about a setting that is not recorded. --ignore-setting is the word that it is `usual`."""
    if key in texts(options.get("ignore_setting")):
        return draft.noting("assumptions", f"by --ignore-setting, {usual}")
    question = f"{finding} {RUN_IT}\n  Only if you know that {usual}, pass --ignore-setting {key}."
    return draft.asking("--ignore-setting", question)


def named_activation(value: object) -> str | None:
    """Return our name for an activation that is recorded as a word, a class or a function."""
    return activation_called(value.name.rpartition(".")[2] if isinstance(value, Opaque) else value)


def whole_number(where: object, key: str, value: Any) -> int:
    """Return a recorded value as a whole number, or refuse it."""
    if not re.fullmatch(r"\s*[0-9]{1,18}(\.0*)?\s*", shown(value)):
        raise malformed(where, key, value, "a whole number")
    return int(float(value))


def as_number(value: Any) -> float:
    """Return a recorded value as a number, even if it is in quotes. NaN if it is none."""
    try:
        return float(shown(value))
    except ValueError:
        return math.nan


def _fraction(where: object, key: str, value: Any) -> float:
    number = as_number(value)
    if not 0 <= number <= 1:
        raise malformed(where, key, value, "a number from 0 to 1")
    return number


def shown(value: object) -> str:
    """Describe an untrusted value in a few words."""
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], str):
        return f"[{value[0][:80]}]"
    if isinstance(value, Opaque):
        return value.name[:80]
    is_plain = isinstance(value, str | int | float | None)
    return str(value)[:80] if is_plain else f"a {type(value).__name__}"


def malformed(where: object, key: str, value: object, wanted: str) -> CheckpointError:
    """Make the error for a recorded value of the wrong kind."""
    return CheckpointError(f"In {where}, {key} is {shown(value)!r}. Correct it to {wanted}.")
