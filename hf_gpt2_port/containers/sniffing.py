"""Tell what a file is from its first and last bytes, whatever it is called."""

import os
import re
import struct
from enum import Enum
from pathlib import Path

from hf_gpt2_port.errors import USE_THE_ORIGINAL, CheckpointError, damaged, unsupported

TABLE_MAGIC = struct.pack("<Q", 0xDB4775248B80FB57)
TORCH_MAGIC = 0x1950A86A20F9469CFC6C.to_bytes(10, "little")
LLMC_MAGIC = 20240326
OTHER_LLMC_FILES = {20240327: "debug state", 20240328: "tokenizer", 20240520: "token data"}
WEB_PAGE = re.compile(rb"(\xef\xbb\xbf)?\s*<(!doctype|html|head|body|\?xml|error)\b", re.IGNORECASE)
# The same kind of table as a bundle's index, but its first value is another message.
TF_V1 = rb"\0\0[\x80-\xff]{0,4}[\x01-\x7f]\x0a.{1,5}\x0a"
# Models that we do not read, by their first bytes. Of a protobuf, those are its first two fields.
OTHER_MODELS = {
    rb"GGUF": "a GGUF file",
    rb"lmgg|fmgg|tjgg|algg": "a GGML file",
    TF_V1: "a TensorFlow V1 checkpoint",
    rb"\x08\x01\x12.{1,5}\x0a": "a TensorFlow SavedModel",
    rb"\x08[\x03-\x1f](\x12[\x00-\x7f][ -~]|[\x28\x3a\x42])": "an ONNX model",
}
MSGPACK_TREE = re.compile(rb"[\x81-\x8f][\xa1-\xbf][A-Za-z0-9_]+[\x80-\x8f\xde]")


class Kind(Enum):
    """The kinds of file that can be told apart."""

    ZIP = "zip"
    TAR = "tar"
    TORCH_LEGACY = "torch file from before 1.6"
    PICKLE = "pickle"
    DISTRIBUTED = "metadata of a distributed checkpoint"
    TF_BUNDLE = "TensorFlow bundle"
    SAFETENSORS = "safetensors"
    SHARD_INDEX = "index of shards"
    HDF5 = "HDF5"
    MSGPACK = "msgpack"
    RAW = "raw floats"


# Only in these can a trainer wrap the weights in other entries.
PICKLED = (Kind.ZIP, Kind.TORCH_LEGACY, Kind.PICKLE, Kind.DISTRIBUTED)


def sniff(path: Path) -> Kind | None:
    """Return a file's kind, if it is one that we know."""
    head, tail = _ends(path)
    tests = {
        Kind.TF_BUNDLE: tail == TABLE_MAGIC and not re.match(TF_V1, head, re.DOTALL),
        Kind.TAR: head[257:262] == b"ustar"
        or head.startswith((b"\x1f\x8b\x08", b"BZh", b"\xfd7zXZ")),
        Kind.ZIP: head.startswith(b"PK\x03\x04"),
        Kind.HDF5: head.startswith(b"\x89HDF\r\n\x1a\n"),
        Kind.TORCH_LEGACY: head.startswith(b"\x80") and TORCH_MAGIC in head[:32],
        Kind.RAW: head.startswith(struct.pack("<i", LLMC_MAGIC)),
        Kind.SAFETENSORS: head[4:9] == b"\0\0\0\0{",
        Kind.DISTRIBUTED: head.startswith(b"\x80") and b"checkpoint.metadata" in head[:64],
        Kind.PICKLE: re.match(rb"\x80[\x02-\x05]", head),
        Kind.MSGPACK: MSGPACK_TREE.match(head),
        Kind.SHARD_INDEX: b'"weight_map"' in head,
    }
    return next((kind for kind, holds in tests.items() if holds), None)


def refuse_placeholder(path: Path) -> None:
    """Refuse what a failed download leaves under the name of the real file."""
    head, _ = _ends(path)
    if not head:
        raise damaged(path, "it is empty")
    if head.startswith(b"version https://git-lfs"):
        raise CheckpointError(
            f"{path} is a Git LFS pointer, not the file itself.",
            "Run `git lfs install && git lfs pull` in that repository.",
        )
    if page := WEB_PAGE.match(head):
        language = "XML" if page[2].lower() in (b"?xml", b"error") else "HTML"
        raise CheckpointError(
            f"{path} is an {language} page that a server sent in place of the file.",
            "Download it again from a direct link.",
        )


def other_model(path: Path) -> CheckpointError | None:
    """Make the error for a model in a container that we know and do not read, if it is one."""
    head, _ = _ends(path)
    start = next((start for start in OTHER_MODELS if re.match(start, head, re.DOTALL)), None)
    advice = (
        "Restore it, and save it with today's tf.train.Saver."
        if start == TF_V1
        else USE_THE_ORIGINAL
    )
    return unsupported(path, OTHER_MODELS[start], advice) if start else None


def unrecognised(path: Path) -> CheckpointError:
    """Make the error for a file of no known kind."""
    head, _ = _ends(path)
    if other := OTHER_LLMC_FILES.get(int.from_bytes(head[:4], "little")):
        return CheckpointError(
            f"{path} is llm.c's {other} file, not a model. Pass the model's .bin."
        )
    return other_model(path) or CheckpointError(
        f"{path} is truncated or is not a checkpoint: it is no torch, TensorFlow, safetensors, "
        "HDF5, msgpack or llm.c file. Pass the weights or their folder, or download them again."
    )


def _ends(path: Path) -> tuple[bytes, bytes]:
    with path.open("rb") as file:
        head = file.read(512)
        file.seek(max(0, file.seek(0, os.SEEK_END) - len(TABLE_MAGIC)))
        return head, file.read(len(TABLE_MAGIC))
