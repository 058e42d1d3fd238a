"""Run a user's module, and leave it as it was."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn

from hf_gpt2_port.errors import UsageError
from hf_gpt2_port.live.blame import described, is_our_mistake
from hf_gpt2_port.live.precision import InPrecision, WithWideOperands
from hf_gpt2_port.plumbing import host

Call = Callable[[nn.Module, Tensor], Any]
PARALLEL = (nn.DataParallel, nn.parallel.DistributedDataParallel)


class RunError(UsageError):
    """The module raised an exception."""


@dataclass(frozen=True)
class Runner:
    """A module, and how to call it on a batch of one sequence."""

    module: nn.Module
    call: Call

    @cached_property
    def tensors(self) -> list[Tensor]:
        """The module's parameters and buffers, and the tensors that are plain attributes."""
        attributes = (value for part in self.module.modules() for value in vars(part).values())
        plain = (value for value in attributes if isinstance(value, Tensor))
        return [*self.module.parameters(), *self.module.buffers(), *plain]

    @property
    def sizes(self) -> set[int]:
        """The lengths of those tensors' axes, one of which is usually the context."""
        return {size for tensor in self.tensors for size in tensor.shape}

    @cached_property
    def storages(self) -> set[UntypedStorage]:
        """The memory of those tensors, which a run must not write to."""
        return {tensor.untyped_storage() for tensor in self.tensors}

    def run(self, ids: Tensor, mode: InPrecision | None = None) -> list[Tensor]:
        """Run the module in evaluation mode on a sequence or a batch, and list what it returns."""
        mode = mode or InPrecision(self.storages)
        try:
            with (
                host.patching,  # the compiler's stance is the whole process's
                self._left_as_it_was(),
                torch.no_grad(),
                torch.compiler.set_stance("force_eager"),
                WithWideOperands(mode.precision),
                mode,
            ):
                for part in self.module.modules():
                    if isinstance(part, PARALLEL):
                        vars(part)["forward"] = part.module
                self.module.eval()  # in here, since some merge their adapters when told so
                return list(_tensors_in(self.call(self.module, torch.atleast_2d(ids).clone())))
        except Exception as error:
            if mode.mistake or is_our_mistake(error):
                raise mode.mistake or error from None
            raise RunError(
                f"The module could not be run on {len(ids)} ids, in float64: {described(error)}.",
                "If its forward needs more than the ids, convert it in Python with "
                "call=lambda module, ids: module(ids, ...).",
            ) from error

    @contextmanager
    def _left_as_it_was(self) -> Iterator[None]:
        """Undo the change of mode, and whatever a forward pass has cached."""
        with ExitStack() as undo:
            for tensor in self.module.parameters():
                undo.callback(setattr, tensor, "data", tensor.data)
            for part in self.module.modules():
                undo.callback(setattr, part, "training", part.training)
                for held in (vars(part), *vars(part).values()):
                    if isinstance(held, dict | list | set | deque):
                        undo.callback(_refill, held, _contents(held))
            yield


def _contents(held: Any) -> Any:
    return dict(held) if isinstance(held, dict) else copy(held)


def _refill(held: Any, before: Any) -> None:
    def identities(values: Any) -> list[int]:
        return [*map(id, values), *map(id, values.values() if isinstance(values, dict) else ())]

    if identities(held) != identities(before):  # some subclasses refuse to be changed at all
        held.clear()
        (held.update if isinstance(held, dict | set) else held.extend)(before)


def _tensors_in(result: Any) -> Iterator[Tensor]:
    if isinstance(result, Tensor):
        yield result
    elif isinstance(result, Mapping | tuple | list):
        for part in result.values() if isinstance(result, Mapping) else result:
            yield from _tensors_in(part)
    else:  # such as a dataclass
        names = ["logits", *getattr(result, "__dict__", ())]
        yield from (t for name in names if isinstance(t := getattr(result, name, None), Tensor))
