"""peft's adapter_config.json: the scale of each layer, and the switches that we cannot fold."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from hf_gpt2_port.containers.pickles import fields
from hf_gpt2_port.errors import (
    MERGE_IT,
    CheckpointError,
    MissingSettingError,
    UsageError,
    some,
    unsupported,
)
from hf_gpt2_port.formats.toolkit.settings import as_number, malformed, shown, whole_number
from hf_gpt2_port.formats.toolkit.source import Source
from hf_gpt2_port.hf_folder.names import ADAPTER_CONFIG
from hf_gpt2_port.options import texts

# Read here, shown by the tensors, or with no effect on what the trained adapter computes.
KNOWN = re.compile(
    r"r|lora_alpha|use_rslora|(rank|alpha)_pattern|base_model_name_or_path|revision"
    r"|(target|exclude)_modules|modules_to_save|layers_(to_transform|pattern)|bias|fan_in_fan_out"
    r"|ensure_weight_tying|merge_weights|lora_dropout|inference_mode|auto_mapping"
    r"|peft_version|megatron_core|qalora_group_size|(eva|runtime)_config"
)
CHOICES: dict[str, tuple[Any, ...]] = {
    "peft_type": ("LORA",),
    "task_type": (None, "CAUSAL_LM", "SEQ_CLS", "FEATURE_EXTRACTION"),
    # The others, such as PiSSA, change the base model's weights before training.
    "init_lora_weights": (None, True, False, "gaussian", "eva", "orthogonal"),
}
# Switches that are known to change it. Of any other, that is only feared.
NOT_LORA = re.compile(r"use_\w+ra=|lora_bias=|layer_replication=|trainable_token|alora_")
WAIVE_IT = "Only if you know that a key changes nothing, pass --ignore-setting KEY for it."
OFF: tuple[Any, ...] = (None, False, [], {})
PREFIX = "base_model.model."
# A pattern is a regex from an untrusted file. With few repeats and groups, none can run for long.
LONGEST_PATTERN, MOST_REPEATS = 200, 4


@dataclass(frozen=True)
class PeftConfig:
    """The settings of a plain LoRA adapter."""

    where: object
    values: Mapping[str, Any]

    def scales(self, ranks: Mapping[str, int], given: float | None) -> dict[str, float]:
        """Return the factor on each layer's update, if its tensors have the recorded rank.

        Up to 0.13, peft looked up a layer's rank and its alpha under the same pattern. Where that
        matters and the version is not recorded, the `given` scale must tell.
        """
        version = str(self.values.get("peft_version") or "")
        eras = [bool(re.match(r"0\.(\d|1[0-3])\.", version))] if version else [False, True]
        fitting = [old for old in eras if not self._misfit(ranks, old)]
        if not fitting:
            raise CheckpointError(
                self._misfit(ranks, eras[0]), "Check that both come from the same training run."
            )
        ways = [{name: self._scale(name, r, old) for name, r in ranks.items()} for old in fitting]
        layer = next((name for name in ranks if ways[0][name] != ways[-1][name]), None)
        if layer is None:
            if given is not None and (others := set(ways[0].values()) - {given}):
                raise UsageError(
                    f"--lora-scale is {given:g}, but {self.where} records {min(others):g}. "
                    "Leave it out."
                )
            return ways[0]
        if chosen := [way for way in ways if math.isclose(way[layer], given or 0, rel_tol=1e-5)]:
            return chosen[0]
        raise MissingSettingError(
            f"{self.where} does not record its version of peft, and the versions read its "
            f"rank_pattern and alpha_pattern differently. If it was trained with 0.14 or later, "
            f"{layer} has the scale {ways[0][layer]:g}. With an earlier one, it has "
            f"{ways[1][layer]:g}.",
            "Pass the right one as --lora-scale. The other layers then follow the same version.",
        )

    def is_own_copy(self, key: str) -> bool:
        """Tell whether a tensor was trained as a copy, and so no longer shares a tied weight."""
        copied = self.values.get("modules_to_save")
        names = copied if isinstance(copied, list) else []
        return any(key.rpartition(".")[0].endswith(str(name)) for name in names)

    @property
    def adapts_every_block(self) -> bool:
        """Whether the layers are chosen by names that every block has."""
        targets = self.values.get("target_modules")
        is_plain = isinstance(targets, list) and not any(
            re.search(r"h\.\d|^\d", str(t)) for t in targets
        )
        limited = (self.values.get(key) for key in ("layers_to_transform", "exclude_modules"))
        return is_plain and all(value in (None, []) for value in limited)

    def _misfit(self, ranks: Mapping[str, int], is_old: bool) -> str:
        """Describe the first layer whose tensors have another rank than the recorded one."""
        for layer, rank in ranks.items():
            recorded = whole_number(self.where, "r", self._for(layer, "rank_pattern", "r", is_old))
            if recorded != rank:
                return (
                    f"{self.where} gives {layer} the rank {recorded}, but its tensors have {rank}."
                )
        return ""

    def _scale(self, layer: str, rank: int, is_old: bool) -> float:
        alpha = self._for(layer, "alpha_pattern", "lora_alpha", is_old)
        rooted = self.values.get("use_rslora")
        if not math.isfinite(as_number(alpha)):
            raise malformed(self.where, "lora_alpha", alpha, "a number")
        if rooted not in (None, True, False):
            raise malformed(self.where, "use_rslora", rooted, "true or false")
        return as_number(alpha) / (math.sqrt(rank) if rooted else rank)

    def _for(self, layer: str, setting: str, default: str, is_old: bool) -> Any:
        """Return a layer's value, from the first pattern that matches its name."""
        name = layer.partition(PREFIX)[2] or layer
        searched = ("rank_pattern", "alpha_pattern") if is_old else (setting,)
        start = r".*\." if is_old else r"(.*\.)?"
        keys = (
            pattern
            for each in searched
            for pattern in fields(self.values.get(each))
            if re.match(rf"{start}({self._checked(each, pattern)})$", name)
        )
        return fields(self.values.get(setting)).get(next(keys, name), self.values.get(default))

    def _checked(self, setting: str, pattern: str) -> str:
        is_short = len(pattern) <= LONGEST_PATTERN
        is_simple = is_short and len(re.findall(r"[*+?(]", pattern)) <= MOST_REPEATS
        with suppress(re.error):
            if is_simple and not re.search(r"\{|\)[*+]", pattern) and re.compile(f".({pattern})"):
                return pattern
        raise malformed(self.where, setting, pattern, "the end of a module's name")


def read_peft_config(source: Source) -> PeftConfig | None:
    """Read the config beside the weights, if there is one, and refuse any switch but LoRA's."""
    where, values = source.beside(ADAPTER_CONFIG), source.json(ADAPTER_CONFIG)
    if where is None:
        return None
    if "peft_type" not in values:
        raise unsupported(where, "not peft's, but for another kind of adapter", MERGE_IT)
    if other := [key for key, choices in CHOICES.items() if values.get(key) not in choices]:
        raise unsupported(
            where, f"for an adapter with {other[0]}={shown(values[other[0]])}", MERGE_IT
        )
    passing = {*CHOICES, *texts(source.options.get("ignore_setting"))}
    switches = [
        f"{key}={shown(value)}"
        for key, value in values.items()
        if not (key in passing or KNOWN.fullmatch(key) or value in OFF)
    ]
    if switches:
        advice = MERGE_IT if any(map(NOT_LORA.match, switches)) else f"{MERGE_IT} {WAIVE_IT}"
        raise unsupported(where, f"for an adapter with {some(switches)}", advice)
    return PeftConfig(where, values)
