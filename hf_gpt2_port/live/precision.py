"""Make any torch code compute in one precision on the CPU, without changing or copying its weights.

That is float64 unless said otherwise. In float32, rounding is as large as the difference between
two GELU forms, or as the effect of a changed attention scale on a barely trained model.
"""

import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map, tree_map_only

from hf_gpt2_port.live.blame import is_our_mistake
from hf_gpt2_port.model.reference import CPU, project
from hf_gpt2_port.model.tensors import LazyTensor
from hf_gpt2_port.plumbing.products import product

aten = torch.ops.aten
FUSED_ATTENTION = aten._scaled_dot_product_flash_attention_for_cpu.default
PROJECTIONS = (aten.mm.default, aten.addmm.default)
LOOKUPS = (aten.embedding.default, aten.index.Tensor, aten.index_select.default)
LARGE_MATRIX = 2**18
Operation = Any  # one of torch.ops.aten
_seeds = itertools.count()


def widened(value: Any, precision: torch.dtype = torch.float64) -> Any:
    """Return a tensor, dtype or device as it would be in this precision on the CPU."""
    if isinstance(value, Tensor):
        return value.to(CPU, widened(value.dtype, precision))
    if isinstance(value, torch.dtype) and (value.is_floating_point or value.is_complex):
        return precision.to_complex() if value.is_complex else precision
    return CPU if isinstance(value, torch.device) else value


def times_stored(rows: Tensor, matrix: Tensor) -> Tensor:
    """Multiply by a matrix in the precision of `rows`, with no wide copy of the whole of it."""
    if matrix.dtype == rows.dtype:
        return product(rows, matrix.cpu())
    return project(rows, LazyTensor.of(matrix.T))


def call_widened(
    operation: Operation,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    precision: torch.dtype = torch.float64,
) -> Any:
    """Compute an operation on its operands as they would be in this precision."""
    widen = partial(widened, precision=precision)
    if operation in PROJECTIONS and not kwargs and args[-1].numel() >= LARGE_MATRIX:
        *bias, rows = map(widen, args[:-1])
        return sum(bias, times_stored(rows, args[-1]))
    args, kwargs = tree_map(widen, (args, kwargs))
    return operation(*args, **kwargs)


def writes_values(operation: Operation) -> bool:
    """Tell whether an operation writes into its first argument."""
    return bool(operation._schema.is_mutable) and torch.Tag.inplace_view not in operation.tags


def is_random(operation: Operation) -> bool:
    """Tell whether an operation draws random numbers."""
    # With dropout, attention on the CPU is never fused.
    return torch.Tag.nondeterministic_seeded in operation.tags and operation is not FUSED_ATTENTION


class OnCpu(TorchFunctionMode):
    """Ignores requests for another device, which this machine may not have.

    While any function mode is on, torch's transformer layers also keep off their fast path, which
    reads some masks differently from training.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        if func is Tensor.cuda:
            return args[0]
        if func is Tensor.to and len(args) > 1 and isinstance(args[1], str | int | torch.device):
            args = (args[0], CPU, *args[2:])
        if kwargs.get("device") is not None:
            kwargs["device"] = CPU
        return passed_on(func, args, kwargs)


def passed_on(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Make the user's call. An error that comes from here is theirs, as blame.py knows."""
    return function(*args, **kwargs)


class WithWideOperands(OnCpu):
    """Also widens the stored operands whose dtype torch checks before `InPrecision` sees them."""

    def __init__(self, precision: torch.dtype) -> None:
        self._widened = partial(widened, precision=precision)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = {k: self._widened(v) if k == "attn_mask" else v for k, v in (kwargs or {}).items()}
        if func in (functional.scaled_dot_product_attention, functional.conv1d, torch.prelu):
            args = tuple(map(self._widened, args))
        return super().__torch_function__(func, types, args, kwargs)


class InPrecision(TorchDispatchMode):
    """Widens each operand as it is used. A write to a `protected` storage goes to a copy of it."""

    def __init__(
        self, protected: Collection[UntypedStorage], precision: torch.dtype = torch.float64
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._protected, self.precision = protected, precision
        self._widened = partial(widened, precision=precision)
        self._copies: dict[UntypedStorage, Tensor] = {}
        # It is kept, since an operator such as + replaces a TypeError with one of its own.
        self.mistake: Exception | None = None

    def __torch_dispatch__(
        self, func: Operation, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        try:
            return self._dispatch(func, args, kwargs or {})
        except Exception as error:
            self.mistake = self.mistake or (error if is_our_mistake(error) else None)
            raise

    def _dispatch(self, func: Operation, args: Any, kwargs: dict[str, Any]) -> Any:
        with self:  # under inference_mode, calls such as linear arrive whole
            parts = passed_on(func.decompose, args, kwargs)
        if parts is not NotImplemented:
            return parts
        if writes_values(func) and isinstance(args[0], Tensor):
            self._copy_before_writing(args[0])
        if self._copies:
            args, kwargs = tree_map_only(Tensor, self._current_copy, (args, kwargs))
        return self.run(func, args, kwargs)

    def run(self, operation: Operation, args: Any, kwargs: dict[str, Any]) -> Any:
        """Compute one operation."""
        if operation.is_view:  # so that a transposed weight is still the stored one
            return operation(*args, **kwargs)
        if operation in LOOKUPS:  # few of the rows are read
            # Not on a GPU, where a position past the table's end would break the user's process.
            return self._widened(operation(*tree_map_only(Tensor, Tensor.cpu, args)))
        if operation is aten.full.default and isinstance(args[1], float):
            kwargs = {"dtype": self.precision} | kwargs  # it may be given finfo(x.dtype).min
        compute = partial(call_widened, operation, args, kwargs, self.precision)
        if is_random(operation):  # other numbers each time, and none of the caller's
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(next(_seeds))
                return self._widened(compute())
        result = tree_map(self._widened, compute())
        return result.zero_() if "empty" in operation.name() else result

    def _copy_before_writing(self, target: Tensor) -> None:
        storage = target.untyped_storage()
        is_wide = target.is_cpu and target.dtype == self._widened(target.dtype)
        if storage not in self._copies and (storage in self._protected or not is_wide):
            whole = target.detach().as_strided((storage.nbytes() // target.itemsize,), (1,), 0)
            self._copies[storage] = whole.to(CPU, self._widened(target.dtype), copy=True)

    def _current_copy(self, tensor: Tensor) -> Tensor:
        copy = self._copies.get(tensor.untyped_storage())
        if copy is None:
            return tensor
        return copy.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
