"""The scalars in a TensorBoard event file, read without TensorBoard or protobuf.

A record is an 8-byte length, a checksum, an `Event` message and another checksum.
"""

import struct
from collections.abc import Iterator
from typing import BinaryIO

_HEADER, _FOOTER = 12, 4
_LARGEST = 1 << 20  # Bytes. A larger record is an image or a graph, and is skipped unread.
_FLOAT, _DOUBLE = b"\x01", b"\x02"  # TensorFlow's codes for a tensor's type.

Event = tuple[float, int, dict[str, float]]  # Its time, its step and its scalars by tag.


def read_events(file: BinaryIO, size: int) -> Iterator[Event]:
    """The events from the file's position on. It is left at the start of a cut last record."""
    while (start := file.tell()) + _HEADER <= size:
        length = int.from_bytes(file.read(_HEADER)[:8], "little")
        end = start + _HEADER + length + _FOOTER
        if not length or end > size:  # NFS can show zeros where a write has not yet arrived.
            file.seek(start)
            return
        record = file.read(length) if length <= _LARGEST else b""
        file.seek(end)
        try:
            yield _event(record)
        except (IndexError, KeyError, struct.error):
            continue


def _event(record: bytes) -> Event:
    event, scalars = dict(_fields(record)), {}
    for _, message in _fields(event.get(5, b"")):  # Event.summary holds a list of values.
        value = dict(_fields(message))
        if packed := value.get(2) or _tensor(value.get(8, b"")):
            scalars[value[1].decode(errors="replace")] = _float(packed)
    step, _ = _varint(event.get(2, b"\0"), 0)
    return _float(event[1]), step, scalars


def _tensor(message: bytes) -> bytes | None:
    """The number in a tensor, if it has no dimensions and is a float."""
    tensor = dict(_fields(message))
    if tensor.get(1) not in (_FLOAT, _DOUBLE) or tensor.get(2):
        return None
    return tensor.get(4) or tensor.get(5) or tensor.get(6)


def _float(packed: bytes) -> float:
    """A float32 is cut to the digits that it holds, so that 2.1 is not 2.0999999046."""
    if len(packed) == 4:
        return float(f"{struct.unpack('<f', packed)[0]:.7g}")
    return float(struct.unpack("<d", packed)[0])


def _fields(message: bytes) -> Iterator[tuple[int, bytes]]:
    """The number and the bytes of each field of a protobuf message."""
    at = 0
    while at < len(message):
        key, at = _varint(message, at)
        if key & 7 == 0:
            length = _varint(message, at)[1] - at
        elif key & 7 == 2:
            length, at = _varint(message, at)
        else:
            length = {1: 8, 5: 4}[key & 7]
        yield key >> 3, message[at : at + length]
        at += length


def _varint(data: bytes, at: int) -> tuple[int, int]:
    """The number that starts at `at`, and where it ends."""
    value = 0
    for shift in range(0, 70, 7):
        value, at = value | (data[at] & 0x7F) << shift, at + 1
        if data[at - 1] < 0x80:
            break
    return value, at
