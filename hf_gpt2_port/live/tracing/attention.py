"""Find attention as pairs of products, and read its mask and scale from chosen scores."""

import math
from dataclasses import dataclass
from itertools import takewhile

import torch
from torch import Tensor

from hf_gpt2_port.live.tracing.graph import (
    Node,
    Port,
    Stretch,
    close,
    common_dominator,
    noise,
    replay,
)
from hf_gpt2_port.live.tracing.refusals import A_BUG, seen
from hf_gpt2_port.live.tracing.trace import Trace

# Scores as large as these show a cap, yet stay far from the -1e4 that some masks add.
SCORE_SIZES = (1, 30, 300)
TOLERANCE = 1e-6


@dataclass(frozen=True)
class Heads:
    """Heads that are computed at once: all of a layer's, or the one of a per-head module."""

    query: Port
    key: Port
    value: Port
    output: Port
    # For each head, the factor on the product of the `query` and `key` ports.
    scales: Tensor

    @property
    def count(self) -> int:
        """The number of heads."""
        return len(self.scales)

    @property
    def inputs(self) -> tuple[Port, Port, Port]:
        """The ports of its queries, keys and values."""
        return self.query, self.key, self.value

    @property
    def size(self) -> int:
        """The channels that one head needs."""
        return max(port.width for port in self.inputs) // self.count


@dataclass(frozen=True)
class Products:
    """The two products of attention: one gives the scores, and one mixes the values."""

    scores: Node
    mix: Node
    # Whether the mix is computed transposed, with the weights on the right.
    is_mix_transposed: bool

    def weights(self, scores: Tensor) -> Tensor:
        """Replay the way from scores to weights, each [head, query, key] unless transposed."""
        left, right = self.scores.operands[-2:]
        identity = torch.eye(scores.shape[-1], dtype=torch.float64).expand(self.scores.shape)
        given = {left: scores.reshape(self.scores.shape), right: identity}
        (weights,) = replay(given, [self.mix.operands[-1 if self.is_mix_transposed else -2]])
        return (weights.mT if self.is_mix_transposed else weights).reshape(scores.shape)

    def zeros(self) -> Tensor:
        """Return scores of zero for every head."""
        return torch.zeros(self.scores.shape, dtype=torch.float64).view(-1, *self.scores.shape[-2:])


def find_products(trace: Trace) -> list[Products]:
    """Pair up the products of tensors that both depend on the ids."""
    products, pairs = [node for node in trace.nodes if node.is_product], []
    for mix in products:
        for side, operand in enumerate(mix.operands[-2:]):
            earlier = takewhile(lambda node: not node.is_projection, operand.dominators())
            scores = next((node for node in earlier if node.is_product), None)
            if scores and scores.shape[-2:] == operand.shape[-2:] == (trace.length, trace.length):
                pairs.append(Products(scores, mix, bool(side)))
    paired = {node for pair in pairs for node in (pair.scores, pair.mix)}
    if rest := [node for node in products if node not in paired]:
        feature = (
            "attention with more than softmax(QK)V, such as relative positions or learned keys"
        )
        raise seen(feature, rest[0].place)
    return pairs


def require_causal_mask(products: Products) -> None:
    """Refuse attention that, with equal scores, is not even over a position and its past."""
    weights, place = products.weights(products.zeros()), products.scores.place
    past = torch.ones(weights.shape[-2:], dtype=torch.bool).tril()
    if (weights[:, ~past].abs() > TOLERANCE).any():
        raise seen("attention that is not causal: a position sees later ones", place, A_BUG)
    if close(weights, past.double() / len(past), TOLERANCE):
        raise seen("attention that is not causal: it is masked after the softmax", place, A_BUG)
    if not close(weights.sum(-1).nan_to_num(1), weights.new_ones(()), TOLERANCE):
        raise seen("attention weights that are not a softmax", place)
    if not (weights[:, past] > 0).all():
        raise seen("a mask that hides earlier positions, such as a sliding window", place)
    if not close(weights, past / past.sum(1, keepdim=True, dtype=torch.float64), TOLERANCE):
        raise seen("a bias on the attention scores, such as ALiBi", place)


def read_heads(trace: Trace, products: Products) -> Heads:
    """Check that two products are GPT-2's attention, and find its ports and its scale."""
    require_causal_mask(products)
    left, right = products.scores.operands[-2:]
    query, key = Port(left, -2, _factor_on(left)), Port(right, -1, _factor_on(right))
    scales = _scales(products, are_transposed=False)
    if scales is None:
        query, key, scales = key, query, _scales(products, are_transposed=True)
    if scales is None:
        feature = "attention scores that are capped, or changed in some way other than a scale"
        raise seen(feature, products.scores.place)
    _require_no_rotation(trace, query, key)
    axis = -1 if products.is_mix_transposed else -2
    value = Port(products.mix.operands[-2 if products.is_mix_transposed else -1], axis)
    return Heads(query, key, value, Port(products.mix, axis), scales * query.factor * key.factor)


def _factor_on(node: Node) -> float:
    """Return what queries or keys were multiplied by after their projection: part of the scale."""
    return math.prod(takewhile(bool, (each.factor or 0 for each in node.dominators())))


def _scales(products: Products, *, are_transposed: bool) -> Tensor | None:
    """Return each head's scale, if the weights are a softmax of the scaled scores."""

    def weights(scores: Tensor) -> Tensor:
        return products.weights(scores.mT if are_transposed else scores)

    scores = products.zeros()
    scores[:, 1, 0] = 1
    second_row = weights(scores)[:, 1]
    scales = (second_row[:, 0] / second_row[:, 1]).log()
    future = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)
    for size in SCORE_SIZES:
        scaled = size * noise(*scores.shape)
        expected = scaled.masked_fill(future, -math.inf).softmax(-1)
        found = weights(scaled / scales[:, None, None])
        if size == SCORE_SIZES[-1]:  # a softmax that is written by hand may overflow
            found = found.where(found.isfinite().all(-1, keepdim=True), expected)
        if not close(found, expected, TOLERANCE):
            return None
    return scales


def _require_no_rotation(trace: Trace, query: Port, key: Port) -> None:
    source = common_dominator([query.node, key.node])
    if source.dtype != torch.float64 or trace.length not in source.shape:
        return
    stretch = Stretch([trace.port(source)], [query, key])
    rows = stretch(stretch.noise()[:1].expand(trace.length, -1))
    if not close(rows, rows[:1]):
        raise seen("rotary positions: queries and keys depend on the position", query.node.place)
