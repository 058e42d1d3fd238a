"""Find every non-linear part of GPT-2 in a trace, and refuse a module that has any other."""

import itertools
import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from hf_gpt2_port.live.tracing.attention import Heads, find_products, read_heads
from hf_gpt2_port.live.tracing.graph import Node, Port, Stretch, between, close, common_dominator
from hf_gpt2_port.live.tracing.mlp import Mlp, read_mlp
from hf_gpt2_port.live.tracing.norms import NO_NORM, Norm, is_norm, read_norm
from hf_gpt2_port.live.tracing.ordinary_use import require_ordinary
from hf_gpt2_port.live.tracing.refusals import Refusals, seen
from hf_gpt2_port.live.tracing.stream import EXTRA_PATHS, Step, Stream, find_stream, only_shifts
from hf_gpt2_port.live.tracing.trace import Trace

SCALE_SETTINGS = ("scale_attn_weights", "scale_attn_by_inverse_layer_idx")
SCALES = ((True, False), (True, True), (False, False), (False, True))
# A scale that was computed in float32 is still the usual one.
SCALE_TOLERANCE = 1e-7


@dataclass(frozen=True)
class Branch:
    """A norm, then either attention or an MLP, whose result is added to the stream."""

    step: Step
    norm: Norm
    heads: list[Heads]
    mlp: Mlp | None

    @property
    def inputs(self) -> list[Port]:
        """Where its first affine map ends: all queries, then all keys, then all values."""
        if self.mlp:
            return [self.mlp.input]
        return [
            port for ports in zip(*(h.inputs for h in self.heads), strict=True) for port in ports
        ]

    @property
    def outputs(self) -> list[Port]:
        """Where its second affine map begins."""
        return [self.mlp.output] if self.mlp else [heads.output for heads in self.heads]


