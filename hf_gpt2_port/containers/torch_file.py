"""torch.save's zip container.

torch.load maps no file from before torch 1.6, checks no checksum, and returns wrong tensors from a
zip that was compressed again, so none is left to it.
"""

import mmap
import shutil
import struct
import tempfile
from pathlib import Path, PurePosixPath
from zipfile import ZIP_STORED, ZipFile, ZipInfo

from zlib_ng.zlib_ng import crc32  # three times as fast as zlib's, and writing waits for it

from hf_gpt2_port.containers import archives
from hf_gpt2_port.containers.contents import Contents
from hf_gpt2_port.containers.pickles import Stream
from hf_gpt2_port.containers.source_files import SourceFiles
from hf_gpt2_port.containers.state_dicts import name_of
from hf_gpt2_port.containers.torch_pickles import SAVE_AGAIN, Unpickler, require_little_endian
from hf_gpt2_port.errors import damaged, parsing, unsupported
from hf_gpt2_port.plumbing import progress

ALIGNMENT = 64


def pickle_member(archive: ZipFile) -> PurePosixPath | None:
    """Return where a torch zip keeps its pickle, or None for a zip of anything else."""
    members = [PurePosixPath(name) for name in archive.namelist()]
    roots = {member.parent for member in members if member.name == "version"}
    return next((m for m in members if m.name == "data.pkl" and m.parent in roots), None)


def read_zip(
    path: Path, files: SourceFiles, chunk: tuple[str, memoryview] | None = None
) -> Contents:
    """Read a pickle and a member for each storage, from a file or from a named `chunk` of one."""
    entry, part = chunk or (None, None)
    buffer, unpickler = memoryview(files.map(path)) if part is None else part, Unpickler(path)
    with parsing(path, "a torch file"), archives.open_zip(path, part) as archive:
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

        if not is_intact(pickled):
            raise damaged(path, "its list of tensors fails its checksum")
        require_little_endian(path, bytes(data.get(root / "byteorder", b"")[:3]) != b"big")
        tree = unpickler.read(Stream(path, data[pickled]))
        for key, storage in unpickler.storages.items():
            unpickler.attach(storage, data[root / "data" / key], 0)

    def verify_checksums() -> None:
        for member in progress.track(data, "Checking") if part is None else data:
            if not is_intact(member):
                stored = unpickler.storages.get(member.name)
                name = name_of(stored.tensors, tree) if stored else None
                raise damaged(path, f"{entry or name or member} fails its checksum")

    check = verify_checksums if has_checksums else None
    return Contents(tree, check, root / "byteorder" in data, saved_from=unpickler.saved_from)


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
