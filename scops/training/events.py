"""TensorBoard's event files. The libraries that write them import PyTorch or TensorFlow, which takes seconds.

A file is a row of checksummed records, each an `Event` protocol buffer. The numbers below are its fields'.
"""

import struct
import time
from collections.abc import Mapping
from pathlib import Path

import numpy as np

_PREFIX = "events.out.tfevents."


def begin(folder: Path, step: int) -> None:
    """Open a new file, which tells TensorBoard to forget what earlier ones hold after `step`."""
    version, session_start = _nested(3, b"brain.Event:2"), _nested(7, _whole(1, 1))
    number = (
        max((int(path.suffix[1:]) for path in _files(folder)), default=0) + 1
    )  # They are read in this order.
    (folder / f"{_PREFIX}{number:06d}").write_bytes(
        _record(0, version) + _record(step + 1, session_start)
    )


def log(folder: Path, line: Mapping[str, float]) -> None:
    values = (
        _nested(1, name.encode()) + _float(2, value)
        for name, value in line.items()
        if name != "step"
    )
    with max(_files(folder), default=folder / f"{_PREFIX}000001").open("ab") as file:
        file.write(
            _record(int(line["step"]), _nested(5, b"".join(_nested(1, value) for value in values)))
        )


def _files(folder: Path) -> list[Path]:
    return list(folder.glob(f"{_PREFIX}{'[0-9]' * 6}"))


def _record(step: int, content: bytes) -> bytes:
    event = struct.pack("<Bd", 1 << 3 | 1, time.time()) + _whole(2, step) + content
    length = struct.pack("<Q", len(event))
    return length + _checksum(length) + event + _checksum(event)


def _whole(field: int, value: int) -> bytes:
    return _varint(field << 3) + _varint(value)


def _float(field: int, value: float) -> bytes:
    return _varint(field << 3 | 5) + np.array(value, "<f4").tobytes()


def _nested(field: int, content: bytes) -> bytes:
    return _varint(field << 3 | 2) + _varint(len(content)) + content


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)


def _checksum(data: bytes) -> bytes:
    """CRC-32C, rotated and offset as the format asks."""
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ (0x82F63B78 if crc & 1 else 0)
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
