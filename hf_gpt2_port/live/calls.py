"""Call a module whose `forward` takes more than the ids."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from hf_gpt2_port.live.running import Call

Make = Callable[[Tensor], Any]  # an argument, from a batch of one sequence
TARGETS = r"targets?(_ids)?|labels?|y"
BY_NAME: dict[str, Make] = {
    r"pos(ition)?s?(_?(ids?|idx|indices))?": lambda ids: torch.arange(ids.shape[1])[None],
    r"attention_mask": torch.ones_like,
    TARGETS: torch.clone,
}


def with_required_arguments(module: nn.Module, ids: Tensor) -> Any:
    """Call a module with the positions, the attention mask or the targets that it insists on."""
    _, *others = inspect.signature(module.forward).parameters.values()
    extras = {
        each.name: make(ids)
        for each in others
        for pattern, make in BY_NAME.items()
        if each.default is each.empty and re.fullmatch(pattern, each.name)
    }
    return module(ids, **extras)


def with_targets(call: Callable[..., Any], module: nn.Module) -> Call:
    """Make a call pass the ids as the targets too, under the name that `forward` has for them."""
    names = inspect.signature(module.forward).parameters
    name = next((name for name in names if re.fullmatch(TARGETS, name)), "targets")
    return lambda module, ids: call(lambda given: module(given, **{name: given.clone()}), ids)


def ways_to_call(args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Call | None]:
    """List the calls to try on a module that a script has called with these arguments.

    None stands for the usual ones. If the script passes positions or a mask, only its way counts.
    """
    given: dict[Any, Any] = dict([*enumerate(args), *kwargs.items()])
    keys = sorted(filter(lambda key: _is_ids(given[key]), given), key=lambda k: k != "input_ids")
    if not keys or len(given) < 2:
        return [None]
    ids = given[keys[0]]
    others = {key: value for key, value in given.items() if key != keys[0]}
    squares = [v.shape[-1] for v in others.values() if _is_square(v) and v.shape != ids.shape]
    is_transposed = bool(squares) and squares[0] != ids.shape[1]
    batch = ids.T if is_transposed else ids
    structure = {
        key: make
        for key, value in others.items()
        if (make := _as_positions(value, batch) or _as_mask(value, batch))
    }
    makers = {key: _like(value, ids) for key, value in others.items()} | structure
    makers[keys[0]] = torch.clone

    def imitate(module: nn.Module, row: Tensor) -> Any:
        turned = row.T.contiguous() if is_transposed else row
        made = {key: make(row if key in structure else turned) for key, make in makers.items()}
        return module(*map(made.get, range(len(args))), **{key: made[key] for key in kwargs})

    return [imitate] if structure else [None, imitate]


def _is_ids(value: object) -> bool:
    return (
        isinstance(value, Tensor) and value.ndim == 2 and value.dtype in (torch.int32, torch.long)
    )


def _is_square(value: object) -> bool:
    return isinstance(value, Tensor) and value.ndim > 1 and value.shape[-1] == value.shape[-2] > 1


def _like(value: Any, ids: Tensor) -> Make:
    """Imitate a padding mask by one with no padding, and targets by the ids. Keep anything else."""
    if not isinstance(value, Tensor) or value.shape != ids.shape:
        return lambda row: value
    if not ((value == 0) | (value == 1)).all():
        return torch.clone
    usual = value.flatten().double().median().item()
    return lambda row: torch.full_like(row, usual, dtype=value.dtype)


def _as_positions(value: Any, batch: Tensor) -> Make | None:
    length = batch.shape[1]
    if not isinstance(value, Tensor) or value.is_floating_point() or value.ndim not in (1, 2):
        return None
    if length < 2 or value.shape[-1] != length or value.dtype == torch.bool:
        return None
    start = int(value.flatten()[0])
    # Targets can count up too, in made-up data, but then so do the ids.
    if not (value == torch.arange(start, start + length)).all() or (value == batch + 1).all():
        return None
    shape = (1,) * (value.ndim - 1) + (-1,)
    return lambda row: torch.arange(start, start + row.shape[1], dtype=value.dtype).view(shape)


def _as_mask(value: Any, batch: Tensor) -> Make | None:
    """Imitate a causal mask. Any other is passed as it is, for the tracer to judge or fail on."""
    length = batch.shape[1]
    if not _is_square(value) or value.shape[-1] != length:
        return None
    if value.shape == batch.shape and len(value.unique()) > 2:  # targets, in a square batch
        return None
    past = torch.ones(length, length, dtype=torch.bool).tril()
    for each in value.reshape(-1, length, length):
        seen, hidden = each[0, 0], each[0, -1]
        # With padding, the last row shows which tokens there are.
        if seen != hidden and torch.equal(each == seen, past & (each[-1] == seen)):
            return _causal(seen, hidden, value.ndim)
    return None if value.shape == batch.shape else lambda row: value


def _causal(seen: Tensor, hidden: Tensor, axes: int) -> Make:
    def make(row: Tensor) -> Tensor:
        past = torch.ones(row.shape[1], row.shape[1], dtype=torch.bool).tril()
        return torch.where(past, seen, hidden)[(None,) * (axes - 2)]

    return make
