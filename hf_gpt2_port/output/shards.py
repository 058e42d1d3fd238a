"""Which tensors go into which file, and when they are computed.

Tensors are held in memory one batch at a time. Where there are several batches, each is saved as
two shards at once, because one thread's writing is the slowest step of a conversion.
"""

from itertools import accumulate

from torch import Tensor

from hf_gpt2_port.background import Background
from hf_gpt2_port.checkpoint import Checkpoint
from hf_gpt2_port.layouts.layout import Tensors
from hf_gpt2_port.memory import dense
from hf_gpt2_port.tensors import LazyTensor

Shard = list[str]


def batches(tensors: Tensors, size: int) -> list[list[Shard]]:
    """A batch has at most `size` bytes, unless it is a single tensor."""
    groups: list[list[str]] = []
    room = -1
    for name, tensor in tensors.items():
        if tensor.nbytes > room:
            groups.append([])
            room = size
        groups[-1].append(name)
        room -= tensor.nbytes
    return [groups] if len(groups) == 1 else [_halves(tensors, names) for names in groups]


def with_first_batch_started(
    checkpoint: Checkpoint, size: int, background: Background
) -> Checkpoint:
    """Each of its tensors is kept until the first `load`, which should be the one that saves it."""
    tensors = checkpoint.tensors
    names = [name for shard in batches(tensors, size)[0] for name in shard]
    return checkpoint.with_tensors({name: _started(tensors[name], background) for name in names})


def _halves(tensors: Tensors, names: list[str]) -> list[Shard]:
    ends = list(accumulate(tensors[name].nbytes for name in names))
    cut = 1 + min(range(len(ends)), key=lambda last: abs(2 * ends[last] - ends[-1]))
    return [half for half in (names[:cut], names[cut:]) if half]


def _started(tensor: LazyTensor, background: Background) -> LazyTensor:
    pending = [background.start(lambda: dense(tensor.load()))]

    def load() -> Tensor:
        job = pending.pop() if pending else None
        # One that is still waiting for its turn is quicker done here.
        return tensor.load() if job is None or job.cancel() else job.result()

    return LazyTensor(tensor.shape, tensor.dtype, load, tensor.slabs)
