"""What runs and their files are called."""

import re
from collections.abc import Iterable
from datetime import datetime, timezone
from secrets import token_hex
from typing import Final

SUMMARY: Final = "summary.json"
REQUESTS: Final = "trace-requests"  # A subfolder. It stays, as a command may be writing to it.

_STACKS, _TRACE, _HANG = _ENDINGS = ".speedscope.json", ".pt.trace.json.gz", ".hang.json"
_RANK_FILE = re.compile(r"(?P<id>\d[\w.-]+)\.rank-(?P<rank>\d{1,9})\.jsonl\.gz", re.ASCII)
_EARLIER_SUMMARY = re.compile(r"summary-(\d{1,9})\.json")


def new_run_id(method: str) -> str:
    """Later runs sort later. The random end keeps apart jobs that start in the same moment."""
    moment = f"{datetime.now(timezone.utc):%Y%m%d-%H%M%S.%f}"[:-3]
    return f"{moment}-{method}-{token_hex(2)}"


def method_of(run_id: str) -> str:
    return run_id.rpartition("-")[0].rpartition("-")[2]


def rank_file(run_id: str, rank: int) -> str:
    return f"{run_id}.rank-{rank}.jsonl.gz"


def stacks_file(run_id: str, rank: int) -> str:
    return f"{run_id}.rank-{rank}{_STACKS}"


def trace_file(run_id: str, rank: int) -> str:
    return f"{run_id}.rank-{rank}{_TRACE}"


def hang_file(run_id: str, rank: int) -> str:
    return f"{run_id}.rank-{rank}{_HANG}"


def request_file(request_id: str) -> str:
    return f"{REQUESTS}/{request_id}.json"


def is_trace(name: str) -> bool:
    """By the ending that torch.profiler's own handler gives it."""
    return name.endswith((_TRACE, _TRACE.removesuffix(".gz")))


def run_and_rank(name: str) -> tuple[str, int] | None:
    match = _RANK_FILE.fullmatch(name)
    return (match["id"], int(match["rank"])) if match else None


def earlier_summary(number: int) -> str:
    return f"summary-{number}.json"


def earlier_summaries(names: Iterable[str]) -> list[str]:
    """The latest comes first."""
    numbers = {name: int(it[1]) for name in names if (it := _EARLIER_SUMMARY.fullmatch(name))}
    return sorted(numbers, key=numbers.__getitem__, reverse=True)


def belongs_to_a_run(name: str) -> bool:
    stem = next((name.removesuffix(it) for it in _ENDINGS if name.endswith(it)), None)
    of_a_rank = _RANK_FILE.fullmatch(f"{stem}.jsonl.gz" if stem else name)
    return name in (SUMMARY, REQUESTS) or bool(_EARLIER_SUMMARY.fullmatch(name) or of_a_rank)
