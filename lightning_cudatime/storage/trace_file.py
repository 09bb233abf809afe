"""Finds and reads the traces that torch.profiler has written."""

from __future__ import annotations

import gzip
import json
import re
import zlib
from typing import IO, Any

import msgspec

from lightning_cudatime.errors import BadFileError
from lightning_cudatime.model.kineto import (
    ANNOTATION,
    COPIES,
    KERNELS,
    OPERATORS,
    RUNTIME,
    Card,
    Event,
    Placement,
    Recording,
)
from lightning_cudatime.storage import names
from lightning_cudatime.storage.files import File, ForeignFileError, refuse_archive

MOST_GIB = 4  # Unpacked. Reading takes up to three times a trace's size in memory.

_START, _MOST_BYTES_UNCOUNTED = 1 << 8, 1 << 29
_TELLING = KERNELS | COPIES | RUNTIME | OPERATORS | {ANNOTATION}
_LATEST = 1e19  # In microseconds
_RANK_IN_A_NAME = re.compile(r"rank[-_]?(\d{1,9})", re.ASCII)

# Kineto escapes nothing in names, prints a division by zero as it is, and leaves some values out.
_CONTROLS_TO_SPACES = bytes.maketrans(bytes(range(32)), b" " * 32)
_UNESCAPED = bytes.maketrans(b'"\\', b"'/")
_NO_VALUE = re.compile(rb'": ?(?:-?(?:inf|nan|Infinity|NaN)|N/A)? *(?=[,}])')
_NAME = re.compile(
    rb'^( *(?:"ph": "X", "cat": "\w+", )?"name": ")(.*)(",(?: "pid": .*)?)\r?$', re.M
)


class _Document(msgspec.Struct):
    events: list[msgspec.Raw] = msgspec.field(name="traceEvents")
    cards: list[Card] | None = msgspec.field(name="deviceProperties", default=None)
    placement: Placement | None = msgspec.field(name="distributedInfo", default=None)


_DOCUMENT = msgspec.json.Decoder(_Document | list[msgspec.Raw], strict=False)
_EVENT = msgspec.json.Decoder(Event, strict=False)


def find_traces(location: str) -> list[File]:
    """That file, or the JSON files in that folder, or else the traces below it."""
    path = File.at(location)
    if not path.is_folder():
        return [path]
    own = (it for it in path.names() if names.is_trace(it) or not names.belongs_to_a_run(it))
    files = [path / it for it in own if it.lower().endswith((".json", ".gz")) and it[0] != "."]
    files = files or [
        folder / it for folder, its in path.walk() for it in its if names.is_trace(it)
    ]
    if not files:
        raise BadFileError(path, "there is no trace in it: no file that ends in .json or .json.gz")
    return sorted(files, key=lambda it: it.path)


def read_trace(file: File) -> Recording:
    """With only the events that have a length. Raises OSError, or BadFileError."""
    try:
        with file.blamed(), file.system.open(file.path, "rb") as stream:
            recording = parse(_unpacked(file, stream))
    except MemoryError:
        raise BadFileError(file, "there is not enough memory to read it") from None
    if not (recording and any(event.category in _TELLING for event in recording.events)):
        cause = "it is not a trace of torch.profiler, or an empty one: it has no operator or kernel"
        raise ForeignFileError(file, cause)
    if recording.placement.rank is None and (named := _RANK_IN_A_NAME.search(file.name)):
        recording.placement.rank = int(named[1])
    return recording


def parse(data: bytes) -> Recording | None:
    """None if it is JSON of another kind. Raises ValueError."""
    try:
        try:
            return _decoded(data)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            if isinstance(error, msgspec.ValidationError) or "truncated" in str(error):
                raise
        return _decoded(_mended(data))
    except msgspec.ValidationError as error:
        raise ValueError(f"it is damaged, or is not a trace of torch.profiler ({error})") from error
    except (msgspec.DecodeError, RecursionError) as error:
        is_short = "truncated" in str(error)
        cause = "it is cut short" if is_short else f"it is damaged, or is not JSON ({error})"
        raise ValueError(cause) from error


def _decoded(data: bytes) -> Recording | None:
    """One event at a time, as a third are dropped, and the others share their few names."""
    try:
        document = _DOCUMENT.decode(data)
    except msgspec.ValidationError:
        return None
    document = _Document(document) if isinstance(document, list) else document
    events, known = [], dict[object, Any]()
    for raw in document.events:
        try:
            event = _EVENT.decode(raw)
        except msgspec.ValidationError:
            if not isinstance(fields := msgspec.json.decode(raw), dict) or "ph" not in fields:
                return None
            event = msgspec.convert(fields | {"args": {}}, Event, strict=False)  # Odd arguments
        if event.ph == "X" and 0 <= event.length < _LATEST and abs(event.start) < _LATEST:
            event.ph, event.category, event.name, event.pid, event.tid = known.setdefault(
                same := ("X", event.category, event.name, event.pid, event.tid), same
            )
            events.append(event)
    return Recording(events, document.cards or [], document.placement or Placement())


def _mended(data: bytes) -> bytes:
    """Valid JSON in UTF-8, where Kineto's known faults or an editor have made it otherwise."""
    data = data.decode(json.detect_encoding(data), "replace").encode()
    data = _NAME.sub(lambda it: it[1] + it[2].translate(_UNESCAPED) + it[3], data)
    return _NO_VALUE.sub(b'": null', data.translate(_CONTROLS_TO_SPACES))


def _unpacked(file: File, stream: IO[bytes]) -> bytes:
    is_packed = stream.read(2) == b"\x1f\x8b"
    stream.seek(0)
    reader = gzip.GzipFile(fileobj=stream) if is_packed else stream
    try:
        start = reader.read(_START)
        if start.decode(json.detect_encoding(start), "replace").lstrip()[:1] not in "[{":
            refuse_archive(stream)
            raise ForeignFileError(file, "it is not JSON, and so no trace of torch.profiler")
        reader.seek(0)
        data = reader.read(_MOST_BYTES_UNCOUNTED)
        if len(data) == _MOST_BYTES_UNCOUNTED:  # The rest is counted before it is kept.
            reader.seek(MOST_GIB << 30)
            if reader.read(1):
                raise ValueError(f"it unpacks past the limit of {MOST_GIB} GiB; trace fewer steps")
            reader.seek(0)
            data = reader.read()
    except EOFError:
        raise ValueError("it is cut short") from None
    except (gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"it is damaged ({error})") from error
    if not data or data.isspace():
        raise ValueError("it is empty")
    return data
