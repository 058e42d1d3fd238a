"""See every module that the script builds, calls or trains, and tell which fit the checkpoint."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import wraps
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as hooks

from hf_gpt2_port.live.loading import Fit, compare
from hf_gpt2_port.live.script.own_code import OwnCode, stack
from hf_gpt2_port.model.tensors import Tensors


@dataclass(frozen=True)
class Site:
    """A line of the user's that was running."""

    file: str
    line: int
    function: str

    def __str__(self) -> str:
        return f"{self.file}, line {self.line}"


@dataclass(frozen=True)
class ModuleCall:
    """One call of a module."""

    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    is_outermost: bool


def sites(code: OwnCode) -> list[Site]:
    """List the user's lines that are running, the innermost first."""
    return [Site(f.f_code.co_filename, f.f_lineno, f.f_code.co_name) for f in code.frames()]


class Modules:
    """The script's modules. They are kept by identity, since a class may define equality."""

    def __init__(self, stored: Tensors, code: OwnCode) -> None:
        self._stored, self._code = stored, code
        self._built: dict[int, tuple[nn.Module, list[Site]]] = {}
        self._parents: dict[int, dict[int, nn.Module]] = {}
        self._optimised: dict[int, object] = {}
        self._fits: dict[int, tuple[nn.Module, Fit]] = {}
        self.depth, self._is_watching = 0, True

    def watch(
        self,
        on_call: Callable[[ModuleCall], None],
        on_backward: Callable[[], None],
        on_new_weights: Callable[[], None],
    ) -> None:
        """Start watching. The first two need not return."""
        self._watch_building(on_new_weights)
        call, backward = nn.Module.__call__, torch.autograd.backward
        add_group = torch.optim.Optimizer.add_param_group

        def calling(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if not self._is_watching:
                return call(module, *args, **kwargs)
            if not self.depth:
                self._code.keep_variables()
            on_call(ModuleCall(module, args, kwargs, is_outermost=not self.depth))
            self.depth += 1
            try:
                return call(module, *args, **kwargs)
            finally:
                self.depth -= 1

        @wraps(backward)
        def going_backward(*args: Any, **kwargs: Any) -> None:
            backward(*args, **kwargs)
            if self._is_watching:
                on_backward()

        @wraps(add_group)
        def optimising(optimizer: torch.optim.Optimizer, param_group: dict[str, Any]) -> None:
            add_group(optimizer, param_group)
            self._optimised |= {id(each): each for each in optimizer.param_groups[-1]["params"]}

        # torch's own hook for every module is not given the keyword arguments.
        nn.Module.__call__ = calling  # type: ignore[method-assign]
        torch.autograd.backward = going_backward
        torch.optim.Optimizer.add_param_group = optimising  # type: ignore[method-assign, assignment]

    @contextmanager
    def looking_away(self) -> Iterator[None]:
        """Ignore what happens meanwhile, which is our own doing."""
        was_watching, self._is_watching = self._is_watching, False
        try:
            yield
        finally:
            self._is_watching = was_watching

    def fit(self, module: nn.Module) -> Fit:
        """Compare a module's tensors with the checkpoint's."""
        if id(module) not in self._fits:
            self._fits[id(module)] = module, compare(module, self._stored)
        return self._fits[id(module)][1]

    def fitting_around(self, module: nn.Module) -> list[nn.Module]:
        """List the fitting modules that a called one is, or is a part of, the likeliest first."""
        above = [module]
        for each in above:
            parents = self._parents.get(id(each), {}).values()
            above += [parent for parent in parents if not any(parent is a for a in above)]
        found = [m for m in (module, *reversed(above[1:])) if self.fit(m).holds_model]
        found += self.fitting_within(module)[1:] if found and found[0] is module else []
        # A script may call `model.forward(ids)`, which only shows on the stack.
        frames = (frame for frame in stack() if found and frame.f_code.co_name == "forward")
        running = {id(frame.f_locals.get("self")) for frame in frames}
        return sorted(found, key=lambda m: (not self.fit(m).is_exact, id(m) not in running))

    def fitting_within(self, module: nn.Module) -> list[nn.Module]:
        """List the fitting modules that one is or holds, the outermost first."""
        return [part for part in module.modules() if self.fit(part).holds_model]

    def outermost(self) -> list[nn.Module]:
        """List the modules with weights that were built and are part of no other, oldest first."""
        built = (module for module, _ in self._built.values() if id(module) not in self._parents)
        return [module for module in built if next(module.parameters(), None) is not None]

    def built_at(self, module: nn.Module) -> list[Site]:
        """List the lines that were running as a module was built, apart from constructors."""
        _, running = self._built.get(id(module), (module, []))
        return [site for site in running if site.function != "__init__"]

    def is_trained(self, module: nn.Module) -> bool:
        """Tell whether a module's weights are in an optimizer, or have a gradient."""
        return any(id(p) in self._optimised or p.grad is not None for p in module.parameters())

    def _watch_building(self, on_new_weights: Callable[[], None]) -> None:
        build = nn.Module.__init__

        @wraps(build)
        def building(module: nn.Module, *args: Any, **kwargs: Any) -> None:
            build(module, *args, **kwargs)
            if self._is_watching:
                self._built[id(module)] = module, sites(self._code)
                self._code.keep_variables()

        def add_part(parent: nn.Module, name: str, part: nn.Module | None) -> None:
            self._parents.setdefault(id(part), {})[id(parent)] = parent
            self._fits.clear()

        def add_weight(*details: object) -> None:
            self._fits.clear()
            on_new_weights()

        nn.Module.__init__ = building  # type: ignore[method-assign, assignment]
        hooks.register_module_module_registration_hook(add_part)
        hooks.register_module_parameter_registration_hook(add_weight)
