"""Compute the first shard while transformers is still being imported."""

from itertools import accumulate

from torch import Tensor

from hf_gpt2_port.background import Background
from hf_gpt2_port.checkpoint import Checkpoint
from hf_gpt2_port.memory import dense
from hf_gpt2_port.tensors import LazyTensor


def with_first_shard_started(
    checkpoint: Checkpoint, shard_size: int, background: Background
) -> Checkpoint:
    """Each of its tensors is kept until the first `load`, which should be the one that saves it."""
    tensors = checkpoint.tensors
    ends = accumulate(tensor.nbytes for tensor in tensors.values())
    first = [name for name, end in zip(tensors, ends, strict=True) if end <= shard_size]
    return checkpoint.with_tensors({name: _started(tensors[name], background) for name in first})


def _started(tensor: LazyTensor, background: Background) -> LazyTensor:
    pending = [background.start(lambda: dense(tensor.load()))]

    def load() -> Tensor:
        job = pending.pop() if pending else None
        # One that is still waiting for its turn is quicker done here.
        return tensor.load() if job is None or job.cancel() else job.result()

    return LazyTensor(tensor.shape, tensor.dtype, load, tensor.slabs)
