"""Recorded operations as a graph, and the replay of any stretch of it."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from hf_gpt2_port.live.precision import call_widened
from hf_gpt2_port.live.tracing.refusals import seen

MATRIX_PRODUCTS = ("mm", "bmm", "addmm", "baddbmm")
# Large enough that anything which clips is seen not to be linear.
LARGE = 1e6
# An input this large rounds away a bias or an epsilon. As a power of two, it changes no digit.
HUGE = 2.0**256
# Two ways of computing one value in float64 differ by less than this share of it.
ROUNDING = 1e-12


class Node:
    """One result of one operation that depends on the token ids. It holds no values."""

    def __init__(
        self,
        number: int,
        name: str,
        place: str,
        function: Callable[..., Tensor],
        arguments: tuple[Sequence[Any], Mapping[str, Any]],
        result: Tensor,
    ) -> None:
        self.number, self.name, self.place = number, name, place
        self.shape, self.dtype = tuple(result.shape), result.dtype
        self.operands, self._function = arguments[0], function
        self._leaves, self._structure = tree_flatten(arguments)
        self.parents = list(dict.fromkeys(x for x in self._leaves if isinstance(x, Node)))
        # The nearest node that every path from the ids to this one crosses.
        self.dominator = common_dominator(self.parents) if self.parents else None

    def __call__(self, values: Mapping["Node", Tensor]) -> Tensor:
        """Compute the operation on these values of its parents."""
        leaves = [values[x] if isinstance(x, Node) else x for x in self._leaves]
        result: Tensor = call_widened(self._function, *tree_unflatten(leaves, self._structure))
        return result

    @property
    def constants(self) -> list[Tensor]:
        """The operands that do not depend on the ids, such as weights, as they are stored."""
        return [leaf for leaf in self._leaves if isinstance(leaf, Tensor)]

    @property
    def is_product(self) -> bool:
        """Whether it multiplies two matrices that both depend on the ids, as attention does."""
        return self.name in MATRIX_PRODUCTS and all(isinstance(x, Node) for x in self.operands[-2:])

    @property
    def is_projection(self) -> bool:
        """Whether it multiplies by a matrix of weights."""
        return self.name in (*MATRIX_PRODUCTS, "convolution") and not self.is_product

    @cached_property
    def is_linear(self) -> bool:
        """Whether it is an affine map: one that takes a midpoint to the midpoint."""
        if any(node.dtype != torch.float64 for node in (self, *self.parents)):
            return False
        if self.is_projection:  # the test would cost three passes over the weights
            return True
        first, second = (
            {node: LARGE * noise(*node.shape, seed=2 * node.number + n) for node in self.parents}
            for n in (0, 1)
        )
        middle = self({node: (first[node] + second[node]) / 2 for node in self.parents})
        return torch.allclose(self(first) / 2 + self(second) / 2, middle, rtol=1e-9, atol=1e-6)

    @cached_property
    def factor(self) -> float | None:
        """The number that it multiplies by, if it does nothing else but move values about."""
        if len(self.parents) != 1 or self.is_projection or not self.is_linear:
            return None
        signs = noise(*self.parents[0].shape).sign()
        result = self({self.parents[0]: signs}).abs().unique()
        return self({self.parents[0]: signs.abs()}).max().item() if len(result) == 1 else None

    def dominators(self) -> Iterator["Node"]:
        """Yield this node and those that every path to it crosses, the nearest first."""
        node: Node | None = self
        while node:
            yield node
            node = node.dominator


def common_dominator(nodes: Iterable[Node]) -> Node:
    """Return the last node that every path to each of these crosses."""
    candidates = set(nodes)
    while len(candidates) > 1:
        latest = max(candidates, key=lambda node: node.number)
        candidates = candidates - {latest} | {latest.dominator or latest}
    return candidates.pop()


def between(sources: Collection[Node], targets: Iterable[Node]) -> list[Node]:
    """List, in their order, the operations that lead from `sources` to `targets`."""
    pending, found = list(targets), set[Node]()
    while pending:
        node = pending.pop()
        if node in found or node in sources:
            continue
        if not node.parents:
            raise seen("extra residual paths", max(found, key=lambda each: each.number).place)
        found.add(node)
        pending += node.parents
    return sorted(found, key=lambda node: node.number)


def replay(given: Mapping[Node, Tensor], targets: Sequence[Node]) -> list[Tensor]:
    """Compute `targets` as they would be if some earlier nodes had these values."""
    values = dict(given)
    for node in between(given, targets):
        values[node] = node(values)
    return [values[target] for target in targets]


@dataclass(frozen=True)
class Port:
    """A node, seen as a row of channels for each position."""

    node: Node
    axis: int | None  # that of the positions, or None if only the last one is left
    factor: float = 1.0  # the node holds the rows times this

    @staticmethod
    def at(node: Node, length: int) -> "Port":
        """Find the positions by their number, which no other axis has."""
        return Port(node, node.shape.index(length) if length in node.shape else None)

    @property
    def length(self) -> int:
        """The number of positions."""
        return 1 if self.axis is None else self.node.shape[self.axis]

    @property
    def width(self) -> int:
        """The number of channels."""
        return torch.Size(self.node.shape).numel() // self.length

    def rows(self, value: Tensor) -> Tensor:
        """Arrange a value of the node as rows."""
        rows = (value if self.axis is None else value.movedim(self.axis, 0)).reshape(-1, self.width)
        return rows if self.factor == 1 else rows / self.factor

    def value(self, rows: Tensor) -> Tensor:
        """Arrange rows as a value of the node."""
        rows = rows * self.factor
        if self.axis is None:
            return rows.reshape(self.node.shape)
        others = list(self.node.shape)
        return rows.reshape(others.pop(self.axis), *others).movedim(0, self.axis)


@dataclass(frozen=True)
class Stretch:
    """The operations between some ports, as a function from rows to rows."""

    sources: Sequence[Port]
    targets: Sequence[Port]
    silenced: Sequence[Port] = ()  # further sources, which are held at zero

    @property
    def length(self) -> int:
        """The number of positions that go in."""
        return self.sources[0].length

    @property
    def width(self) -> int:
        """The number of channels that go in."""
        return sum(port.width for port in self.sources)

    @cached_property
    def nodes(self) -> list[Node]:
        """Its operations, in order."""
        given = {port.node for port in (*self.sources, *self.silenced)}
        return between(given, (port.node for port in self.targets))

    def noise(self) -> Tensor:
        """Return a random input, with a row for each position."""
        return noise(self.length, self.width)

    def __call__(self, rows: Tensor) -> Tensor:
        """Return a row for each row. There may be any number, if positions do not interact."""
        count = len(rows)
        if self.targets[0].length < self.length:
            batches = rows[:, None].expand(-1, self.length, -1)
        else:
            filler = rows[:1].expand(-count % self.length, -1)
            batches = torch.cat([rows, filler]).view(-1, self.length, self.width)
        if len(batches) == 1:
            return self._one_pass(batches[0])[:count]
        results: Tensor = torch.vmap(self._one_pass)(batches)
        return results.flatten(0, 1)[:count]

    def _one_pass(self, rows: Tensor) -> Tensor:
        parts = rows.split([port.width for port in self.sources], 1)
        given = {port.node: rows.new_zeros(port.node.shape) for port in self.silenced}
        given |= {port.node: port.value(x) for port, x in zip(self.sources, parts, strict=True)}
        values = replay(given, [port.node for port in self.targets])
        return torch.cat([port.rows(x) for port, x in zip(self.targets, values, strict=True)], 1)


def noise(*shape: int, seed: int = 0) -> Tensor:
    """Return normal random numbers, without drawing on the caller's."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, dtype=torch.float64, generator=generator)


def close(found: Tensor, expected: Tensor, tolerance: float = 1e-9) -> bool:
    """Tell whether two tensors differ by at most this share of the largest expected value."""
    return bool((found - expected).abs().max() <= tolerance * expected.abs().max())
