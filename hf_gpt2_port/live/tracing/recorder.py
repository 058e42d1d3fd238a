"""Record, as a graph, each operation that follows from looking up the token ids."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from hf_gpt2_port.live.precision import (
    FUSED_ATTENTION,
    InPrecision,
    Operation,
    writes_values,
)
from hf_gpt2_port.live.running import Runner
from hf_gpt2_port.live.tracing.graph import Node

aten = torch.ops.aten
COMPARISONS = ("eq", "ne", "gt", "ge", "lt", "le")
TESTS_FOR_ZERO = ("logical_not", "logical_and", "logical_or", "sign", "nonzero", "count_nonzero")
# A tensor's shape, strides and offset in its storage.
Geometry = tuple[torch.Size, tuple[int, ...], int]


class Enough(BaseException):
    """Ends a forward pass early. No `except Exception` in the module catches it."""


@dataclass(frozen=True)
class Lookup:
    """Where the ids become vectors: the rows of `table` or, without one, one-hot vectors."""

    node: Node
    table: Tensor | None

    @property
    def rows(self) -> int:
        """The number of ids."""
        return self.node.shape[-1] if self.table is None else len(self.table)


class Recorder(InPrecision):
    """Records one forward pass, or the start of it, up to the node with the number `last`."""

    def __init__(self, runner: Runner, ids: Tensor, last: int | None = None) -> None:
        super().__init__(runner.storages)
        self.ids, self._runner, self._last = ids, runner, last
        self.nodes = [Node(0, "ids", "", torch.clone, ((), {}), ids)]
        self.lookups: list[Lookup] = []
        # Each tests ids as the module did, say for padding.
        self.comparisons: list[Callable[[Tensor], Tensor]] = []
        self.dropout_places: list[str] = []
        # The stored tensors that operations read, other than those that became nodes.
        self.read: set[UntypedStorage] = set()
        self._places = [""]
        self._calls: dict[str, Node] = {}
        # For a tensor, its node and how many of the writes to its storage that includes.
        self._known = WeakIdKeyDictionary()
        self._writes = WeakIdKeyDictionary()

    def record(self) -> list[tuple[Tensor, Node | Tensor]]:
        """Run the module, and return each of its outputs with the node that gave it."""
        try:
            with self._following_submodules():
                outputs = self._runner.run(self.ids, self)
        except Enough:
            return []
        return [(output, self._source(self._current_copy(output))) for output in outputs]

    def run(self, operation: Operation, args: Any, kwargs: dict[str, Any]) -> Any:
        """Compute one operation, and record it if it depends on the ids."""
        if operation is FUSED_ATTENTION:
            return self._attend_in_steps(*args, **kwargs)
        name = operation.overloadpacket.__name__
        if name.startswith(("bernoulli", "native_dropout")):
            self.dropout_places.append(self._places[-1])
        sources = tree_map_only(Tensor, self._source, (args, kwargs))
        reads_only_shapes = name.endswith("_like") or name.startswith("new_")
        if reads_only_shapes or not any(isinstance(x, Node) for x in tree_leaves(sources)):
            result = super().run(operation, args, kwargs)
            self._note_constant(operation, args, result)
            return result
        if writes_values(operation) and isinstance(sources[0][0], Tensor):
            sources = ((args[0].clone(), *sources[0][1:]), sources[1])  # as it is before the write
        result = super().run(operation, args, kwargs)
        self._add_results(operation, sources, result)
        return result

    def _attend_in_steps(
        self, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        with self:
            mixed, _ = aten._scaled_dot_product_attention_math(
                query, key, value, kwargs.pop("attn_mask", None), *args, enable_gqa=True, **kwargs
            )
            # With the strides of the fused result, on which a later view may rely.
            return torch.empty_like(query).copy_(mixed), query.new_zeros(query.shape[:-1])

    def _note_constant(self, operation: Operation, args: Any, result: Any) -> None:
        """Look at an operation on constants, which the ids are too until they are looked up."""
        name, tensors = operation.overloadpacket.__name__, _tensors(args)
        if not operation.is_view:
            self.read |= {t.untyped_storage() for t in tensors} & self._runner.storages
        if comparison := self._as_comparison(operation, args, result):
            self.comparisons.append(comparison)
        elif name == "_to_copy" and result.is_floating_point() and self._are_one_hot(args[0]):
            self._add_lookup(result, None)
        elif name in ("embedding", "index", "index_select") and result.is_floating_point():
            axis = {"embedding": 0, "index_select": args[1]}.get(name)
            if len(tensors) == 2 and tensors[0].ndim == 2 and self._are_ids(tensors[1]):
                self._add_lookup(
                    result, args[0].movedim(len(args[1]) - 1 if axis is None else axis, 0)
                )

    def _as_comparison(
        self, operation: Operation, args: Any, result: Any
    ) -> Callable[[Tensor], Tensor] | None:
        """Return the test that an operation makes of the ids, if it makes one."""
        name = operation.overloadpacket.__name__
        is_for_zero = name in TESTS_FOR_ZERO or (name == "_to_copy" and result.dtype == torch.bool)
        if not (is_for_zero or name in (*COMPARISONS, "isin")) or not self._are_ids(args[0]):
            return None
        if is_for_zero:
            return lambda ids: ids == 0
        if name == "isin":
            return lambda ids: torch.isin(ids, args[1])
        is_scalar = torch.as_tensor(args[1]).numel() == 1
        return (lambda ids: operation.overloadpacket(ids, float(args[1]))) if is_scalar else None

    def _are_ids(self, tensor: Any) -> bool:
        if not isinstance(tensor, Tensor):
            return False
        return not tensor.is_floating_point() and tensor.flatten().tolist() == self.ids.tolist()

    def _are_one_hot(self, tensor: Tensor) -> bool:
        fits = tensor.dtype == torch.long and tensor.shape[:-1].numel() == len(self.ids)
        return (
            fits
            and int(tensor.count_nonzero()) == len(self.ids)
            and self._are_ids(tensor.argmax(-1))
        )

    def _add_lookup(self, result: Tensor, table: Tensor | None) -> None:
        node = self._add("lookup", torch.clone, ((self.nodes[0],), {}), result)
        self.lookups.append(Lookup(node, table))
        self._bind(result, node)

    def _add_results(self, operation: Operation, sources: Any, result: Any) -> None:
        name, function = _functional(operation)
        if name == "copy":  # what was there before is of no account
            sources = ((sources[0][1], tuple(result.shape)), {})
        # The same call twice, as in attention(norm(x), norm(x), norm(x)), is one node.
        call = f"{operation}{tree_map_only((Node, Tensor), _identity, sources)}"
        for index, tensor in enumerate(_tensors(result)):
            if (key := f"{call}{index}") not in self._calls:
                one = function if tensor is result else partial(_one_result, function, index)
                self._calls[key] = self._add(name, one, sources, tensor)
            if writes_values(operation):
                writes = self._writes.setdefault(tensor.untyped_storage(), [])
                writes.append((self._calls[key], _geometry(tensor)))
            self._bind(tensor, self._calls[key])

    def _add(
        self, name: str, function: Callable[..., Tensor], sources: Any, result: Tensor
    ) -> Node:
        self.nodes.append(Node(len(self.nodes), name, self._places[-1], function, sources, result))
        if self.nodes[-1].number == self._last:
            raise Enough
        return self.nodes[-1]

    def _bind(self, tensor: Tensor, node: Node) -> None:
        self._known[tensor] = node, len(self._writes.get(tensor.untyped_storage(), ()))

    def _source(self, tensor: Tensor) -> Node | Tensor:
        """Return the node that gives what a tensor now holds, or the tensor if it is a constant."""
        source: Node | Tensor
        source, included = self._known.get(tensor, (tensor, 0))
        storage = tensor.untyped_storage()
        for written, geometry in self._writes.get(storage, [])[included:]:  # through another view
            size = storage.nbytes() // tensor.itemsize
            index = _overlap(size, geometry, _geometry(tensor))
            if (index >= 0).any():
                before = source.clone() if isinstance(source, Tensor) else source
                operands = (written, index, 0.0 if (index >= 0).all() else before)
                source = self._add("overwrite", _overwrite, (operands, {}), tensor)
        if isinstance(source, Node):
            self._bind(tensor, source)
        return source

    @contextmanager
    def _following_submodules(self) -> Iterator[None]:
        """Keep the name of the running submodule, for messages alone."""

        def leave(*_: Any) -> None:
            self._places.pop()

        with ExitStack() as hooks:
            for name, part in self._runner.module.named_modules():
                if not isinstance(part, torch.jit.ScriptModule):
                    enter = partial(lambda name, *_: self._places.append(name), name)
                    hooks.enter_context(part.register_forward_pre_hook(enter))
                    hooks.enter_context(part.register_forward_hook(leave))
            yield


def _functional(operation: Operation) -> tuple[str, Callable[..., Tensor]]:
    """Return an operation's name, and a function for it that neither writes nor minds strides."""
    name = operation.overloadpacket.__name__
    if operation._schema.is_mutable:
        name = name.removesuffix("_")
        return name, torch.broadcast_to if name == "copy" else getattr(aten, name)
    return name, torch.reshape if name in ("view", "_unsafe_view") else operation


def _one_result(function: Callable[..., Any], index: int, *args: Any, **kwargs: Any) -> Tensor:
    return _tensors(function(*args, **kwargs))[index]


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _identity(source: Node | Tensor) -> str:
    if isinstance(source, Node):
        return f"node {source.number}"
    return f"{source.data_ptr()} {_geometry(source)}"


def _geometry(tensor: Tensor) -> Geometry:
    return tensor.shape, tensor.stride(), int(tensor.storage_offset())


def _overlap(size: int, written: Geometry, read: Geometry) -> Tensor:
    """Give each entry of one view of a storage its flat index in another, or -1 if it has none."""
    index = torch.full((size,), -1)
    index.as_strided(*written).copy_(torch.arange(written[0].numel()).view(written[0]))
    return index.as_strided(*read)


def _overwrite(written: Tensor, index: Tensor, before: Tensor | float) -> Tensor:
    return torch.where(index >= 0, written.flatten()[index], before)
