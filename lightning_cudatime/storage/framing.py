"""Records in a file: each is one line of JSON in a gzip member of its own.

So each has a checksum, a file that was cut short is told from a damaged one, and `zcat` reads it.
"""

from __future__ import annotations

import gzip
import re
import zlib
from collections.abc import Iterator
from typing import IO

import msgspec

from lightning_cudatime.storage.records import Record

MOST_RECORD_MIB = 16
MOST_FILE_MIB = 128  # Of all records together, unpacked

_GZIP = 16 + zlib.MAX_WBITS
_CHUNK = 1 << 15
_KIND = re.compile(rb'\{"kind":"(\w+)"')


def frame(record: Record) -> bytes:
    line = msgspec.json.encode({"kind": record.KIND, **vars(record)})
    return gzip.compress(line + b"\n", compresslevel=1, mtime=0)


def unframe(file: IO[bytes]) -> Iterator[tuple[str, bytes]]:
    """Each record's kind and line. Raises EOFError at a torn one, and ValueError at a bad one."""
    unread, total = b"", 0
    while unread := unread or file.read(_CHUNK):
        if (
            total
            and unread[0] == 0
            and not (unread + file.read(MOST_RECORD_MIB << 20)).strip(b"\0")
        ):
            raise EOFError  # After a power failure, a file can end in zeros.
        line, unread = _inflate(unread, file)
        if (total := total + len(line)) > MOST_FILE_MIB << 20:
            raise ValueError(f"its records are past the limit of {MOST_FILE_MIB} MiB in all")
        if not (kind := _KIND.match(line)):
            raise ValueError("it was not written by lightning-cudatime: a record has no kind")
        yield kind[1].decode(), line


def _inflate(unread: bytes, file: IO[bytes]) -> tuple[bytes, bytes]:
    """One member, and what was read beyond it."""
    member, line, limit = zlib.decompressobj(_GZIP), bytearray(), MOST_RECORD_MIB << 20
    while not member.eof:
        if not (chunk := unread or file.read(_CHUNK)):
            raise EOFError
        unread = b""
        try:
            line += member.decompress(chunk, limit + 1 - len(line))
        except zlib.error as error:
            raise ValueError(
                f"it is damaged, or was not written by lightning-cudatime ({error})"
            ) from error
        if len(line) > limit:
            raise ValueError(f"a record is past the limit of {MOST_RECORD_MIB} MiB")
    return bytes(line), member.unused_data
