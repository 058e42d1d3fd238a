"""Find a module's context, and what it adds to the embedding at each position."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from hf_gpt2_port.errors import MissingSettingError, UsageError
from hf_gpt2_port.live.running import RunError
from hf_gpt2_port.live.tracing.anatomy import Anatomy
from hf_gpt2_port.live.tracing.graph import Port, Stretch, close
from hf_gpt2_port.live.tracing.recorder import Recorder
from hf_gpt2_port.live.tracing.refusals import seen

# Where the search for a limit ends. Attention costs the square of the length.
LONGEST_TABLE, LONGEST_MASK = 8192, 1024


def find_context(anatomy: Anatomy, given: int | None, likely: int | None) -> int:
    """Return the context that the user has `given`, or else the longest input that is accepted."""
    trace = anatomy.trace
    attention = next(branch for branch in anatomy.branches if branch.heads).heads[0].output
    embeds = partial(_accepts, anatomy, _stream(anatomy))
    attends = partial(_accepts, anatomy, attention)
    if given:
        if given < 2 or not attends(given):
            raise UsageError(
                f"--context is {given}, but the module takes no input of that length. Leave it out."
            )
        return given
    if trace.has_fixed_length:
        return trace.length
    shapes, sizes = {tensor.shape for tensor in trace.runner.tensors}, trace.runner.sizes
    limit = likely or _longest(embeds, trace.length, LONGEST_TABLE, sizes)
    # A mask may be shorter than the table. If it is stored, then as a square.
    most = max([LONGEST_MASK, *(shape[-1] for shape in shapes if shape[-2:-1] == shape[-1:] != ())])
    most = min(most, limit - 1) if limit else most
    if not attends(most + 1):
        limit = _longest(attends, trace.length, most, sizes)
    if limit is None:
        raise MissingSettingError(
            f"The module takes more than {LONGEST_TABLE:,} tokens, so it seems to have no limit of "
            "its own. Pass --context with the length of the sequences that it was trained on."
        )
    return limit


def embedding_stretch(anatomy: Anatomy) -> Stretch:
    """Return the way from the looked-up vectors to the first block."""
    trace = anatomy.trace
    return Stretch([trace.port(lookup.node) for lookup in trace.lookups], [_stream(anatomy)])


def position_table(anatomy: Anatomy, context: int) -> Tensor:
    """Return what the first block gets at each position, if the tokens' vectors are zero."""
    short = embedding_stretch(anatomy)
    recorder = _recorded_up_to(anatomy, _stream(anatomy), context)

    def in_long(ports: list[Port]) -> list[Port]:
        return [replace(port, node=recorder.nodes[port.node.number]) for port in ports]

    long = Stretch(in_long([*short.sources]), in_long([*short.targets]))
    table, start = (s(torch.zeros(s.length, s.width, dtype=torch.float64)) for s in (long, short))
    if not close(table[: len(start)], start[: len(table)], 1e-6):
        raise seen("positions that change with the input's length", _stream(anatomy).node.place)
    return table


def _stream(anatomy: Anatomy) -> Port:
    return anatomy.branches[0].step.start


def _recorded_up_to(anatomy: Anatomy, port: Port, length: int) -> Recorder:
    trace = anatomy.trace
    recorder = Recorder(trace.runner, trace.random_ids(length), last=port.node.number)
    recorder.record()
    return recorder


def _accepts(anatomy: Anatomy, port: Port, length: int) -> bool:
    """Tell whether the module gets as far as a port. One that crops its input does not."""
    try:
        return len(_recorded_up_to(anatomy, port, length).nodes) > port.node.number
    except RunError:
        return False


def _longest(
    accepts: Callable[[int], bool], accepted: int, most: int, likely: set[int]
) -> int | None:
    """Find the longest accepted length, by doubling and then halving. None if past `most`."""
    while accepts(refused := min(2 * accepted, most + 1)):
        if refused > most:
            return None
        accepted = refused
    while refused - accepted > 1:
        guesses = (n for size in sorted(likely) for n in (size, size + 1) if accepted < n < refused)
        middle = next(guesses, (accepted + refused) // 2)
        accepted, refused = (middle, refused) if accepts(middle) else (accepted, middle)
    return accepted
