"""Find an MLP's activation by comparing it with those of transformers, on large inputs too."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from hf_gpt2_port.live.tracing.graph import LARGE, Node, Port, Stretch, between, close
from hf_gpt2_port.live.tracing.refusals import seen
from hf_gpt2_port.live.tracing.trace import Trace
from hf_gpt2_port.model.activations import ACTIVATIONS

# Constants are often typed with six digits. The two GELU forms differ by 40 times as much.
TOLERANCE = 1e-5
MODERATE = 2.0
ROUTING = ("topk", "argmax", "sort", "_softmax")


@dataclass(frozen=True)
class Mlp:
    """An activation, between the ports at which the two affine maps end and begin."""

    input: Port
    output: Port
    activation: str
    # The output port has this multiple of it, as where a GELU's half comes last.
    factor: float


def read_mlp(trace: Trace, bends: list[Node]) -> Mlp:
    """Name the activation that a branch's non-linear operations, after its norm, amount to."""
    before = next(node for node in bends[-1].dominators() if node.number < bends[0].number)
    stretch = Stretch([trace.port(before)], [trace.port(bends[-1])])
    if any(node.name in ROUTING for node in bends):
        raise seen("a mixture of experts, or attention to something else", bends[0].place)
    if not _is_elementwise(stretch):
        feeding = between([before], (node for node in stretch.nodes if node.is_projection))
        is_gated = bends[-1].name in ("mul", "glu") and set(bends).isdisjoint(feeding)
        feature = "a gated MLP" if is_gated else "an MLP with more than one activation or norm"
        raise seen(feature, bends[-1].place)

    moderate = torch.linspace(-MODERATE, MODERATE, 101, dtype=torch.float64)
    sizes = torch.logspace(0, math.log10(LARGE), 100, dtype=torch.float64)
    inputs = torch.cat([moderate, sizes, -sizes])
    outputs, at_one = _applied(stretch, inputs), _applied(stretch, inputs.new_ones(1))
    is_clipped = False
    for name, function in ACTIVATIONS.items():
        factor = _simplest((at_one / function(inputs.new_ones(1))).item())
        expected = factor * function(inputs)
        is_near = (outputs - expected).abs() <= TOLERANCE * expected.abs().clamp(min=abs(factor))
        if is_near[: len(moderate)].all():
            if (is_near | outputs.isnan()).all():  # one that is written by hand may overflow
                return Mlp(stretch.sources[0], stretch.targets[0], name, factor)
            is_clipped = True
    if is_clipped:
        raise seen("an activation that is clipped at large inputs", bends[-1].place)
    raise seen(f"an activation that is none of {', '.join(ACTIVATIONS)}", bends[-1].place)


def _is_elementwise(stretch: Stretch) -> bool:
    if stretch.width != stretch.targets[0].width:
        return False
    rows = stretch.noise()
    changed = torch.cat([rows[:, :1] + 1, rows[:, 1:]], 1)
    return close(stretch(changed)[:, 1:], stretch(rows)[:, 1:])


def _applied(stretch: Stretch, inputs: Tensor) -> Tensor:
    """Apply the activation to a list of numbers, as many at once as it has room for."""
    room = stretch.length * stretch.width
    filled = torch.cat([inputs, inputs.new_zeros(-len(inputs) % room)])
    batches = filled.view(-1, stretch.length, stretch.width)
    return torch.cat([stretch(rows).flatten() for rows in batches])[: len(inputs)]


def _simplest(factor: float) -> float:
    return next((each for each in (1, 2) if math.isclose(factor, each, rel_tol=TOLERANCE)), factor)
