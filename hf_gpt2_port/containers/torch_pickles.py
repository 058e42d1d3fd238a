"""The calls with which torch pickles a tensor, turned into lazy views of the file."""

import math
import re
import struct
from dataclasses import dataclass, field
from typing import Any

import numpy
import torch
from torch import Tensor

from hf_gpt2_port.containers.contents import (
    Buffer,
    Opaque,
    expect,
    require_shape,
    torch_dtype,
    view,
)
from hf_gpt2_port.containers.pickles import Blob, Stream, read_pickle
from hf_gpt2_port.errors import parsing, unsupported
from hf_gpt2_port.model.tensors import LazyTensor
from hf_gpt2_port.plumbing import limits

STORAGE_DTYPES = {
    "FloatStorage": torch.float32,
    "DoubleStorage": torch.float64,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
    "ComplexFloatStorage": torch.complex64,
    "ComplexDoubleStorage": torch.complex128,
    "UntypedStorage": torch.uint8,
    # No weight is rebuilt from these, but they may lie beside the weights.
    **dict.fromkeys(("QInt8Storage", "QUInt8Storage", "QUInt4x2Storage"), torch.uint8),
    "QInt32Storage": torch.int32,
}
NUMPY_DTYPES = ("f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "b1")
SAVE_AGAIN = "Load it with torch and write its state dict with torch.save."


@dataclass(eq=False)
class Storage:
    """The values that some tensors are views of."""

    dtype: torch.dtype
    count: int
    data: Tensor = field(init=False)  # known only once the pickle has been read
    tensors: list[LazyTensor] = field(default_factory=list)


class Unpickler:
    """Reads a pickle of torch's, and collects the storages that it refers to."""

    def __init__(self, path: object, *, is_nested: bool = False) -> None:
        self.path, self.is_nested = path, is_nested
        self.storages: dict[str, Storage] = {}
        self.saved_from, self._unread, self._converted = "cpu", 0, set[int]()

    def read(self, stream: Stream) -> Any:
        """Read the next pickle. Its tensors cannot be loaded until their storages are attached."""
        self._unread = len(stream.buffer)
        return read_pickle(stream, interpret=self._rebuild, persistent=self._storage)

    def attach(self, storage: Storage, buffer: Buffer, offset: int) -> None:
        """Say where a storage's values are."""
        storage.data = view(self.path, buffer, offset, [storage.count], storage.dtype).load()

    def _storage(self, reference: Any) -> Storage | Opaque:
        if expect(reference, tuple)[0] == "module":  # a class with its source code, never run
            return Opaque(expect(reference[1], Opaque).name)
        _, kind, key, device, count, *window = reference
        if any(window):
            raise unsupported(self.path, "a file with storage views, from torch 0.3", SAVE_AGAIN)
        dtype = STORAGE_DTYPES.get(expect(kind, Opaque).name.rpartition(".")[2])
        if dtype is None:
            raise unsupported(self.path, f"a file with {kind.name} data", SAVE_AGAIN)
        if not isinstance(key, str) or type(count) is not int:
            raise ValueError("a malformed storage")
        if isinstance(device, str) and device.startswith(("cuda", "mps")):
            self.saved_from = "cuda" if device.startswith("cuda") else "mps"
        return self.storages.setdefault(key, Storage(dtype, count))

    def _rebuild(self, call: Opaque) -> Any:
        match call.name, call.args:
            case (
                "torch._utils._rebuild_tensor" | "torch._utils._rebuild_tensor_v2",
                [Storage() as storage, int(offset), tuple(shape), tuple(strides), *rest],
            ) if not any(rest[2:]):  # there, torch notes a negation that it has not yet applied
                return self._strided(storage, offset, shape, strides) or call
            case (
                "torch._utils._rebuild_parameter" | "torch._utils._rebuild_parameter_with_state",
                [tensor, *_],
            ):
                return tensor
            case (
                "torch._tensor._rebuild_from_type_v2",
                [Opaque() as rebuilder, Opaque(name="torch.Tensor"), tuple(arguments), _],
            ):
                return self._rebuild(Opaque(rebuilder.name, arguments))
            case "torch._dynamo.eval_frame.OptimizedModule", [module, *_]:  # torch.compile's
                return module
            case "numpy.core.multiarray.scalar" | "numpy._core.multiarray.scalar", [dtype, data]:
                code = _numpy_code(dtype)
                return numpy.frombuffer(_raw(self._counted(data)), code).item() if code else call
            case "torch.Size", [tuple(shape)]:
                return shape
            case "copyreg._reconstructor" | "copy_reg._reconstructor", [Opaque() as kind, *_]:
                return Opaque(kind.name)
        return self._rebuild_elsewhere(call) or call

    def _rebuild_elsewhere(self, call: Opaque) -> Any:
        """Rebuild what torch.save did not store: by a plain pickle, or from a TPU."""
        match call.name.removeprefix("torch._utils._rebuild_"), call.args:
            case "torch.storage._load_from_bytes", [data] if not self.is_nested:
                return read_legacy(self.path, _raw(self._counted(data)), is_nested=True)
            case "device_tensor_from_cpu_tensor", [LazyTensor() as tensor, Opaque(name=dtype), *_]:
                return tensor.to(torch_dtype(dtype.removeprefix("torch.")))
            case "device_tensor_from_numpy" | "xla_tensor", [array, Opaque(name=dtype), *_]:
                stored = self._from_numpy(array)
                return stored and stored.to(torch_dtype(dtype.removeprefix("torch.")))
        return None

    def with_arrays_as_tensors(self, value: Any, depth: int = 0) -> Any:
        """Turn the NumPy or JAX arrays in nested dicts into tensors, in place."""
        match value:
            case dict() if depth < limits.NESTING and id(value) not in self._converted:
                self._converted.add(id(value))
                value |= {k: self.with_arrays_as_tensors(v, depth + 1) for k, v in value.items()}
            case Opaque("flax.core.frozen_dict.FrozenDict", [dict(parameters)]):
                return self.with_arrays_as_tensors(parameters, depth)
            case Opaque("jax._src.array._reconstruct_array", [_, _, state, *_]):
                return self._from_numpy(Opaque("", state=state)) or value
            case Opaque(name, [data, kind, shape, "C"]) if name.endswith("numeric._frombuffer"):
                return self._from_numpy(Opaque("", state=(1, shape, kind, False, data))) or value
        return self._from_numpy(value) or value

    def _from_numpy(self, array: Any) -> LazyTensor | None:
        match array:
            case Opaque(state=(_, tuple(shape), kind, False, data)) if code := _numpy_code(kind):
                dtype = torch_dtype(numpy.dtype(code).name)

                def load() -> Tensor:
                    with parsing(self.path, "a torch file"):
                        return view(self.path, _raw(data), 0, shape, dtype).load()

                # Text is no shorter than the bytes that it spells, so this bounds the shape.
                view(self.path, _stored(self._counted(data)), 0, shape, dtype)
                return LazyTensor(shape, dtype, load)
        return None

    def _counted(self, data: Any) -> Any:
        """Refuse bytes that are decoded again and again, which could fill any memory."""
        self._unread -= len(_stored(data))
        if self._unread < 0:
            raise ValueError("its tensors have more bytes than the file")
        return data

    def _strided(
        self, storage: Storage, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]
    ) -> LazyTensor | None:
        for numbers in (shape, strides, (offset,)):
            require_shape(self.path, numbers)
        last = offset + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
        if 0 not in shape and last >= storage.count:
            raise ValueError("a tensor reaches past the end of its data")
        if math.prod(shape) > storage.count:  # expanded: a few bytes that stand for any number
            return None
        tensor = LazyTensor(
            shape, storage.dtype, lambda: storage.data.as_strided(shape, strides, offset)
        )
        storage.tensors.append(tensor)
        return tensor


