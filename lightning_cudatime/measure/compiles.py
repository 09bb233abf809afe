"""Counts what torch.compile has compiled during the run, from torch's own records."""

from __future__ import annotations

import re
from collections import defaultdict
from math import fsum
from typing import Any

from lightning_cudatime.measure import torch_internals
from lightning_cudatime.model.schema import Compiles, Line
from lightning_cudatime.words import as_unicode

# The variable that a guard is on, as in `0/3: tensor 'x' size mismatch` or `0/3: name == 'a'`
_GUARDED = re.compile(
    r"(?:\d+/\d+: )?(?:expected type of '|tensor '|KeyError on |not |len\(|___\w+\()*"
    r"(?:[LG]\[')?([A-Za-z_][\w.]*)(?:[\[',)]| == | is |\(\))"
)
_MISMATCH = re.compile(r"' (size|stride|rank|dtype|requires_grad) mismatch")


class CompileGauge:
    def __init__(self) -> None:
        self._earlier: dict[int, Any] | None = None  # Kept, so that their ids stay theirs
        self._records: dict[int, Any] = {}

    def read(self) -> None:
        """torch keeps only its last 64 records."""
        records = {id(it): it for it in torch_internals.compilations()}
        if self._earlier is None:
            self._earlier = records
        self._records = self._records | {
            key: it for key, it in records.items() if key not in self._earlier
        }

    def compiles(self) -> Compiles | None:
        if not (records := list(self._records.values())):
            return None
        again = [it for it in records if it.cache_size or not _is_first(it)]
        by_function = defaultdict(list)
        for it in filter(lambda it: it.co_name, again):
            by_function[it.co_name, it.co_filename, it.co_firstlineno].append(it)
        most = max(by_function, key=lambda it: _seconds(by_function[it]), default=None)
        its = by_function[most] if most else []
        reason = getattr(its[-1], "recompile_reason", None) if its else None
        return Compiles(
            seconds=_seconds(records),
            recompile_seconds=_seconds(again),
            function=most and Line(as_unicode(most[0]), as_unicode(most[1]), most[2]),
            recompiles=len(its),
            reason=_without_values(reason) if reason else None,
            has_given_up=any("_limit" in (it.fail_reason or "") for it in records),
        )


def _without_values(reason: str) -> str | None:
    """torch quotes what it has compared, which may be a batch's text."""
    if not (guarded := _GUARDED.match(reason)):
        return None
    name = as_unicode(guarded[1])
    if mismatch := _MISMATCH.search(reason.splitlines()[0]):
        return f"a {mismatch[1]} mismatch in `{name}`"
    return f"a change in `{name}`"


def _is_first(record: Any) -> bool:
    """A backward's record tells only by its id, as in "0/3", which version it belongs to."""
    return str(getattr(record, "compile_id", None) or "/0").endswith("/0")


def _seconds(records: list[Any]) -> float:
    return fsum(
        it.entire_frame_compile_time_s or (getattr(it, "duration_us", None) or 0) / 1e6
        for it in records
    )
