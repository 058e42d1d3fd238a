"""Zip and tar archives of a checkpoint's folder."""

import io
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath
from typing import IO, Any
from zipfile import ZIP_DEFLATED, ZIP_STORED, ZipFile, ZipInfo

from zlib_ng import zlib_ng

from hf_gpt2_port.errors import CheckpointError, parsing
from hf_gpt2_port.plumbing import limits, progress


class _Part(io.RawIOBase):
    """A buffer as a file. BytesIO would copy all of it."""

    def __init__(self, buffer: memoryview) -> None:
        self.buffer, self.position = buffer, 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self.position = max(0, offset + (0, self.position, len(self.buffer))[whence])
        return self.position

    def read(self, size: int = -1) -> bytes:
        data = bytes(self.buffer[self.position :][: size if size >= 0 else None])
        self.position += len(data)
        return data


class _Zip(ZipFile):
    """Inflates with zlib-ng, which is half again as fast. zipfile has no public way to ask."""

    def open(self, name: str | ZipInfo, *args: Any, **kwargs: Any) -> IO[bytes]:
        member = super().open(name, *args, **kwargs)
        if isinstance(name, ZipInfo) and name.compress_type == ZIP_DEFLATED:
            vars(member)["_decompressor"] = zlib_ng.decompressobj(-zlib_ng.MAX_WBITS)
        return member


@contextmanager
def open_zip(path: Path, part: memoryview | None = None) -> Iterator[ZipFile]:
    """Open a zip file, or the one in this `part` of a file, unless damaged or past the limits."""
    with parsing(path, "a zip file"), _Zip(path if part is None else _Part(part)) as archive:
        members = archive.infolist()
        _enforce_limits(path, len(members), sum(member.file_size for member in members))
        if part is not None and any(member.compress_type != ZIP_STORED for member in members):
            raise ValueError("a chunk is compressed")
        if any(member.header_offset < 0 for member in members):
            raise ValueError("a member starts before the file does")
        yield archive


def unpack_zip(path: Path, folder: Path) -> None:
    """Unpack a zip file into a folder, unless a member could land outside it."""
    with open_zip(path) as archive:
        for name in archive.namelist():
            _require_inside(path, name)
        for member in progress.track(archive.infolist(), "Unpacking", "file"):
            archive.extract(member, folder)


def unpack_tar(path: Path, folder: Path) -> None:
    """Unpack a tar file into a folder. It has no table, so each member is judged as it comes."""
    total = 0
    with (
        parsing(path, "a tar archive"),
        tarfile.open(path) as archive,
        progress.bar("Unpacking", None) as shown,
    ):
        for count, member in enumerate(archive, 1):
            total += max(member.size, 0)
            _enforce_limits(path, count, total)
            _require_inside(path, member.name)
            if member.issym() or member.islnk():
                _require_inside(path, member.name, member.linkname)
            if member.isreg() or member.issym() or member.islnk():
                archive.extract(member, folder, set_attrs=False, filter="data")
            shown.update(member.size)
        # gzip and its kin compare their checksum only when read to the end.
        while archive.fileobj and (trailer := archive.fileobj.read(2**20)):
            total += len(trailer)
            _enforce_limits(path, 0, total)


def _enforce_limits(path: Path, members: int, unpacked: int) -> None:
    allowed = max(limits.ARCHIVE_ALLOWANCE, limits.ARCHIVE_RATIO * path.stat().st_size)
    limits.enforce(path, "members", members, limits.ARCHIVE_MEMBERS)
    limits.enforce(path, "bytes when unpacked", unpacked, min(allowed, limits.ARCHIVE_BYTES))


def _require_inside(path: Path, member: str, link: str | None = None) -> None:
    place = PureWindowsPath(link or member)  # understands both separators, and drives
    if place.anchor or ".." in place.parts:
        raise CheckpointError(
            f"{path} has a member, {member}, that could lead outside the archive. "
            "If you trust it, unpack it yourself and pass the folder."
        )
