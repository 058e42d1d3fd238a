"""Write what torch.save would, with one tensor in memory at a time."""

import io
import pickle
import sys
from collections import OrderedDict
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, UntypedStorage
from torch._utils import _rebuild_tensor_v2

from hf_gpt2_port.containers.torch_pickles import STORAGE_DTYPES
from hf_gpt2_port.model.tensors import LazyTensor, raw_bytes
from hf_gpt2_port.plumbing import progress

# The first of a dtype's names is the one that torch writes.
STORAGE_NAMES = {dtype: name for name, dtype in reversed(STORAGE_DTYPES.items())}


def save_torch(value: object, path: Path) -> None:
    """Write a file for torch.load. Its tensors may be lazy, and a failing disk raises OSError."""
    pickled = io.BytesIO()
    pickler = _Pickler(pickled)
    pickler.dump(value)
    records = {"data.pkl": pickled.getvalue(), "byteorder": sys.byteorder.encode()}
    with path.open("wb") as file:
        try:
            _write_archive(torch.PyTorchFileWriter(file), records, pickler.tensors)
        except RuntimeError as error:  # torch wraps the OSError of a full disk
            raise error.__context__ or error from None


def _write_archive(archive: Any, records: dict[str, bytes], tensors: list[LazyTensor]) -> None:
    try:
        for name, data in records.items():
            archive.write_record(name, data, len(data))
        for key, tensor in enumerate(progress.track(tensors, "Writing")):
            archive.write_record(f"data/{key}", _storage(tensor), tensor.nbytes)
    finally:
        archive.write_end_of_file()  # or its destructor would, and abort if that fails


def _storage(tensor: LazyTensor) -> UntypedStorage:
    """Return a tensor's bytes alone, where it may be a view of a whole file."""
    values = raw_bytes(tensor.load())
    start = values.storage_offset()
    return cast(UntypedStorage, values.untyped_storage()[start : start + len(values)])


@dataclass
class _Reference:
    fields: tuple[Any, ...]


class _Pickler(pickle.Pickler):
    """Pickles each tensor as a reference to a storage of its own, and lists them."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=2)
        self.tensors: list[LazyTensor] = []

    def reducer_override(self, value: object) -> Any:
        tensor = LazyTensor.of(value) if type(value) is Tensor else value
        if not isinstance(tensor, LazyTensor):
            return NotImplemented
        kind, like = STORAGE_NAMES[tensor.dtype], torch.empty(tensor.shape, device="meta")
        key = str(len(self.tensors))
        storage = _Reference(("storage", getattr(torch, kind), key, "cpu", like.numel()))
        self.tensors.append(tensor)
        return _rebuild_tensor_v2, (storage, 0, tensor.shape, like.stride(), False, OrderedDict())

    def persistent_id(self, value: object) -> Any:
        return value.fields if isinstance(value, _Reference) else None