def read_legacy(path: object, buffer: Buffer, *, is_nested: bool = False) -> Any:
    """Read the old container: five pickles, then each storage as a count and its raw values."""
    stream, unpickler = Stream(path, buffer), Unpickler(path, is_nested=is_nested)
    with parsing(path, "a torch file"):
        _magic, _protocol, system = (read_pickle(stream) for _ in range(3))
        require_little_endian(path, expect(system, dict)["little_endian"])
        tree, storages = unpickler.read(stream), unpickler.storages
        keys, position = expect(read_pickle(stream), list), stream.position
        if not all(isinstance(key, str) for key in keys) or set(keys) != set(storages):
            raise ValueError("its list of storages does not match its tensors")
        for storage in map(storages.__getitem__, keys):
            if struct.unpack_from("<q", buffer, position) != (storage.count,):
                raise ValueError("a storage has the wrong length")
            unpickler.attach(storage, buffer, position + 8)
            position += 8 + storage.data.nbytes
    return tree


def read_plain(path: object, buffer: Buffer) -> Any:
    """Read what pickle.dump wrote. Each storage in it is a small file in the old container."""
    unpickler = Unpickler(path)
    tree = unpickler.read(Stream(path, buffer))
    if unpickler.storages:
        raise unsupported(path, "a pickle whose tensors are in other files", "Pass the whole file.")
    is_torchs = re.search(rb"torch", buffer[: 2**16])  # then no array in it is a weight
    return tree if is_torchs else unpickler.with_arrays_as_tensors(tree)


def require_little_endian(path: object, is_little: bool) -> None:
    """Refuse a file from a big-endian machine."""
    if not is_little:
        raise unsupported(path, "a big-endian file", SAVE_AGAIN)


def _numpy_code(dtype: Any) -> str | None:
    match dtype:
        case Opaque(args=[str(code), *_], state=[_, "<" | "|", *_]) if code in NUMPY_DTYPES:
            return code
    return None


def _raw(value: Any) -> memoryview:
    """Return pickled bytes. Protocol 2 spells them as text, to be encoded in Latin-1."""
    stored = _stored(value)
    is_text = isinstance(value, Opaque)
    return memoryview(str(stored, "utf-8").encode("latin-1")) if is_text else stored


def _stored(value: Any) -> memoryview:
    match value:
        case bytes(data) | bytearray(data) | Blob(data):
            return memoryview(data)
        case Opaque("_codecs.encode", [Blob(data), "latin1"]):
            return memoryview(data)
        case Opaque("_codecs.encode", [str(text), "latin1"]):
            return memoryview(text.encode())
    raise ValueError("a tensor's values are not bytes")
