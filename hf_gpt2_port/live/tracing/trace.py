"""Find out how a module is called and what it returns, and record one forward pass of it."""

import itertools
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor, nn

from hf_gpt2_port.errors import UsageError
from hf_gpt2_port.live.calls import with_required_arguments, with_targets
from hf_gpt2_port.live.precision import InPrecision
from hf_gpt2_port.live.running import Call, RunError, Runner
from hf_gpt2_port.live.tracing.graph import Node, Port, between, close
from hf_gpt2_port.live.tracing.recorder import Lookup, Recorder
from hf_gpt2_port.live.tracing.refusals import seen

# A length that divides none of the module's sizes shows which axis holds the positions.
SHORT_LENGTHS = (7, 5, 11, 13, 17, 19, 3)
LONGEST_FIXED_LENGTH = 2048
CALLS: list[Call] = [
    lambda module, ids: module(ids),
    lambda module, ids: module(ids.T.contiguous()),
    lambda module, ids: module(ids[0]),
    with_required_arguments,
]


@dataclass(frozen=True)
class Trace:
    """A recorded forward pass, and the way to run further ones."""

    runner: Runner
    recorder: Recorder
    output: Port
    output_index: int  # among the tensors that the module returns
    # The ids that the module tests for, as for a padding mask. Inputs avoid them.
    special_ids: list[int]
    notes: tuple[str, ...] = ()
    # The call with targets, if this one returns only the last position, as nanoGPT's does.
    with_every_position: "Trace | None" = None

    @property
    def length(self) -> int:
        """The number of ids that it was recorded on."""
        return len(self.recorder.ids)

    @cached_property
    def result(self) -> Tensor:
        """The module's output for those ids."""
        return self.run(self.recorder.ids)

    @cached_property
    def nodes(self) -> list[Node]:
        """The operations that lead to the output."""
        return between(self.recorder.nodes[:1], [self.output.node])

    @property
    def lookups(self) -> list[Lookup]:
        """The look-ups of the ids that lead to the output."""
        nodes = set(self.nodes)
        return [lookup for lookup in self.recorder.lookups if lookup.node in nodes]

    @property
    def vocab_size(self) -> int:
        """The number of ids that it takes."""
        return _vocab_size(self.recorder)

    @property
    def has_fixed_length(self) -> bool:
        """Whether the module takes no input shorter than its context."""
        return self.length not in _short_lengths(self.runner)

    def port(self, node: Node) -> Port:
        """See one of its nodes as rows."""
        return Port.at(node, self.length)

    def random_ids(self, length: int, seed: int = 0) -> Tensor:
        """Return a sequence of ordinary ids."""
        return _random_ids(self.vocab_size, self.special_ids, length, seed)

    def run(self, ids: Tensor, precision: torch.dtype = torch.float64) -> Tensor:
        """Run the module, and return its output as a row for each position that it gives."""
        outputs = self.runner.run(ids, InPrecision(self.runner.storages, precision))
        return self.output.rows(outputs[self.output_index])

    def again(self, length: int) -> "Trace":
        """Record the same call on a sequence of another length."""
        return _recorded(self.runner, self.recorder, length)


def trace_module(module: nn.Module, call: Call | None) -> Trace:
    """Record a module under the first way of calling it in which positions attend to each other."""
    runners = [Runner(module, each) for each in ([call] if call else CALLS)]
    errors, ran = [], list[Recorder]()
    for lengths in (_short_lengths(runners[0]), _possible_contexts(runners[0])):
        for length, runner in itertools.product(lengths, runners):
            # Any vocabulary has these two, and no list of positions looks like this.
            first = Recorder(runner, torch.tensor([1, 0, 1, 1]).repeat(length)[:length])
            try:
                first.record()
            except RunError as error:
                errors.append(error)
                continue
            # A wrong orientation can broadcast without an error.
            if any(node.is_product and node.shape[-2] == length for node in first.nodes):
                trace = _recorded(runner, first, length)
                return trace if call else _as_in_training(trace)
            ran += [first] if runner is runners[0] else []
        if ran:
            raise seen("no attention" if ran[0].lookups else "no embedding of the token ids")
    raise errors[0]


def _as_in_training(trace: Trace) -> Trace:
    """Prefer the logits that were trained, where a module computes others when given targets."""
    if trace.runner.call is with_required_arguments:
        return trace
    runner = replace(trace.runner, call=with_targets(trace.runner.call, trace.runner.module))
    try:
        training = _recorded(runner, trace.recorder, trace.length)
    except UsageError:
        return trace
    if (training.output.length, training.output.width) != (trace.length, trace.output.width):
        return trace
    if close(training.result[-trace.output.length :], trace.result):
        return replace(trace, with_every_position=training if trace.output.length == 1 else None)
    note = (
        "the module computes other logits for sampling than it does given targets, as in training; "
        "these are the trained ones, and call=lambda module, ids: module(ids) takes the others"
    )
    return replace(training, notes=(note,))


def _short_lengths(runner: Runner) -> list[int]:
    sizes = {size for tensor in runner.module.parameters() for size in tensor.shape}
    unlike = (length for length in SHORT_LENGTHS if length not in sizes)
    return sorted(unlike, key=lambda length: sum(size % length == 0 for size in sizes))


def _possible_contexts(runner: Runner) -> list[int]:
    """List the lengths to try on a module that takes no input shorter than its context."""
    return sorted(size for size in runner.sizes if 2 < size <= LONGEST_FIXED_LENGTH)


def _recorded(runner: Runner, earlier: Recorder, length: int) -> Trace:
    """Record a pass on ordinary ids, which an `earlier` one has shown."""
    vocab_size = _vocab_size(earlier)
    special = _special_ids(earlier, vocab_size)
    recorder = Recorder(runner, _random_ids(vocab_size, special, length, seed=0))
    outputs = {
        index: Port.at(source, length)
        for index, (tensor, source) in enumerate(recorder.record())
        if isinstance(source, Node) and tensor.is_floating_point() and tensor.ndim
    }
    if not outputs:
        raise UsageError(
            "The module returns no logits.",
            "Convert it in Python with call=lambda module, ids: ..., which must return them.",
        )
    logits = [index for index, port in outputs.items() if port.width == vocab_size]
    # Hidden states or a cache may be as wide as the logits, but come before them.
    index = max(logits, key=lambda each: outputs[each].node.number, default=min(outputs))
    return Trace(runner, recorder, outputs[index], index, special)


def _vocab_size(recorder: Recorder) -> int:
    return min(lookup.rows for lookup in recorder.lookups)


def _special_ids(recorder: Recorder, vocab_size: int) -> list[int]:
    special = set()
    for compare in recorder.comparisons:
        result = compare(torch.arange(vocab_size))
        few = result if 2 * result.sum() <= vocab_size else ~result
        special |= set(few.nonzero().flatten().tolist())
    return sorted(special)


def _random_ids(vocab_size: int, special: list[int], length: int, seed: int) -> Tensor:
    ordinary = torch.arange(vocab_size)
    ordinary = ordinary[~torch.isin(ordinary, torch.tensor(special, dtype=torch.long))]
    generator = torch.Generator().manual_seed(seed)
    return ordinary[torch.randint(len(ordinary), (length,), generator=generator)]
