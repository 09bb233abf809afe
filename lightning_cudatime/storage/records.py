"""The records of a rank's file. Each is one line of JSON in a gzip member of its own.

So each has a checksum, a file that was cut short is told from a damaged one, and `zcat` reads it.
"""

from __future__ import annotations

import gzip
import re
import zlib
from collections.abc import Iterator
from io import BytesIO
from typing import Any, TypeVar

import msgspec

from lightning_cudatime.model.schema import (
    OWN_FIELDS,
    RECORD_KINDS,
    UNGROUPED_FIELDS,
    RankSnapshot,
)
from lightning_cudatime.storage import documents

R = TypeVar("R")

MOST_RECORD_MIB = 16
MOST_FILE_MIB = 128  # Of all records together, unpacked

_GZIP = 16 + zlib.MAX_WBITS
_CHUNK = 1 << 15
_KIND = re.compile(rb'\{"kind":"(\w+)"')


def encode(record: object) -> bytes:
    fields = _grouped(record) if isinstance(record, RankSnapshot) else vars(record)
    line = msgspec.json.encode({"kind": RECORD_KINDS[type(record)], **fields})
    return gzip.compress(line + b"\n", compresslevel=1, mtime=0)


def decode(line: bytes, kind: type[R]) -> R:
    document = documents.parse(line)
    return documents.convert(_ungrouped(document) if kind is RankSnapshot else document, kind)


def _grouped(snapshot: RankSnapshot) -> dict[str, Any]:
    report = dict(vars(snapshot))
    own, ungrouped = (
        {it: report.pop(it) for it in names} for names in (OWN_FIELDS, UNGROUPED_FIELDS)
    )
    own |= {"rank": snapshot.rank, "stages": report.pop("totals")}
    return {"own": own, "report": report | {"age": snapshot.wall}, **ungrouped}


def _ungrouped(record: dict[str, Any]) -> dict[str, Any]:
    own, report = (
        documents.convert(record.get(it, {}), dict[str, Any]) for it in ("own", "report")
    )
    return record | own | report | {"totals": own.get("stages", {})}


def lines(data: bytes) -> Iterator[tuple[str, bytes]]:
    """Each record's kind and line. Raises EOFError at a torn one, and ValueError at a bad one."""
    stream, total = BytesIO(data), 0
    while (start := stream.tell()) < len(data):
        if start and data[start] == 0 and not data[start:].strip(b"\0"):
            raise EOFError  # After a power failure, a file can end in zeros.
        line = _inflate(stream)
        if (total := total + len(line)) > MOST_FILE_MIB << 20:
            raise ValueError(f"its records are past the limit of {MOST_FILE_MIB} MiB in all")
        if not (kind := _KIND.match(line)):
            raise ValueError("it was not written by lightning-cudatime: a record has no kind")
        yield kind[1].decode(), line


def _inflate(stream: BytesIO) -> bytes:
    """One member. The stream is left at the next."""
    member, line, limit = zlib.decompressobj(_GZIP), bytearray(), MOST_RECORD_MIB << 20
    while not member.eof:
        if not (chunk := stream.read(_CHUNK)):
            raise EOFError
        try:
            line += member.decompress(chunk, limit + 1 - len(line))
        except zlib.error as error:
            raise ValueError(
                f"it is damaged, or was not written by lightning-cudatime ({error})"
            ) from error
        if len(line) > limit:
            raise ValueError(f"a record is past the limit of {MOST_RECORD_MIB} MiB")
    stream.seek(stream.tell() - len(member.unused_data))
    return bytes(line)
