"""Files written by torch.save: the zip container, and the one from before torch 1.6.

torch.load cannot map the older container, checks no checksum, and returns wrong tensors from a
zip that was compressed again, so both are read here.
"""

import math
import mmap
import shutil
import struct
import tempfile
from dataclasses import dataclass, field
from io import BytesIO
from pathlib import Path, PurePosixPath
from typing import Any
from zipfile import ZIP_STORED, ZipFile, ZipInfo

import torch
from torch import Tensor
from zlib_ng.zlib_ng import crc32  # three times as fast as zlib's, and writing waits for it

from hf_gpt2_port.containers import archives
from hf_gpt2_port.containers.contents import Buffer, Contents, Opaque, view
from hf_gpt2_port.containers.pickles import read_pickle
from hf_gpt2_port.containers.source_files import SourceFiles
from hf_gpt2_port.containers.state_dicts import name_of
from hf_gpt2_port.errors import damaged, parsing, unsupported
from hf_gpt2_port.model.tensors import LazyTensor
from hf_gpt2_port.plumbing import limits, progress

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
}
ALIGNMENT = 64
SAVE_AGAIN = "Load it with torch and write its state dict with torch.save."


@dataclass(eq=False)
class _Storage:
    dtype: torch.dtype
    count: int
    data: Tensor = field(init=False)  # known only once the pickle has been read
    tensors: list[LazyTensor] = field(default_factory=list)


