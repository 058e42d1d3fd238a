"""Find the residual stream, and cut it into branches, a final norm and a head.

The stream is the nodes that every path to the logits crosses. Between two of them, non-linear
operations are a branch if a linear path leads around them.
"""

import itertools
from dataclasses import dataclass

import torch

from hf_gpt2_port.live.tracing.graph import Node, Port, Stretch, between, close
from hf_gpt2_port.live.tracing.norms import is_norm
from hf_gpt2_port.live.tracing.refusals import seen
from hf_gpt2_port.live.tracing.trace import Trace

EXTRA_PATHS = "extra residual paths, which skip blocks or add the embeddings again"


@dataclass(frozen=True)
class Step:
    """The way from one node of the stream to a later one, with its non-linear operations."""

    start: Port
    end: Port
    bends: list[Node]
    has_bypass: bool

    @property
    def place(self) -> str:
        """The submodule in which it first bends."""
        return self.bends[0].place


@dataclass(frozen=True)
class Stream:
    """A model's outline. Each branch starts where the one before it ends."""

    branches: list[Step]
    final_norm: Step
    logits: Port
    returns_probabilities: bool


def find_stream(trace: Trace) -> Stream:
    """Cut a trace into the steps of a pre-norm transformer, or refuse it."""
    logits, returns_probabilities = _before_softmax(trace)
    path = list(logits.node.dominators())[::-1]
    steps = [_step(trace, start, end) for start, end in itertools.pairwise(path)]
    steps = [step for step in steps if step.bends and not _attends_to_a_constant(step)]
    count = max((n + 1 for n, step in enumerate(steps) if step.has_bypass), default=len(steps))
    body, tail = steps[:count], steps[count:]
    _require_pre_norm(body)
    if not tail:
        raise seen("no final norm", logits.node.place)
    if extra := [step for step in tail if not is_norm(step.start, step.end)] or tail[1:]:
        feature = "more than a final norm after its last residual connection, such as a soft cap"
        raise seen(f"{feature} or an MLP", extra[0].place)

    start, branches = body[0].start, []
    for step, following in itertools.pairwise(steps):
        end = _last_unchanged(trace, step.end, following.start)
        branches.append(Step(start, end, step.bends, has_bypass=True))
        start = end
    final_norm = Step(start, tail[0].end, tail[0].bends, has_bypass=False)
    return Stream(branches, final_norm, logits, returns_probabilities)


def _before_softmax(trace: Trace) -> tuple[Port, bool]:
    """Return the logits, and whether the output is their softmax. It may be their log-softmax."""
    for node in trace.output.node.dominators():
        port = trace.port(node)
        if port.width != trace.output.width or node.dtype != torch.float64:
            break
        stretch = Stretch([port], [trace.output])
        logits = stretch.noise()
        output = stretch(logits)
        for is_plain, expected in ((True, logits.softmax(1)), (False, logits.log_softmax(1))):
            if close(output, expected):
                return port, is_plain
        if node.is_projection:
            break
    return trace.output, False


def _step(trace: Trace, start: Node, end: Node) -> Step:
    nodes = between([start], [end])
    bends = [node for node in nodes if node.name != "lookup" and not node.is_linear]
    if bends and start.name == "ids":
        raise seen(EXTRA_PATHS, end.place)
    bypass = {start}
    for node in nodes:
        if node not in bends and bypass.intersection(node.parents):
            bypass.add(node)
    return Step(trace.port(start), trace.port(end), bends, end in bypass)


def _attends_to_a_constant(step: Step) -> bool:
    """Tell whether a step is nn.TransformerDecoderLayer's attention to a memory of zeros."""
    has_softmax = any("softmax" in node.name for node in step.bends)
    is_cross = has_softmax and not any(node.is_product for node in step.bends)
    return is_cross and only_shifts(Stretch([step.start], [step.end]))


def _require_pre_norm(body: list[Step]) -> None:
    bare = [step for step in body if not step.has_bypass]
    for step in bare:
        if not is_norm(step.start, step.end):
            kind = "attention" if any(node.is_product for node in step.bends) else "an MLP"
            raise seen(f"{kind} with no residual connection around it", step.bends[-1].place)
    if bare == body[:1]:
        raise seen("a norm on the embeddings", bare[0].place)
    if bare:
        feature = "post-norm: the residual is added before a norm, or taken from its output"
        raise seen(feature, bare[0].place)


def _last_unchanged(trace: Trace, end: Port, limit: Port) -> Port:
    """Follow the stream on from a residual addition, past a bias, for as long as it is the same."""
    ports = (trace.port(node) for node in limit.node.dominators())
    return next(p for p in ports if p.node is end.node or only_shifts(Stretch([end], [p])))


def only_shifts(stretch: Stretch) -> bool:
    """Tell whether a stretch does nothing but add one vector to every position."""
    if (stretch.length, stretch.width) != (stretch.targets[0].length, stretch.targets[0].width):
        return False
    rows = stretch.noise()
    return close(stretch(rows) - stretch(0 * rows)[0], rows)
