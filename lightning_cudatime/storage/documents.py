"""JSON from outside into typed objects. Each ValueError's message is a cause for people to read."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import Any, TypeVar

import msgspec

from lightning_cudatime.model.schema import FORMAT

T = TypeVar("T")

MOST_DEPTH = 32
_MOST_DIGITS = 30  # Far enough from the largest float that no sum or square overflows.
_TO_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)
_ESCAPE = re.compile(rb"\\.")
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))


def parse(data: bytes) -> dict[str, Any]:
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise ValueError(f"it is not Unicode text ({error})") from error
    utf8 = text.encode()
    if _depth(utf8) > MOST_DEPTH:
        raise ValueError(f"it is nested deeper than the limit of {MOST_DEPTH} levels")
    real = partial(_number, float)
    # Checking each whole number would take longer than all the rest.
    whole = partial(_number, int) if b"0" * _MOST_DIGITS in utf8.translate(_TO_ZEROS) else int
    try:
        document = json.loads(text, parse_int=whole, parse_float=real, parse_constant=real)
    except json.JSONDecodeError as error:
        raise ValueError(f"it is damaged, or is not JSON ({error})") from error
    if not isinstance(document, dict):
        raise ValueError("it was not written by lightning-cudatime: it holds no JSON object")
    return document


def check_format(document: dict[str, Any]) -> None:
    """Comes before any look at the other fields, which a newer format may have changed."""
    if (version := document.get("format")) is None:
        raise ValueError("it was not written by lightning-cudatime: it has no format number")
    if type(version) is not int or version < 1:
        raise ValueError(f"its format is {version!r:.40}, and not a whole number such as {FORMAT}")
    if version > FORMAT:
        raise ValueError(
            f"its format {version} is newer than this release's format {FORMAT}; "
            "upgrade lightning-cudatime"
        )


def convert(document: object, kind: type[T]) -> T:
    try:
        return msgspec.convert(document, kind, str_keys=True)
    except msgspec.ValidationError as error:
        raise ValueError(
            f"it is damaged, or was not written by lightning-cudatime ({error})"
        ) from error


def _number(kind: Callable[[str], float], text: str) -> float:
    if not abs(float(text)) < 10**_MOST_DIGITS:
        raise ValueError(f"it is damaged: {text[:40]} is not a number below 1e{_MOST_DIGITS}")
    return kind(text)


def _depth(utf8: bytes) -> int:
    """Found without parsing, since the parser recurses."""
    structure = _ESCAPE.sub(b"", utf8).translate(None, _NOT_STRUCTURE)
    brackets = b"".join(structure.split(b'"')[::2])
    return max(accumulate(1 if bracket in b"[{" else -1 for bracket in brackets), default=0)