class _Tensors:
    """Turns torch's rebuild calls into views of storages."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.storages: dict[str, _Storage] = {}

    def read(self, stream: mmap.mmap | BytesIO) -> Any:
        return read_pickle(self.path, stream, interpret=self.rebuild, persistent=self.storage)

    def storage(self, reference: tuple[Any, ...]) -> _Storage | Opaque:
        if reference[0] == "module":  # a class with its source code, which is ignored
            return Opaque(reference[1].name)
        _, kind, key, _device, count, *window = reference
        if any(window):
            raise unsupported(self.path, "a file with storage views, from torch 0.3", SAVE_AGAIN)
        dtype = STORAGE_DTYPES.get(kind.name.rpartition(".")[2])
        if dtype is None:
            raise unsupported(self.path, f"a file with {kind.name} data", SAVE_AGAIN)
        if not isinstance(key, str) or type(count) is not int:
            raise ValueError("a malformed storage")
        return self.storages.setdefault(key, _Storage(dtype, count))

    def rebuild(self, call: Opaque) -> Any:
        match call.name, call.args:
            case (
                "torch._utils._rebuild_tensor" | "torch._utils._rebuild_tensor_v2",
                [_Storage() as storage, int(offset), tuple(shape), tuple(strides), *rest],
            ) if not any(rest[2:]):  # there, torch notes a negation that it has not yet applied
                return self.strided(storage, offset, shape, strides) or call
            case (
                "torch._utils._rebuild_parameter" | "torch._utils._rebuild_parameter_with_state",
                [tensor, *_],
            ):
                return tensor
            case (
                "torch._tensor._rebuild_from_type_v2",
                [Opaque() as rebuilder, Opaque(name="torch.Tensor"), tuple(arguments), _],
            ):
                return self.rebuild(Opaque(rebuilder.name, arguments))
            case "torch.Size", [tuple(shape)]:
                return shape
            case "copyreg._reconstructor" | "copy_reg._reconstructor", [Opaque() as kind, *_]:
                return Opaque(kind.name)
        return call

    def strided(
        self, storage: _Storage, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]
    ) -> LazyTensor | None:
        limits.enforce(self.path, "axes in one tensor", max(len(shape), len(strides)), limits.AXES)
        if not all(type(n) is int and 0 <= n < 2**48 for n in (offset, *shape, *strides)):
            raise ValueError("a tensor has an impossible shape")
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

    def attach(self, storage: _Storage, buffer: Buffer, offset: int) -> None:
        storage.data = view(self.path, buffer, offset, [storage.count], storage.dtype).load()


def read_legacy(path: Path, files: SourceFiles) -> Contents:
    """Read the old container: five pickles, then each storage as a count and its raw values."""
    buffer, tensors = files.map(path), _Tensors(path)
    with parsing(path, "a torch file"):
        _magic, _protocol, system = (read_pickle(path, buffer) for _ in range(3))
        _require_little_endian(path, system["little_endian"])
        tree = tensors.read(buffer)
        keys, position = read_pickle(path, buffer), buffer.tell()
        if not all(isinstance(key, str) for key in keys) or set(keys) != set(tensors.storages):
            raise ValueError("its list of storages does not match its tensors")
        for storage in map(tensors.storages.__getitem__, keys):
            if struct.unpack_from("<q", buffer, position) != (storage.count,):
                raise ValueError("a storage has the wrong length")
            tensors.attach(storage, buffer, position + 8)
            position += 8 + storage.data.nbytes
    return Contents(tree)


def pickle_member(archive: ZipFile) -> PurePosixPath | None:
    """Return where a torch zip keeps its pickle, or None for a zip of anything else."""
    members = [PurePosixPath(name) for name in archive.namelist()]
    roots = {member.parent for member in members if member.name == "version"}
    return next((m for m in members if m.name == "data.pkl" and m.parent in roots), None)


def read_zip(path: Path, files: SourceFiles) -> Contents:
    """Read the zip container: a pickle, and one member for each storage."""
    buffer, tensors = memoryview(files.map(path)), _Tensors(path)
    with parsing(path, "a torch file"), archives.open_zip(path) as archive:
        pickled = pickle_member(archive) or PurePosixPath("data.pkl")
        root = pickled.parent
        infos = {PurePosixPath(i.filename): i for i in archive.infolist() if not i.is_dir()}
        if root / "constants.pkl" in infos:
            raise unsupported(path, "a TorchScript archive", SAVE_AGAIN)
        packed = [info for info in infos.values() if info.compress_type != ZIP_STORED]
        inflated = _inflated(packed, archive, files.scratch)
        data = {m: inflated[i] if i in inflated else _stored(i, buffer) for m, i in infos.items()}
        # torch can be told to write no checksums, and then writes zeros for all of them.
        has_checksums = any(info.CRC for info in infos.values())

        def is_intact(member: PurePosixPath) -> bool:
            return not has_checksums or crc32(data[member]) == infos[member].CRC

        limits.enforce(path, "bytes of pickle", len(data[pickled]), limits.PICKLE_BYTES)
        if not is_intact(pickled):
            raise damaged(path, "its list of tensors fails its checksum")
        _require_little_endian(path, bytes(data.get(root / "byteorder", b"")[:3]) != b"big")
        tree = tensors.read(BytesIO(data[pickled]))
        for key, storage in tensors.storages.items():
            tensors.attach(storage, data[root / "data" / key], 0)

    def verify_checksums() -> None:
        for member in progress.track(data, "Checking"):
            if not is_intact(member):
                stored = tensors.storages.get(member.name)
                name = name_of(stored.tensors, tree) if stored else None
                raise damaged(path, f"{name or member} fails its checksum")

    return Contents(tree, verify_checksums if has_checksums else None, root / "byteorder" in data)


def _stored(info: ZipInfo, buffer: memoryview) -> memoryview:
    magic, name_size, extra_size = struct.unpack_from("<4s22xHH", buffer, info.header_offset)
    if magic != b"PK\x03\x04":
        raise ValueError(f"{info.filename} has no header")
    start = info.header_offset + 30 + name_size + extra_size
    return buffer[start : start + info.file_size]


def _inflated(infos: list[ZipInfo], archive: ZipFile, scratch: Path) -> dict[ZipInfo, memoryview]:
    """Unpack compressed members into one temporary file, and map that."""
    if not infos:
        return {}
    with tempfile.TemporaryFile(dir=scratch) as unpacked:
        spans = {}
        for info in progress.track(infos, "Unpacking"):
            start = unpacked.tell()
            with archive.open(info) as packed:
                shutil.copyfileobj(packed, unpacked)
            spans[info] = slice(start, unpacked.tell())
            unpacked.write(bytes(ALIGNMENT - unpacked.tell() % ALIGNMENT))
        unpacked.flush()
        buffer = memoryview(mmap.mmap(unpacked.fileno(), 0, access=mmap.ACCESS_READ))
    return {info: buffer[span] for info, span in spans.items()}


def _require_little_endian(path: Path, is_little: bool) -> None:
    if not is_little:
        raise unsupported(path, "a big-endian file", SAVE_AGAIN)
