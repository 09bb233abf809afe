"""What runs and their files are called."""

import re
from datetime import datetime, timezone
from secrets import token_hex
from typing import Final

SUMMARY: Final = "summary.json"

_RANK_FILE = re.compile(r"(?P<id>[\w.-]+)\.rank-(?P<rank>\d{1,9})\.jsonl\.gz", re.ASCII)


def new_run_id(method: str) -> str:
    """Later runs sort later. The random end keeps apart jobs that start in the same moment."""
    moment = f"{datetime.now(timezone.utc):%Y%m%d-%H%M%S.%f}"[:-3]
    return f"{moment}-{method}-{token_hex(2)}"


def rank_file(run_id: str, rank: int) -> str:
    return f"{run_id}.rank-{rank}.jsonl.gz"


def run_and_rank(name: str) -> tuple[str, int] | None:
    match = _RANK_FILE.fullmatch(name)
    return (match["id"], int(match["rank"])) if match else None


def earlier_summary(number: int) -> str:
    return f"summary-{number}.json"
