"""Account for settings as for tensors: each is honoured, is harmless, or is asked about."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from hf_gpt2_port.errors import RUN_IT, not_gpt2, some
from hf_gpt2_port.formats.toolkit.arithmetic import ACTIVATION, EPSILON, changes_arithmetic, words
from hf_gpt2_port.formats.toolkit.settings import (
    apply_recorded,
    asking_for_activation,
    named_activation,
    shown,
    with_activation,
    with_head_count,
)
from hf_gpt2_port.live.script.names import is_head_count
from hf_gpt2_port.model.checkpoint import Checkpoint, Draft

SIZES = ("vocab_size", "n_positions", "n_embd", "n_layer", "n_head")
WIDTH = re.compile(r"n_embe?d|d_model|hidden_size|emb(ed(ding)?)?_(dim|size)")
DEPTH = re.compile(r"(n|num)_(hidden_)?layers?")


@dataclass(frozen=True)
class Schema:
    """What the keys mean in one of a trainer's collections of settings."""

    # For each field of Sizes or Settings that it records, the trainer's key.
    honoured: Mapping[str, str] = field(default_factory=dict)
    # A regex for the keys that cannot change what the weights compute.
    harmless: str = ""
    # Keys that do change it, with the value at which the model is stock GPT-2.
    fixed: Mapping[str, Any] = field(default_factory=dict)
    # Any other key stops the conversion in the model's own settings. In those of its training,
    # only a key whose name speaks of the arithmetic does.
    is_training: bool = False

    def sizes_in(self, values: Mapping[Any, Any]) -> int:
        """Count the model's sizes that `values` has under this trainer's keys."""
        return sum(self.honoured[name] in values for name in SIZES if name in self.honoured)

    def values_of(self, checkpoint: Checkpoint) -> dict[str, Any]:
        """Return a model's sizes and settings under this trainer's keys, for an export."""
        architecture = checkpoint.architecture
        return {key: architecture[name] for name, key in self.honoured.items()}

    def knows(self, key: object) -> bool:
        """Tell whether the key is declared in any way."""
        is_harmless = self.harmless and re.fullmatch(self.harmless, str(key))
        return key in self.honoured.values() or key in self.fixed or bool(is_harmless)


TRAINING = Schema(is_training=True)


@dataclass(frozen=True)
class Record:
    """A collection of settings that a source has."""

    where: object
    values: Mapping[Any, Any]
    schema: Schema
    # Where the trainer would use another value than the recorded one, such as a default.
    effective: Mapping[str, Any] = field(default_factory=dict)

    def undeclared(self) -> Iterator[tuple[str, Any]]:
        """Yield the settings that the schema says nothing of."""
        return ((str(k), v) for k, v in self.values.items() if not self.schema.knows(k))


def require_stock(records: Sequence[Record], ignored: Collection[str]) -> None:
    """Refuse a setting that is known to change the arithmetic."""
    for record in records:
        for key, stock in record.schema.fixed.items():
            value = record.values.get(key)
            if value is not None and value != stock and key not in ignored:
                raise not_gpt2(record.where, f"{key}={shown(value)}")


def honour(draft: Draft, record: Record, ignored: Collection[str] = ()) -> Draft:
    """Apply the declared settings, and an activation or epsilon that a fork added to its own.

    A size that is `ignored` is not compared with the tensors.
    """
    values, sizes = {**record.values, **record.effective}, asdict(draft.sizes)
    keys = {n: k for n, k in record.schema.honoured.items() if not (n in sizes and k in ignored)}
    draft = apply_recorded(draft, record.where, values, **keys)
    for key, value in () if record.schema.is_training else record.undeclared():
        if EPSILON.fullmatch(words(key)):
            draft = apply_recorded(draft, record.where, values, layer_norm_epsilon=key)
        elif ACTIVATION.fullmatch(words(key)):
            draft = _with_forks_activation(draft, record.where, key, value)
    return draft


def with_head_count_of_training(
    draft: Draft, records: Sequence[Record], ignored: Collection[str]
) -> Draft:
    """Take the head count from the settings of training, if nothing else gives it and they agree.

    Settings with another width or depth than the tensors' are stale, or are another model's.
    """
    sizes, claims = draft.sizes, dict[int, str]()
    for record in () if draft.n_head else records:
        numbers = {key: n for key, n in record.undeclared() if type(n) is int and n > 0}
        widths, depths = ({n for k, n in numbers.items() if p.fullmatch(k)} for p in (WIDTH, DEPTH))
        if widths <= {sizes.n_embd} and depths <= {sizes.n_layer}:
            named = ((k, n) for k, n in numbers.items() if is_head_count(k) and k not in ignored)
            claims |= {n: f"{record.where} says {key}={n}" for key, n in named}
    return with_head_count(draft, *claims.popitem()) if len(claims) == 1 else draft


def asking_about_the_rest(
    draft: Draft, records: Sequence[Record], ignored: Collection[str]
) -> Draft:
    """Open a question about each setting that is neither honoured nor known to be harmless."""
    unexplained: dict[str, tuple[object, Any]] = {}
    for record in records:
        for key, value in record.undeclared():
            if record.schema.is_training:
                is_open = changes_arithmetic(key, value, draft)
            else:
                is_open = not (EPSILON.fullmatch(words(key)) or ACTIVATION.fullmatch(words(key)))
            if is_open:
                unexplained.setdefault(key, (record.where, value))
    if waived := [key for key in ignored if any(key in record.values for record in records)]:
        note = f"by --ignore-setting, these do not change the arithmetic: {some(waived, 24)}"
        draft = draft.noting("assumptions", note)
    places: dict[object, list[str]] = {}
    for key, (where, value) in unexplained.items():
        if key not in ignored:
            places.setdefault(where, []).append(f"{key}={shown(value)}")
    if not places:
        return draft
    lines = [
        f"{draft.origin} has settings that {draft.format} does not, so its code was "
        f"changed, and it may compute something else from the same tensors. {RUN_IT}",
        *(f"In {where}: {some(found, 24)}" for where, found in places.items()),
        "Only if you know that a key changed nothing, pass --ignore-setting KEY for it.",
    ]
    if any(ACTIVATION.fullmatch(words(key)) for key in unexplained.keys() - set(ignored)):
        lines.append("If a key names the model's activation, pass that as --activation.")
    return draft.asking("--ignore-setting", "\n  ".join(lines))


def _with_forks_activation(draft: Draft, where: object, key: str, value: Any) -> Draft:
    name = named_activation(value)
    # Only under transformers' key does "gelu" name a form. Elsewhere it may mean the trainer's.
    if key != "activation_function" and shown(value).lower().rpartition(".")[2] == "gelu":
        if draft.settings.activation_function == name:
            return draft
        name = None
    if name is None:
        reason = f"In {where}, {key}={shown(value)} does not tell which function it is."
        return asking_for_activation(draft, reason)
    return with_activation(draft, where, name)
