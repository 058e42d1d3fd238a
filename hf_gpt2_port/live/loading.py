"""Compare a module's tensors with a checkpoint's, and load them into it, strictly."""

import re
import shlex
from collections.abc import Iterable
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from hf_gpt2_port.containers.state_dicts import WRAPPERS
from hf_gpt2_port.errors import CheckpointError, UsageError, grouped
from hf_gpt2_port.live.blame import described
from hf_gpt2_port.model.tensors import Tensors

BUILD_IT = "Build the model in --model with the class and the sizes that it was trained with."
MOST_TO_DROP, MOST_SHOWN = 3, 4


@dataclass(frozen=True)
class Fit:
    """How a module's tensors correspond to those of a checkpoint."""

    names: dict[str, str]  # for each of the module's keys that has one, its name in the checkpoint
    prefix: str  # what a training wrapper, such as Lightning's, has put before those names
    missing: list[str]
    unexpected: list[str]
    other_shapes: list[str]

    @property
    def names_in_common(self) -> int:
        """The number of the module's tensors that the checkpoint has, in any shape."""
        return len(self.names)

    @property
    def is_exact(self) -> bool:
        """Whether the two have the same tensors."""
        return bool(self.names) and not (self.missing or self.unexpected or self.other_shapes)

    @property
    def holds_model(self) -> bool:
        """Whether they have the same tensors, apart from a few that are a wrapper's own."""
        is_few = 4 * len(self.unexpected) < len(self.names)
        is_beside = is_few and not any(name.startswith(self.prefix) for name in self.unexpected)
        return self.is_exact or (is_beside and not self.missing and not self.other_shapes)

    @property
    def differences(self) -> list[str]:
        """A line for each kind of difference."""
        kinds = {
            "Not in the checkpoint": self.missing,
            "Not in the model": self.unexpected,
            "Of another shape in the checkpoint": self.other_shapes,
        }
        return [f"{title}: {grouped(found, MOST_SHOWN)}" for title, found in kinds.items() if found]

    @property
    def advice(self) -> str | None:
        """The flag that leaves out a few stored tensors, if those are all that differ."""
        if self.holds_model:
            key = shlex.quote(self.prefix.rstrip("."))
            return f"If the rest only served in training, pass --weights {key} to leave it out."
        if self.missing or self.other_shapes or len(self.unexpected) > MOST_TO_DROP:
            return None
        rule = shlex.quote(f"^({'|'.join(map(re.escape, self.unexpected))})$=")
        return f"If those only served in training, pass --rename {rule} to leave them out."

    def error(self, origin: str) -> CheckpointError:
        """Make the error for a module that does not fit."""
        return _does_not_fit(origin, self.differences, self.advice or BUILD_IT)


def copied(module: nn.Module) -> nn.Module:
    """Return a copy to load weights into, so that the user's own module keeps its."""
    try:
        return deepcopy(module, {id(t): t.detach() for t in _results_kept_by(module)})
    except Exception as error:
        raise UsageError(
            f"The module in model= cannot be copied ({described(error)}).",
            "Load the weights into it yourself, and pass it as the source.",
        ) from error


def compare(module: nn.Module, stored: Tensors) -> Fit:
    """Match a module's tensors with the stored ones. Either side may have a prefix."""
    state = _state(module)
    keys = {WRAPPERS.sub("", key): key for key in state}
    theirs, ours = max(
        [("", ""), *((p, "") for p in _prefixes(stored, keys))]
        + [("", p) for p in _prefixes(keys, stored)],
        key=lambda pair: sum(pair[0] + name.removeprefix(pair[1]) in stored for name in keys),
    )
    wanted = {key: theirs + name.removeprefix(ours) for name, key in keys.items()}
    names = {key: name for key, name in wanted.items() if name in stored}
    tied = {id(state[key]): name for key, name in names.items()}  # safetensors stores one of a pair
    names |= {key: tied[id(t)] for key, t in state.items() if key not in names and id(t) in tied}
    used = set(names.values())
    shapes = [
        f"{key} {list(stored[name].shape)}, not {list(state[key].shape)}"
        for key, name in names.items()
        if stored[name].shape != tuple(state[key].shape)
    ]
    missing = [key for key in state if key not in names]
    return Fit(names, theirs, missing, [name for name in stored if name not in used], shapes)


def load_strictly(module: nn.Module, stored: Tensors, origin: str) -> None:
    """Give each of the module's tensors a stored one, and leave none of those over."""
    fit, state = compare(module, stored), _state(module)
    if not fit.is_exact:
        raise fit.error(origin)
    given = {key: stored[name].load() for key, name in fit.names.items()}
    tied = {id(state[key]): key for key in given}
    if apart := [k for k, t in given.items() if not _same(t, given[tied[id(state[k])]])]:
        raise _does_not_fit(origin, [f"Tied in the model alone: {grouped(apart)}"], BUILD_IT)
    try:
        if not _loads_by_its_own_method(module, given):
            nn.Module.load_state_dict(module, given)
    except Exception as error:
        raise UsageError(
            f"The model could not load {origin}: {described(error)}.", BUILD_IT
        ) from error
    for key, tensor in given.items():  # loading has cast them, and the output keeps their bits
        if tensor.dtype != state[key].dtype and tensor.is_floating_point():
            state[key].data = tensor.clone()


def _does_not_fit(origin: str, differences: list[str], advice: str) -> CheckpointError:
    headline = f"{origin} does not fit the model that --model builds."
    return CheckpointError("\n  ".join([headline, *differences]), advice)


def _loads_by_its_own_method(module: nn.Module, given: dict[str, Tensor]) -> bool:
    """Try a class's own load_state_dict. It may be meant for a path, or for another's weights."""
    if type(module).load_state_dict is not nn.Module.load_state_dict:
        with suppress(Exception):
            module.load_state_dict(dict(given))
            loaded = _state(module)
            return all(_same(loaded[key], t.to(loaded[key].dtype)) for key, t in given.items())
    return False


def _state(module: nn.Module) -> dict[str, Tensor]:
    """Return the tensors that a module saves: its parameters themselves, so that ties show."""
    try:
        state = module.state_dict(keep_vars=True)
    except Exception:  # a state_dict of its own, or a module that is still being built
        state = nn.Module.state_dict(module, keep_vars=True)
    tensors = {key: value for key, value in state.items() if isinstance(value, Tensor)}
    return {key: tensor for key, tensor in tensors.items() if not nn.parameter.is_lazy(tensor)}


def _prefixes(longer: Iterable[str], shorter: Iterable[str]) -> list[str]:
    """List what the `longer` names have before the first or the last of the `shorter` ones."""
    ends = [*shorter]
    ends = [f".{name}" for name in (*ends[:1], *ends[-1:])]
    found = (name.removesuffix(end) for name in longer for end in ends if name.endswith(end))
    return [f"{prefix}." for prefix in dict.fromkeys(found)]


def _results_kept_by(module: nn.Module) -> list[Tensor]:
    """List the results of a forward pass that a module has kept, which torch refuses to copy."""
    values = [value for part in module.modules() for value in vars(part).values()]
    values += [each for value in values if isinstance(value, dict) for each in value.values()]
    values += [each for value in values if isinstance(value, list | tuple) for each in value]
    return [value for value in values if isinstance(value, Tensor) and not value.is_leaf]


def _same(left: Tensor, right: Tensor) -> bool:
    return left is right or torch.equal(left, right)
