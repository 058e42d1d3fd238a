"""Read a norm's gain, bias and epsilon from how it behaves, however it is written."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from hf_gpt2_port.live.precision import widened
from hf_gpt2_port.live.tracing.graph import HUGE, LARGE, ROUNDING, Node, Port, Stretch, close
from hf_gpt2_port.live.tracing.refusals import seen

# An input so small that the epsilon decides the size of the output.
TINY = 2.0**-20
CHANNELWISE = ("mul", "div", "add", "sub", "addcmul", "_to_copy", "clone")
NO_NORM = "a branch that does not start with a LayerNorm"


@dataclass(frozen=True)
class Norm:
    """A LayerNorm, as torch computes it."""

    output: Port
    gain: Tensor
    bias: Tensor
    epsilon: float
    # What its gain and epsilon have taken in: a variance over n - 1, and a factor on its output.
    is_unbiased: bool
    factor: float


def is_norm(start: Port, end: Port) -> bool:
    """Tell whether a stretch is a norm of any kind: one that ignores the size of its input."""
    stretch = Stretch([start], [end])
    if start.width != end.width or any(n.is_projection or n.is_product for n in stretch.nodes):
        return False
    rows = HUGE * stretch.noise()
    output = stretch(rows)
    # An activation that saturates ignores it too, but not the same way in other channels.
    lopsided = torch.cat([4 * rows[:, :1], rows[:, 1:]], 1)
    return close(stretch(2 * rows), output) and not close(stretch(lopsided), output)


def read_norm(start: Port, core: Port, following: Sequence[Node] = ()) -> Norm:
    """Measure the norm that ends at `core`, or at those `following` nodes that scale and shift."""
    place, end, factor = core.node.place, core, 1.0
    if not is_norm(start, core):
        raise seen(NO_NORM, place)
    for node in following:
        is_same_shape = node.parents == [end.node] and node.shape == end.node.shape
        if node.name not in CHANNELWISE or not is_same_shape:
            break
        end = Port(node, core.axis)
        if all(constant.numel() == 1 for constant in node.constants):
            factor *= node.factor or 1.0
    norm = Stretch([start], [end])

    unit = torch.linspace(1, 2, start.width, dtype=torch.float64)
    unit = _standardised(unit * (-1) ** torch.arange(start.width), 0.0)
    gain = _odd_part(norm, HUGE * unit) / unit
    bias = norm(0 * unit[None])[0]
    if not bias.isfinite().all():  # there is no epsilon
        bias = norm(HUGE * unit[None])[0] - gain * unit
    channel = gain.abs().argmax()
    shrinking = (gain * unit / _odd_part(norm, TINY * unit))[channel].item()
    epsilon = float(f"{TINY**2 * (shrinking**2 - 1):.10g}") if shrinking > 1 + 1e-12 else 0.0

    for size in (1e-3, 1, LARGE):
        rows = size * (norm.noise() + 1)
        if not close(norm(rows), _standardised(rows, epsilon) * gain + bias, 1e-8):
            raise seen(_other_kind(norm, gain, bias), place)
    stored = [
        widened(t).flatten() for n in norm.nodes for t in n.constants if t.numel() == len(gain)
    ]
    stored.append(torch.ones_like(gain))
    is_unbiased = any(close(gain, each * factor * math.sqrt(1 - 1 / len(gain))) for each in stored)
    gain = next((each for each in stored if close(gain, each, ROUNDING)), gain)
    return Norm(end, gain, bias, epsilon, is_unbiased, factor)


def _odd_part(norm: Stretch, row: Tensor) -> Tensor:
    both = norm(torch.stack([row, -row]))
    return (both[0] - both[1]) / 2


def _standardised(rows: Tensor, epsilon: float) -> Tensor:
    centred = rows - rows.mean(-1, keepdim=True)
    return centred / (centred.square().mean(-1, keepdim=True) + epsilon).sqrt()


def _other_kind(norm: Stretch, gain: Tensor, bias: Tensor) -> str:
    rows = HUGE * (norm.noise() + 1)
    if close(norm(rows), rows / rows.square().mean(1, keepdim=True).sqrt() * gain + bias):
        return "RMSNorm"
    if close(norm(rows), _standardised(rows, 0.0) * gain + bias):
        return "a norm whose epsilon is outside the square root, as in (x - mean) / (std + eps)"
    return "a norm that is not a LayerNorm of each position"
