"""The protobuf wire format, enough for TensorFlow's index and a SentencePiece model.

The schema that sentencepiece ships needs the newest protobuf, which few environments can have.
"""

from collections import defaultdict
from io import BytesIO
from typing import Any

FIXED_SIZES = {1: 8, 5: 4}


class Message:
    """Fields by number. Varints are integers; all other values are bytes."""

    def __init__(self, data: bytes) -> None:
        self._fields: dict[int, list[Any]] = defaultdict(list)
        stream = BytesIO(data)
        while stream.tell() < len(data):
            number, wire_type = divmod(read_varint(stream), 8)
            if wire_type == 0:
                self._fields[number].append(read_varint(stream))
            elif wire_type == 2 or wire_type in FIXED_SIZES:
                size = FIXED_SIZES.get(wire_type) or read_varint(stream)
                self._fields[number].append(read_exactly(stream, size))
            else:
                raise ValueError(f"protobuf wire type {wire_type}")

    def __contains__(self, number: int) -> bool:
        return bool(self._fields[number])

    def integer(self, number: int, default: int = 0) -> int:
        """Return a field that is a number."""
        value = (self._fields[number] or [default])[-1]
        if not isinstance(value, int):
            raise ValueError(f"field {number} is not a number")
        return value

    def raw(self, number: int) -> bytes:
        """Return a field's bytes."""
        value = (self._fields[number] or [b""])[-1]
        if not isinstance(value, bytes):
            raise ValueError(f"field {number} is not a string")
        return value

    def message(self, number: int) -> "Message":
        """Return a field that is a message."""
        return Message(self.raw(number))

    def messages(self, number: int) -> list["Message"]:
        """Return all the messages of a repeated field."""
        if not all(isinstance(value, bytes) for value in self._fields[number]):
            raise ValueError(f"field {number} is not a message")
        return [Message(value) for value in self._fields[number]]


def read_varint(stream: BytesIO) -> int:
    """Read a number that has seven bits in each byte."""
    value = 0
    for shift in range(0, 70, 7):
        (byte,) = read_exactly(stream, 1)
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value
    raise ValueError("a varint of more than ten bytes")


def read_exactly(stream: BytesIO, size: int) -> bytes:
    """Read `size` bytes, or raise ValueError."""
    data = stream.read(size)
    if len(data) != size:
        raise ValueError("a field is cut short")
    return data
