"""The record file: a header, then msgpack frames, each behind its length and checksum.

A file is append-only and belongs to one process. One that was cut short is read up to its last whole frame.
"""

import os
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

FORMAT = 1
_HEADER = struct.Struct("<6sH")
_MAGIC = b"instep"
_FRAME = struct.Struct("<II")


class RecordError(Exception):
    """A file is no record, is damaged, or has a newer format."""


class Writer:
    """Unbuffered, so that what was written survives SIGKILL and a fork repeats nothing. It never overwrites."""

    def __init__(self, path: Path) -> None:
        self._file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o666)
        self._append(_HEADER.pack(_MAGIC, FORMAT))

    def write(self, event: object) -> None:
        body = msgspec.msgpack.encode(event)
        self._append(_FRAME.pack(len(body), zlib.crc32(body)) + body)

    def close(self) -> None:
        os.close(self._file)

    def _append(self, data: bytes) -> None:
        while data:
            data = data[os.write(self._file, data) :]


class Reader:
    """Iterating yields the events written since the last iteration, so it can follow a file that still grows."""

    def __init__(self, path: Path, events: Any) -> None:
        """`events` is a msgspec type, usually a union of tagged structs."""
        self.path = path
        self._decode = msgspec.msgpack.Decoder(events).decode
        self._offset = 0

    def __iter__(self) -> Iterator[Any]:
        size = os.stat(self.path).st_size
        if size <= self._offset or size < _HEADER.size:
            return
        with open(self.path, "rb") as file:
            if not self._offset:
                self._check_header(file.read(_HEADER.size))
                self._offset = _HEADER.size
            file.seek(self._offset)
            while self._offset + _FRAME.size <= size:
                length, checksum = _FRAME.unpack(file.read(_FRAME.size))
                if self._offset + _FRAME.size + length > size:
                    return
                event = self._parse(file.read(length), checksum)
                self._offset += _FRAME.size + length
                yield event

    def _check_header(self, header: bytes) -> None:
        magic, version = _HEADER.unpack(header)
        if magic != _MAGIC:
            raise RecordError(f"{self.path} is not an instep record")
        if version > FORMAT:
            raise RecordError(f"{self.path} has record format {version}, and this instep reads {FORMAT}: upgrade it")

    def _parse(self, body: bytes, checksum: int) -> Any:
        try:
            if zlib.crc32(body) == checksum:
                return self._decode(body)
        except (msgspec.DecodeError, UnicodeError):
            pass
        raise RecordError(f"{self.path} is damaged at byte {self._offset}")