@dataclass(frozen=True)
class Anatomy:
    """All of a module but its matrices."""

    trace: Trace
    stream: Stream
    # The attention and the MLP of each block, either of which it may lack.
    blocks: list[tuple[Branch | None, Branch | None]]
    final_norm: Norm
    n_head: int

    @property
    def width(self) -> int:
        """The channels of the stream."""
        return self.stream.final_norm.start.width

    @property
    def branches(self) -> list[Branch]:
        """The branches of all the blocks, in order."""
        return [branch for block in self.blocks for branch in block if branch]

    @property
    def head(self) -> Stretch:
        """The way from the final norm to the logits."""
        return Stretch([self.final_norm.output], [self.stream.logits])

    @property
    def has_head(self) -> bool:
        """Whether the module returns logits, and not its last hidden state."""
        return any(node.is_projection for node in self.head.nodes)

    @property
    def settings(self) -> dict[str, Any]:
        """What it shows of Settings. Any other attention scale is folded, to leave the usual."""
        mlps = [branch.mlp for branch in self.branches if branch.mlp]
        found: dict[str, Any] = {"layer_norm_epsilon": self.final_norm.epsilon}
        found |= {"activation_function": mlps[0].activation} if mlps else {}
        return found | dict(zip(SCALE_SETTINGS, self.scale_settings or SCALES[0], strict=True))

    @cached_property
    def scale_settings(self) -> tuple[bool, bool] | None:
        """The values of SCALE_SETTINGS that give every head its scale, if there are any."""
        layers = [(n, block[0]) for n, block in enumerate(self.blocks) if block[0]]
        scales = [(n, heads.scales) for n, branch in layers for heads in branch.heads]
        for by_size, by_layer in SCALES:
            scale = (self.width // self.n_head) ** -0.5 if by_size else 1.0
            ratios = (found * (n + 1 if by_layer else 1) / scale for n, found in scales)
            if all(close(ratio, ratio.new_ones(()), SCALE_TOLERANCE) for ratio in ratios):
                return by_size, by_layer
        return None


def dissect(trace: Trace) -> Anatomy:
    """Identify the attention, the stream, the norms and the activations."""
    require_ordinary(trace)
    refusals, heads, branches = Refusals(), dict[Node, Heads](), []
    with refusals.gathering():
        for products in find_products(trace):
            with refusals.gathering():
                _require_layer_norm_before(trace, products.scores)
            with refusals.gathering():
                heads[products.mix] = read_heads(trace, products)
    with refusals.gathering():
        stream = find_stream(trace)
        for step in stream.branches:
            with refusals.gathering():
                branches.append(_read_branch(trace, step, heads))
        final_norm = _read_first_norm(stream.final_norm, stream.logits.node)
    refusals.raise_any()
    _require_alike(branches, final_norm)
    n_head = _head_count(branches, final_norm.output.width)
    return Anatomy(trace, stream, _blocks(branches), final_norm, n_head)


def _require_layer_norm_before(trace: Trace, scores: Node) -> None:
    """Name the kind of the nearest norm, even if the stream then turns out to be no GPT-2's."""
    path = [trace.port(node) for node in scores.dominators() if node.dtype.is_floating_point][1:]
    for n, (end, start) in enumerate(itertools.pairwise(path)):
        if is_norm(start, end):
            # Without its first step, a LayerNorm that is written by hand is an RMSNorm.
            read_norm(
                next((each for each in path[n + 2 : n + 3] if _centres(each, start)), start), end
            )
            return


def _centres(start: Port, end: Port) -> bool:
    stretch = Stretch([start], [end])
    rows = stretch.noise()
    return start.width == end.width and close(stretch(rows), rows - rows.mean(1, keepdim=True))


def _read_branch(trace: Trace, step: Step, known: dict[Node, Heads]) -> Branch:
    products = [node for node in step.bends if node.is_product]
    heads = [known[node] for node in products if node in known]
    if products:
        _require_only_attention(step, products, heads)
    norm = _read_first_norm(step, common_dominator(products or step.bends[-1:]))
    bends = [node for node in step.bends if node.number > norm.output.node.number]
    if not bends:
        raise seen("an MLP with no activation", step.place)
    branch = Branch(step, norm, heads, None if products else read_mlp(trace, bends))
    if len(products) != 2 * len(heads):  # its attention has been refused
        return branch

    if bent := set(bends).intersection(between([norm.output.node], _nodes(branch.inputs))):
        feature = "a norm or a clip on its queries, keys or values, such as QK-norm"
        raise seen(feature, min(bent, key=lambda node: node.number).place)
    residual = Stretch([step.start], [step.end], branch.outputs)
    if set(step.bends).intersection(residual.nodes) or not only_shifts(residual):
        feature = "a residual that is scaled, or that has more than a branch added to it"
        raise seen(feature, step.end.node.place)
    return branch


def _require_only_attention(step: Step, products: list[Node], heads: list[Heads]) -> None:
    """Refuse a branch with attention in it that also holds other layers."""
    start = [step.start.node]
    if set(products).intersection(between(start, (p.node for h in heads for p in h.inputs))):
        raise seen(EXTRA_PATHS, step.end.node.place)
    if others := set(step.bends).difference(between(start, products)):
        first = min(others, key=lambda node: node.number)
        if set(products).intersection(between(start, [first])):
            raise seen("a norm or an MLP after attention, inside one residual branch", first.place)
        raise seen("parallel attention and MLP, or a gate on the attention", first.place)


def _read_first_norm(step: Step, limit: Node) -> Norm:
    """Read the norm with which a step starts. It ends before `limit`, which all of it leads to."""
    path = [node for node in limit.dominators() if node.number >= step.bends[0].number][::-1]
    if not path:
        raise seen(NO_NORM, step.place)
    return read_norm(step.start, Port.at(path[0], step.start.length), path[1:])


def _nodes(ports: list[Port]) -> list[Node]:
    return [port.node for port in ports]


def _require_alike(branches: list[Branch], final_norm: Norm) -> None:
    """Refuse layers that differ in a setting of which GPT-2 has only one."""
    for norm in (branch.norm for branch in branches):
        if not math.isclose(norm.epsilon, final_norm.epsilon, rel_tol=SCALE_TOLERANCE):
            both = f"{norm.epsilon:g} and {final_norm.epsilon:g}"
            raise seen(f"norms with different epsilons ({both})", norm.output.node.place)
    mlps = [branch.mlp for branch in branches if branch.mlp]
    for mlp in mlps:
        if mlp.activation != mlps[0].activation:
            both = f"{mlps[0].activation} and {mlp.activation}"
            raise seen(f"different activations ({both})", mlp.output.node.place)


def _head_count(branches: list[Branch], width: int) -> int:
    """Return the fewest heads of GPT-2 that have room for the module's."""
    count = max(sum(heads.count for heads in branch.heads) for branch in branches)
    widest = max((heads for branch in branches for heads in branch.heads), key=lambda h: h.size)
    for n_head in range(count, width // widest.size + 1):
        if width % n_head == 0:
            return n_head
    feature = f"{count} heads of {widest.size} channels, which do not fit in its width of {width}"
    raise seen(feature, widest.output.node.place)


def _blocks(branches: list[Branch]) -> list[tuple[Branch | None, Branch | None]]:
    blocks: list[tuple[Branch | None, Branch | None]] = []
    for branch in branches:
        if not branch.mlp:
            blocks.append((branch, None))
        elif blocks and not blocks[-1][1]:
            blocks[-1] = (blocks[-1][0], branch)
        else:
            blocks.append((None, branch))
    return blocks
